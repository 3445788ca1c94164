"""A run that waits to start: for its debounce, and then for the slots of ``with_limit``.

It waits as a job does, and so has one. The run takes over that job's ticket, and keeps it to its end.
A run that has given its slots up waits for them again before it goes on, or is undone.
"""

import secrets
from collections.abc import Sequence

from sqlalchemy import Connection

from ...model import LIVE, Priority, WorkflowStatus
from ...steps.outcomes import Fail
from ...store.queries import jobs, legs, runs, tickets
from ...store.queries.tickets import TicketStatus
from ...store.tables.job_details import START_PREFIX, STEP_JOBS, JobKind, StartDetails
from ...store.tables.records import Job, Run
from ..limits import admission
from ..limits.locked import LockedAllowances
from ..transaction import needs
from ..transaction.change import Change
from . import failure, owed


def request(change: Change, *, replaces: bool = False) -> None:
    """``replaces`` is for a dispatch. A run that is retried, forked or replayed only waits."""
    ledger = change.run.ledger
    details = StartDetails(activation=change.activation, label=change.label("start"))
    job = change.new_job(START_PREFIX + secrets.token_hex(8), details)
    if ledger.starts_at is None:
        wanted = needs.of_run(change)
        if isinstance(wanted, Fail):
            failure.fail(change, wanted, by_step=False)
            return
        if replaces and not change.tx.borrowed:
            _replace(change, job, wanted)
            replaces = False
    if change.run.live or lacks_slots_to_undo(change):
        ledger.start_job = job.id
        change.enqueue(job.with_details(replaces=replaces or None), ledger.starts_at or 0)


def lacks_slots_to_undo(change: Change) -> bool:
    ledger = change.run.ledger
    return ledger.undoing and bool(ledger.allowances) and ledger.ticket is None and owed.may_owe(change)


def finish(change: Change, job: Job[StartDetails]) -> bool:
    """True if the run may go forward."""
    ledger, ticket = change.run.ledger, job.details.ticket
    if ledger.starts_at is not None and ledger.starts_at <= change.now:
        ledger.starts_at = None
    if ticket:
        del change.tx.slots.freed[ticket.number]
        ledger.ticket = ticket
        if isinstance(held := needs.of_run(change), list):
            ledger.allowances = {need.limit.name: [need.allowance, need.fair_value] for need in held}
    if change.waits_to_start:
        request(change, replaces=bool(job.details.replaces))
        return False
    ledger.start_job = None
    if change.run.live:
        change.record("started")
    return change.run.live


def free_slots_if_over(change: Change) -> None:
    run, ledger = change.run, change.run.ledger
    if ledger.ticket is None or run.live or run.compensation == owed.RUNNING or change.tx.borrowed:
        return
    # Its replacement must not start on top of what could not be undone.
    if (ledger.is_replaced and owed.is_stuck(change)) or _has_work_going_on(change):
        return
    change.tx.slots.freed[ledger.ticket.number] = (run.id, ledger.ticket)
    ledger.ticket, ledger.is_replaced = None, False


def _has_work_going_on(change: Change) -> bool:
    """The legs and the child of a failed run are not stopped, and each wakes it when it ends."""
    db, run = change.db, change.run
    child = run.visit.child_id and runs.status_of(db, run.visit.child_id)
    return bool(
        (child and (child[0] in LIVE or child[1] == owed.RUNNING))
        or (run.ledger.has_legs and legs.having(db, run.id, legs.LegStatus.OPEN, most=1))
        or jobs.ids(db, run.id, [*STEP_JOBS, JobKind.REMINDER], limit=1)
    )


def holders(db: Connection, allowance: str, most: int | None = None) -> list[int]:
    """The runs that hold a slot as a whole, oldest first."""
    rows = [
        row
        for status in (TicketStatus.HELD, TicketStatus.UNSENT)
        for row in tickets.having(db, allowance, status, most)
    ]
    return sorted(row.run_id for row in rows if row.job_id.startswith(START_PREFIX))


def _replace(new: Change, job: Job, wanted: Sequence[needs.Need]) -> None:
    """The oldest holder that is not making way already goes, or else the oldest run that waits for one."""
    tx, db, locked = new.tx, new.tx.db, LockedAllowances.of(new.tx)
    need = needs.named(wanted, new.definition.when_full["replace"])
    # Its own worker locks it before the allowance, so this does too, if it can tell which run it will be.
    for run_id in _not_replaced(db, holders(db, need.allowance))[:1]:
        tx.try_lock(run_id)
    locked.lock(wanted, {})
    allowance = locked[need.allowance]
    if locked.has_free_slot(allowance) or not (holding := holders(db, allowance.id)):
        return
    staying = _not_replaced(db, holding)
    if not staying and allowance.waiting >= len(holding):
        lines = (admission.line_of(priority.value, wanted, replaces=True) for priority in Priority)
        staying = sorted(row.run_id for line in lines for row in tickets.first_in_line(db, line))
    if not staying or (other := tx.try_lock(staying[0])) is None:
        return
    # A worker may come to a caller's dispatch, or to the end of a debounce, after a later one.
    old, by = (other, new) if _came_before(other.run, new.run) else (new, other)
    old.run.ledger.is_replaced = True
    old.record("replaced", note=f"by workflow {by.run.id}")
    if old.run.live or (old.run.status is WorkflowStatus.FAILED and not old.run.ledger.undoing):
        owed.cancel(old)


def _not_replaced(db: Connection, run_ids: Sequence[int]) -> list[int]:
    return sorted(run_id for run_id, ledger in runs.ledgers(db, run_ids).items() if not ledger.is_replaced)


def _came_before(one: Run, other: Run) -> bool:
    if one.ledger.first_dispatch_at or other.ledger.first_dispatch_at:
        return (one.ledger.last_dispatch_at or 0) <= (other.ledger.last_dispatch_at or 0)
    return one.id < other.id
