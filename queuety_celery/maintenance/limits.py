"""The relay's part in limits: the timer of a rate, changed numbers, and slots whose holder has vanished."""

from contextlib import suppress

from ..engine import limits
from ..engine.core import Engine
from ..errors import DatabaseBusy, DatabaseUnavailable
from ..store.queries import allowances, tickets
from ..values.formats import MissingKey
from ..worker.faults import report_error

_ALLOWANCES_AT_ONCE = 50
_TICKETS_AT_ONCE = 20


def release_due(engine: Engine, now: int) -> bool:
    """False if all that are due are locked by others."""
    due = engine.database.run_autocommit(lambda db: allowances.due(db, now, _ALLOWANCES_AT_ONCE))
    with suppress(DatabaseBusy):
        unsent = engine.write_at_once(lambda tx: limits.release_due(tx, due))
        for run_id in unsent or ():
            _drop_left_behind(engine, run_id)
        return unsent is not None
    return False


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
        engine.write_at_once(lambda tx: limits.release_dropped(tx, run_id))
    except (DatabaseBusy, MissingKey):  # a relay needs no keys
        return
    except DatabaseUnavailable:
        raise
    except Exception as error:
        report_error("check the slots", run_id, error)
