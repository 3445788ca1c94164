"""The buttons: which ones a run gets, and what they do."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..admin import Admin, Seen
from ..client import Queuety
from ..errors import InvalidPayload
from ..model import Explanation
from ..values import checks
from . import addresses, mending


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
    "run-held": Action(
        "Run the held compensation",
        "Running the compensations that were held.",
        "retry_compensation",
        "Do this if the step did have its effect, or if its compensation is harmless either way.",
    ),
    "resume": Action("Resume", "Resumed.", "resume_workflow"),
    "pause": Action("Pause", "Paused.", "pause_workflow"),
    "cancel": Action(
        "Cancel",
        "Cancelled.",
        "cancel_workflow",
        "This stops the run for good.",
    ),
    "input": Action("Give the input", "The input was given.", "submit_workflow_input"),
    "signal": Action("Send a signal", "The signal was sent.", "signal"),
    "update-state": Action("Change the state", "The state was changed.", "update_state"),
    "skip-step": Action("Skip the step", "The step was skipped.", "skip_step"),
    "dismiss-compensation": Action("Dismiss the compensation", "Dismissed.", "dismiss_compensation"),
    "upgrade": Action("Upgrade the definition", "Upgraded.", "upgrade_workflow"),
}


def offered(explanation: Explanation, *, is_in_doubt: bool) -> dict[str, Action]:
    hidden = [*mending.FORMS, *([] if is_in_doubt else ["run-held"])]
    buttons = {name: action for name, action in ACTIONS.items() if name not in hidden}
    return {name: action for name, action in buttons.items() if action.method in explanation.actions}


def perform(queuety: Queuety, run_id: int, name: str, form: Mapping[str, str]) -> None:
    action, visit = ACTIONS[name], addresses.number("activation", form)
    if (events := addresses.number("seen", form)) is not None:
        is_about_step = action.answers_gate or name in mending.FORMS
        seen = Seen(events, visit if is_about_step else None, despite_signals=name == "pause")
        queuety = Admin(queuety).unless_moved(seen)
    if action.answers_gate:
        comment = form.get("comment", "").strip()
        checked = checks.key("comment", comment, InvalidPayload) if comment else None
        Admin(queuety).answer(run_id, name, None, None, f"{run_id}-{visit}", checked)
    elif name in mending.FORMS:
        mending.FORMS[name](queuety, run_id, form)
    elif name == "run-held":
        queuety.retry_compensation(run_id, held=True)
    else:
        getattr(queuety, action.method)(run_id)
