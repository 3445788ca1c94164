"""``with_limit(when_full=...)``: finding the run that a dispatch gives way to, or replaces."""

from collections.abc import Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from ...definition import Definition
from ...failure import Failure
from ...model import LIVE, Priority
from ...store.queries import limits, runs, tickets
from ...store.queries.limits import Numbers
from ...store.queries.tickets import TicketRow, TicketStatus
from ...values.state import State
from ..transaction import Change, Transaction
from . import needs
from .admission import Admission, line_of
from .needs import Need

# Nearly all runs that wait for a slot are live, so these few more are enough to count them.
_SPARE_WAITERS = 20


def holder_if_full(tx: Transaction, definition: Definition, payload: State) -> int | None:
    """For ``"skip"``: the oldest run that holds or awaits a slot, if live runs have them all spoken for.

    The allowances stay locked, so that two dispatches cannot both find room.
    """
    wanted = needs.of_state(tx.context, definition.limits, payload)
    if isinstance(wanted, Failure):
        return None  # the run fails, and says why
    need = _named(wanted, definition.when_full["skip"])
    if tx.outside and (holder := tx.outside(partial(_committed_holder_if_full, tx, need))):
        return holder  # without a lock, which the holder needs in order to end
    admission = Admission.of(tx)
    admission.locked.lock(wanted, {})
    admission.has_locked_for_run = True
    allowance, numbers = admission.locked[need.allowance], admission.locked.numbers[need.limit.name]
    if numbers.has_free_slot(allowance.running + allowance.waiting):
        return None
    read = partial(_live_tickets, allowance=allowance.id, numbers=numbers)
    found = read(tx.db)
    if tx.outside:  # a caller's snapshot shows its own runs, but also those that have ended since
        committed = tx.outside(partial(runs.statuses, run_ids=[row.run_id for row in found]))
        found = [*tx.outside(read), *(row for row in found if row.run_id not in committed)]
    return _oldest_if_full(found, numbers)


def _committed_holder_if_full(tx: Transaction, need: Need, db: Connection) -> int | None:
    if (stored := limits.read(db, need.limit.name)) is None:
        return None
    numbers = stored.with_code(tx.context.registry.limits)
    return _oldest_if_full(_live_tickets(db, need.allowance, numbers), numbers)


def _live_tickets(db: Connection, allowance: str, numbers: Numbers) -> list[TicketRow]:
    """Without those of runs that have ended, and keep a slot only to be undone."""
    found, most = tickets.holding(db, allowance), (numbers.concurrency or 0) + _SPARE_WAITERS
    for status in (TicketStatus.QUEUED, TicketStatus.WAITING):
        found += [row for row in tickets.having(db, allowance, status, most) if row.is_for_run]
    statuses = runs.statuses(db, [row.run_id for row in found])
    return [row for row in found if statuses.get(row.run_id) in LIVE]


def _oldest_if_full(found: Sequence[TicketRow], numbers: Numbers) -> int | None:
    whole_runs = sorted((row.line is not None, row.run_id) for row in found if row.is_for_run)
    return None if numbers.has_free_slot(len(found)) or not whole_runs else whole_runs[0][1]


def run_to_replace(new: Change) -> Change | None:
    """For ``"replace"``: the workflow's oldest holder that is not making way, or else its oldest waiter."""
    tx, db, locked, wanted = new.tx, new.tx.db, Admission.of(new.tx).locked, needs.of_run(new)
    assert not isinstance(wanted, Failure)
    need, name = _named(wanted, new.definition.when_full["replace"]), new.definition.plan.name
    # Its own worker locks it before the allowance, so this does too, if it can tell which run it will be.
    for run_id in _replaceable(db, name, _holders(db, need.allowance))[:1]:
        tx.try_lock(run_id)
    locked.lock(wanted, {})
    allowance = locked[need.allowance]
    if locked.has_free_slot(allowance) or not (holding := _holders(db, allowance.id)):
        return None
    staying = _replaceable(db, name, holding)
    if not staying and allowance.waiting >= len(holding):
        lines = (line_of(priority.value, wanted, owner=name) for priority in Priority)
        staying = _replaceable(
            db, name, [row.run_id for line in lines for row in tickets.first_in_line(db, line)]
        )
    return tx.try_lock(staying[0]) if staying else None


def _named(wanted: Iterable[Need], limit_name: str) -> Need:
    (found,) = (need for need in wanted if need.limit.name == limit_name)
    return found


def _holders(db: Connection, allowance: str) -> list[int]:
    """The runs that hold a slot as a whole, oldest first."""
    return sorted(row.run_id for row in tickets.holding(db, allowance) if row.is_for_run)


def _replaceable(db: Connection, workflow: str, run_ids: Sequence[int]) -> list[int]:
    """Never a run of another workflow, nor a leg or a child, which would take its parent along."""
    found = runs.those_readable(db, runs.dispatched_as(db, workflow, run_ids)).values()
    return sorted(run.id for run in found if not run.slots.is_replaced)
