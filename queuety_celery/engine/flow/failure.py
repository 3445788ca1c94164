"""Failing a run."""

from ...model import WorkflowStatus
from ..transaction.change import Change
from . import compensate, ending


def fail(change: Change, error: str, *, by_step: bool = True) -> None:
    """A run that has already stopped keeps its status and its first error."""
    change.run.visit.failed |= by_step
    if not change.run.live:
        return
    ending.end(change, WorkflowStatus.FAILED, error)
    if change.definition.plan.compensate_on_failure:
        compensate.begin(change)
