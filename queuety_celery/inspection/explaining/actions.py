"""Which methods of ``Queuety`` would move a run, or stop it, and would be accepted now."""

from collections.abc import Callable
from functools import partial

from ...engine.flow import owed
from ...engine.transaction.view import View
from ...model import ACTIVE, WorkflowStatus
from ...steps import WaitForSignal
from ...store.queries import runs
from ...store.queries.legs import LegStatus
from .runs import child_of, legs_of


def gate_takes(answer: str, view: View) -> bool:
    if view.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL:
        return False
    return isinstance(view.step, WaitForSignal) and view.step.signal_for(answer) is not None


def _can_retry(view: View) -> bool:
    run = view.run
    if not run.failed_not_undone or run.ledger.is_leg:
        return False
    parents = view.query(lambda db: runs.ledgers(db, run.ledger.ancestors[-1:]))
    return all(parent.visit.child_id == run.id for parent in parents.values()) and _child_allows_retry(view)


def _child_allows_retry(view: View) -> bool:
    """A failed child is retried with its parent. One that is being undone must be undone first."""
    if view.run.visit.leaving:
        return True
    if any(
        leg.run.ledger.undoing and leg.run.compensation in (owed.RUNNING, owed.FAILED)
        for leg in legs_of(view, LegStatus.FAILED)
    ):
        return False
    if (child := child_of(view)) is None:
        return True
    if child.run.ledger.undoing:
        return child.run.compensation not in (owed.RUNNING, owed.FAILED)
    return child.run.status is not WorkflowStatus.FAILED or _child_allows_retry(child)


_FITS: dict[str, Callable[[View], bool]] = {
    "approve_workflow": partial(gate_takes, "approve"),
    "reject_workflow": partial(gate_takes, "reject"),
    "submit_workflow_input": partial(gate_takes, "input"),
    "signal": lambda view: view.run.status is WorkflowStatus.WAITING_FOR_SIGNAL,
    "retry_workflow": _can_retry,
    "retry_compensation": lambda view: view.run.compensation == owed.FAILED,
    "resume_workflow": lambda view: view.run.status is WorkflowStatus.PAUSED,
    "pause_workflow": lambda view: view.run.status in ACTIVE,
    "cancel_workflow": lambda view: view.run.live or view.run.failed_not_undone,
}


def fitting(view: View) -> tuple[str, ...]:
    return tuple(method for method, fits in _FITS.items() if fits(view))
