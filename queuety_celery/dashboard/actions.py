"""The buttons: which ones a run gets, and what they do."""

from dataclasses import dataclass

from ..admin import Admin
from ..client import Queuety
from ..model import Explanation


@dataclass(frozen=True)
class Action:
    label: str
    done: str
    method: str
    """Of ``Queuety``."""
    warning: str | None = None
    """Shown before a second click, for what cannot be taken back."""
    answers_gate: bool = False


ACTIONS = {
    "approve": Action("Approve", "Approved.", "approve_workflow", answers_gate=True),
    "reject": Action(
        "Reject",
        "Rejected.",
        "reject_workflow",
        "Rejecting an approval fails the run. After a decision it goes on.",
        answers_gate=True,
    ),
    "retry": Action("Retry", "Retrying from the step that failed.", "retry_workflow"),
    "retry-compensation": Action(
        "Retry compensation", "Retrying the compensations that failed.", "retry_compensation"
    ),
    "resume": Action("Resume", "Resumed.", "resume_workflow"),
    "pause": Action("Pause", "Paused.", "pause_workflow"),
    "cancel": Action(
        "Cancel",
        "Cancelled.",
        "cancel_workflow",
        "This stops the run for good, and runs the compensations of its completed steps.",
    ),
}


def offered(explanation: Explanation) -> dict[str, Action]:
    return {name: action for name, action in ACTIONS.items() if action.method in explanation.actions}


def perform(queuety: Queuety, run_id: int, name: str, seen_visit: int | None) -> None:
    action = ACTIONS[name]
    if action.answers_gate:
        Admin(queuety).answer_gate(run_id, name, seen_visit)
    else:
        getattr(queuety, action.method)(run_id)
