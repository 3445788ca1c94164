"""The one place where a run becomes completed, failed or cancelled."""

from typing import Any

from ...model import WorkflowStatus
from ...store.queries import jobs, watches
from ...store.tables.job_details import STEP_JOBS, TIME_LIMITS, JobKind
from ..transaction.change import Change
from . import wakeups


def end(change: Change, status: WorkflowStatus, error: str | None = None, **details: Any) -> None:
    run = change.run
    run.status = status
    run.error = error or run.error
    run.ledger.start_job = None
    run.finished_at = change.clock.now()
    if run.ledger.has_legs:
        run.compensation = "running"  # until it is known that none of them is being undone
        change.proceed_soon()  # their news may have been left unread for a signal's handler
    change.record(status.value, error=error, **details)
    if change.tx.borrowed:
        change.follow_up()
    else:
        release(change)


def release(change: Change) -> None:
    """Drop what a run that has ended no longer needs, and wake those that wait for it. Safe to repeat."""
    run = change.run
    if run.status is not WorkflowStatus.COMPLETED:
        change.drop_jobs([*STEP_JOBS, *TIME_LIMITS, JobKind.START])
    elif run.ledger.deadline_at:
        jobs.delete_unclaimed(change.db, run.id, [JobKind.DEADLINE])
    # A parent keeps watching its child, whose compensation it may have to wait for.
    if run.visit.wait is not None and run.visit.child_id is None:
        watches.delete(change.db, run.id)
    wakeups.notify(change, run.status.value)
