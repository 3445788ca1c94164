"""The buttons: which ones a run gets, and what they do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..engine.core import Engine
from ..engine.flow import compensate
from ..engine.operations import control, signalling
from ..engine.transaction.change import Change
from ..engine.transaction.view import View
from ..errors import InvalidTransition
from ..model import ACTIVE, WorkflowStatus
from ..steps import WaitForSignal


@dataclass(frozen=True)
class Action:
    label: str
    done: str
    fits: Callable[[View], bool]
    apply: Callable[[Change], None]
    warning: str | None = None
    """Shown before a second click, for what cannot be taken back."""
    answers_gate: bool = False


def _gate_takes(answer: str, view: View) -> bool:
    if view.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL:
        return False
    return isinstance(view.step, WaitForSignal) and view.step.signal_for(answer) is not None


def _answer(answer: str, label: str, done: str, warning: str | None = None) -> Action:
    def send(change: Change) -> None:
        signalling.send(change, signalling.NewSignal(None, None, answer))

    return Action(label, done, partial(_gate_takes, answer), send, warning, answers_gate=True)


ACTIONS = {
    "approve": _answer("approve", "Approve", "Approved."),
    "reject": _answer(
        "reject", "Reject", "Rejected.", "Rejecting an approval fails the run. After a decision it goes on."
    ),
    "retry": Action(
        "Retry",
        "Retrying from the step that failed.",
        lambda view: view.run.failed_not_undone,
        control.retry,
    ),
    "retry-compensation": Action(
        "Retry compensation",
        "Retrying the compensations that failed.",
        lambda view: view.run.compensation == compensate.FAILED,
        control.retry_compensation,
    ),
    "resume": Action(
        "Resume", "Resumed.", lambda view: view.run.status is WorkflowStatus.PAUSED, control.resume
    ),
    "pause": Action("Pause", "Paused.", lambda view: view.run.status in ACTIVE, control.pause),
    "cancel": Action(
        "Cancel",
        "Cancelled.",
        lambda view: view.run.live or view.run.failed_not_undone,
        control.cancel,
        "This stops the run for good, and runs the compensations of its completed steps.",
    ),
}


def offered(view: View) -> dict[str, Action]:
    return {name: action for name, action in ACTIONS.items() if action.fits(view)}


def perform(engine: Engine, run_id: int, name: str, seen_activation: str) -> None:
    action = ACTIONS[name]

    def apply(change: Change) -> None:
        # Answers are stored, so a second click or an old page would otherwise answer the next gate.
        is_as_seen = action.fits(change) and seen_activation == str(change.run.ledger.activation)
        if action.answers_gate and not is_as_seen:
            raise InvalidTransition(
                f"Cannot {name} workflow {run_id}: it is no longer waiting where that page showed it. "
                "It may have been answered already. Look at the run again."
            )
        action.apply(change)

    engine.change(run_id, apply, repeatable=False)
