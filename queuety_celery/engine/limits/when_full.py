"""``with_limit(when_full=...)``: finding the run that a dispatch gives way to, or replaces."""

from collections.abc import Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from ...definition import Definition
from ...failure import Failure
from ...model import Priority
from ...store.queries import allowances, limits, runs, tickets
from ...store.queries.tickets import TicketStatus
from ...values.state import State
from ..transaction import Change, Transaction
from . import needs
from .admission import Admission, line_of
from .needs import Need


def holder_if_full(tx: Transaction, definition: Definition, payload: State) -> int | None:
    """For ``"skip"``. The allowances stay locked, so that two dispatches cannot both find room."""
    wanted = needs.of_state(tx.context, definition.limits, payload)
    if isinstance(wanted, Failure):
        return None  # the run fails, and says why
    deciding_need = _named(wanted, definition.when_full["skip"])
    if tx.outside and (holder := tx.outside(partial(_committed_holder_if_full, tx, deciding_need))):
        return holder  # without a lock, which the holder needs in order to end
    admission = Admission.of(tx)
    locked = admission.locked
    locked.lock(wanted, {})
    deciding = locked[deciding_need.allowance]
    if locked.has_free_slot(deciding):
        needed = [locked[need.allowance] for need in wanted]
        admission.has_room_for_run = all(not one.waiting and locked.has_room(one) for one in needed)
        return None
    read = partial(_holders, allowance=deciding.id)
    if tx.outside is None:
        return min(read(tx.db), default=None)
    # A caller's snapshot shows its own runs, but also those that have ended since.
    own = set(read(tx.db))
    own -= tx.outside(partial(runs.statuses, run_ids=list(own))).keys()
    return min([*tx.outside(read), *own], default=None)


def _committed_holder_if_full(tx: Transaction, need: Need, db: Connection) -> int | None:
    name = need.limit.name
    stored, allowance = limits.read(db, name), allowances.read(db, need.allowance, name)
    if stored is None or allowance is None:
        return None
    if stored.with_code(tx.context.registry.limits).has_free_slot(allowance.running):
        return None
    return min(_holders(db, need.allowance), default=None)


def run_to_replace(new: Change) -> Change | None:
    """For ``"replace"``: the oldest holder that is not making way yet, or else the oldest waiting run."""
    tx, db, locked, wanted = new.tx, new.tx.db, Admission.of(new.tx).locked, needs.of_run(new)
    assert not isinstance(wanted, Failure)
    need = _named(wanted, new.definition.when_full["replace"])
    # Its own worker locks it before the allowance, so this does too, if it can tell which run it will be.
    for run_id in _not_replaced(db, _holders(db, need.allowance))[:1]:
        tx.try_lock(run_id)
    locked.lock(wanted, {})
    allowance = locked[need.allowance]
    if locked.has_free_slot(allowance) or not (holding := _holders(db, allowance.id)):
        return None
    staying = _not_replaced(db, holding)
    if not staying and allowance.waiting >= len(holding):
        lines = (line_of(priority.value, wanted, replaces=True) for priority in Priority)
        staying = sorted(row.run_id for line in lines for row in tickets.first_in_line(db, line))
    return tx.try_lock(staying[0]) if staying else None


def _named(wanted: Iterable[Need], limit_name: str) -> Need:
    (found,) = (need for need in wanted if need.limit.name == limit_name)
    return found


def _holders(db: Connection, allowance: str) -> list[int]:
    """The runs that hold a slot as a whole, oldest first."""
    held = tickets.having(db, allowance, TicketStatus.HELD)
    held += tickets.having(db, allowance, TicketStatus.UNSENT)
    return sorted(row.run_id for row in held if row.is_for_run)


def _not_replaced(db: Connection, run_ids: Sequence[int]) -> list[int]:
    return sorted(run.id for run in runs.without_state(db, run_ids).values() if not run.slots.is_replaced)
