"""Failing a run."""

from ...model import WorkflowStatus
from ...store.queries import events
from ..transaction.change import Change
from . import compensate, ending


def fail(change: Change, error: str, *, by_step: bool = True, undo: bool = True) -> None:
    """A run that has already stopped keeps its status and its first error.

    Without ``undo``, the fault is in the deployed code and not in the run's business. So its steps stay
    as they are, and an operator retries or cancels it.
    """
    run, plan = change.run, change.definition.plan
    run.visit.failed |= by_step
    if not run.live:
        return
    ending.end(change, WorkflowStatus.FAILED, error, left_to_operator=None if undo else True)
    step_name = change.definition.step_name(run.step)
    change.log_error(step_name, "Workflow %s (%s) failed at step %r. %s", run.id, plan.name, step_name, error)
    if plan.compensate_on_failure and undo:
        compensate.begin(change)


def was_left_to_operator(change: Change, failed_id: int) -> bool:
    """Of another run, whose failure fails this one."""
    return bool(events.last_failure(change.db, failed_id).get("left_to_operator"))
