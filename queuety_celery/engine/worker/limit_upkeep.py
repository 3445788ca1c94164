"""The relay's part in limits: the timer of a rate, changed numbers, and slots whose holder has vanished."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ... import log_context
from ...errors import DatabaseBusy, DatabaseUnavailable
from ...store.queries import allowances, tickets
from ...store.queries.tickets import TicketStatus
from ..core import Engine
from ..limits.locked import LockedAllowances
from ..transaction.change import Transaction
from .faults import report_error

log = log_context.get_logger(__name__)

_ALLOWANCES_AT_ONCE = 50
_TICKETS_AT_ONCE = 20


def release_due(engine: Engine, now: int) -> bool:
    """False if all that are due are locked by others."""
    due = engine.database.run_autocommit(lambda db: allowances.due(db, now, _ALLOWANCES_AT_ONCE))
    with suppress(DatabaseBusy):
        unsent = engine.write(partial(_look_at, due), transact=partial(engine.database.transact, patience=0))
        for run_id in unsent or ():
            _drop_left_behind(engine, run_id)
        return unsent is not None
    return False


def _look_at(due: Mapping[str, str], tx: Transaction) -> list[int] | None:
    locked = LockedAllowances.of(tx)
    locked.try_lock(due)
    for allowance in locked.by_id.values():
        allowance.check_at = None
        locked.expire_claims(allowance)
        if allowance.running:
            tx.slots.unsent += tickets.having(tx.db, allowance.id, TicketStatus.UNSENT)
    return [row.run_id for row in tx.slots.unsent] if locked.by_id else None


def audit(engine: Engine, after: int) -> int:
    """Check the next few runs that have tickets, and return where to go on.

    A crash leaves nothing to find, but rows that were deleted by hand do.
    """
    run_ids = engine.database.run(lambda db: tickets.runs_after(db, after, _TICKETS_AT_ONCE))
    for run_id in run_ids:
        _drop_left_behind(engine, run_id)
    return max(run_ids, default=0)


def _drop_left_behind(engine: Engine, run_id: int) -> None:
    try:
        engine.write(
            lambda tx: tx.slots.to_check.add(run_id), transact=partial(engine.database.transact, patience=0)
        )
    except DatabaseBusy:
        return
    except DatabaseUnavailable:
        raise
    except Exception as error:
        report_error("check the slots", run_id, error)
