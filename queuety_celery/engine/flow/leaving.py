"""Leaving a step that will not complete, for an error route, for a signal's handler or for an operator."""

from typing import Any

from ...model import ACTIVE, WorkflowStatus
from ...steps.outcomes import Fail
from ...store.queries import jobs, watches
from ...store.tables.job_details import OWN_JOBS, JobKind
from ...values.state import Entries
from ..transaction.change import Change
from . import compensate, legs, owed

SKIPPED = "step_skipped"


def begin(change: Change, kind: str, goto: str | None, output: Entries, **facts: Any) -> None:
    """``kind`` and ``facts`` are for the event that is recorded when the run moves."""
    run, visit = change.run, change.run.visit
    visit.leaving = {"kind": kind, "goto": goto, "output": change.pack(output), "facts": facts}
    change.drop_jobs([*OWN_JOBS, JobKind.TIMEOUT, JobKind.REMINDER])
    if visit.wait is not None and visit.child_id is None:
        watches.delete(change.db, run.id)
    visit.failed, visit.retried, visit.wait, visit.due_at = True, False, None, None
    if run.status in ACTIVE:
        run.status = WorkflowStatus.RUNNING
    change.proceed_soon()


def is_ready(change: Change) -> bool | Fail:
    """Whether the step's work has stopped, and its child or legs are undone."""
    run, visit = change.run, change.run.visit
    if visit.retried:
        visit.retried = False
        compensate.reopen_below(change)
    legs.stop(change, change.activation)
    in_flight = {job_id.partition(".")[0] for job_id in jobs.ids(change.db, run.id, OWN_JOBS)}
    if str(change.activation) in in_flight:
        return False
    if not visit.closed and not compensate.close_current_step(change):
        return False
    visit.closed = True
    if not legs.undo_since(change, change.activation):
        return False
    errors = legs.undo_errors(change, change.activation)
    if visit.child_id is not None:
        child = change.tx.lock(visit.child_id)
        if child.run.ledger.undoing and child.run.compensation == owed.RUNNING:
            return False
        if owed.is_stuck(child):
            errors = errors or [owed.error_in_child(child.run.id, child.run.ledger.undo_error)]
    if errors:
        return Fail(
            f"CompensationFailed: step {change.step.name!r} could not be undone to leave it. {errors[0]}"
        )
    if visit.child_id is not None:
        watches.delete(change.db, run.id)
    return True
