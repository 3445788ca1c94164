"""Looking at who holds the slots that others wait for, in case they never come free by themselves."""

import random
from functools import partial

from .. import log_context
from ..engine import deadlocks, failing, limits, unreadable
from ..engine.core import Engine
from ..engine.transaction import Transaction
from ..errors import DatabaseBusy, DatabaseUnavailable
from ..store.queries import allowances, jobs, runs, tickets
from ..store.queries.tickets import TicketRow, TicketStatus
from ..worker.faults import report_error

log = log_context.get_logger(__name__)

SECONDS_BETWEEN_LOOKS = 5
_ALLOWANCES_AT_ONCE = 500
_HOLDERS_AT_ONCE = 50


def look(engine: Engine, after: str = "") -> tuple[bool, str]:
    """Check the next allowances. Returns whether anything was freed, and where to go on."""
    waited_for, last = engine.database.run(lambda db: allowances.waited_for(db, after, _ALLOWANCES_AT_ONCE))
    holders = [
        row for one in waited_for for row in engine.database.run(partial(tickets.holding, allowance=one))
    ]
    has_freed = False
    for row in random.sample(holders, min(len(holders), _HOLDERS_AT_ONCE)):
        try:
            has_freed |= engine.write_at_once(partial(_look_at, row))
        except DatabaseBusy:
            continue
        except DatabaseUnavailable:
            raise
        except Exception as error:
            report_error("check the slots", row.run_id, error)
    return has_freed, last


def _look_at(holder: TicketRow, tx: Transaction) -> bool:
    tx.waits_for_runs = False
    if holder.status is TicketStatus.KEPT:
        limits.give_back_if_stalled(tx, holder)
    elif error := unreadable.why(tx.db, tx.context, holder.run_id):
        return _evict(tx, holder.run_id, error)
    elif holder.is_for_run and (circle := deadlocks.circle_through(tx, holder.run_id)):
        return _break(tx, circle)
    return False


def _evict(tx: Transaction, run_id: int, error: Exception) -> bool:
    if not runs.lock_unread(tx.db, run_id, wait=False) or jobs.has_lease(tx.db, run_id):
        return False
    runs.mark_slots_lost(tx.db, run_id)
    limits.evict(tx, run_id)
    message = "Workflow %s cannot be read, so its slots go to others. Mend or delete it. %s"
    tx.after_commit.append(partial(log.error, message, run_id, error, extra=log_context.about(run_id)))
    return True


def _break(tx: Transaction, circle: list[int]) -> bool:
    """A compensation borrows the slot of an idle run in the circle. Failing that, the newest waiter fails."""
    found = [tx.lock(run_id) for run_id in circle]
    if deadlocks.circle_through(tx, circle[0]) != circle:
        return False
    if any(limits.lend(tx, change.run.id, circle) for change in found if not change.run.live):
        return True
    for change in reversed(found):
        if change.run.live and (change.run.visit.wait or any(limits.runs_in_the_way(tx.db, change.run.id))):
            failing.fail_run(change, deadlocks.failure_for(circle))
            return True
    return False
