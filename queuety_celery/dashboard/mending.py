"""The forms that mend a run or answer its wait: which ones it gets, and what they do."""

from collections.abc import Mapping
from typing import Any

from ..admin import Admin
from ..client import Queuety
from ..errors import InvalidPayload
from ..inspection.run_reader import RunReader
from ..model import WorkflowStatus
from ..values import parsing


def offered(admin: Admin, run: RunReader) -> list[str]:
    """Whether a handler is in flight is known only under the run's lock, so that is left to the refusal."""
    is_failed = run.status is WorkflowStatus.FAILED and not run.is_undone
    may_dismiss = run.compensation == "failed" or (is_failed and run.is_over) or run.is_exported
    if not (run.is_live or is_failed):
        return ["dismiss-compensation"] if may_dismiss else []
    fits = {
        "update-state": run.status is not WorkflowStatus.RUNNING or run.is_in_delay,
        "skip-step": run.step < len(run.definition.steps),
        "upgrade": bool(admin.templates),
        "dismiss-compensation": may_dismiss,
    }
    return [name for name, does in fits.items() if does]


def update_state(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    values, remove = json_object(form, "values"), [key for key in form.get("remove", "").splitlines() if key]
    if not (values or remove):
        raise InvalidPayload("Give values to set, or keys to remove.")
    Admin(queuety).correct_state(run_id, values, remove, reason_in(form))


def skip_step(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    queuety.skip_step(
        run_id,
        Admin(queuety).fitted(run_id, json_object(form, "output"))
        if form.get("output", "").strip()
        else None,
        reason=reason_in(form),
    )


def previewed(form: Mapping[str, str]) -> list[str]:
    return form.get("previewed", "").split()


def upgrade(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    queuety.upgrade_workflow(
        run_id, Admin(queuety).template(form.get("template", ""), previewed(form)), reason=reason_in(form)
    )


def dismiss_compensation(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    queuety.dismiss_compensation(run_id, reason=reason_in(form))


def submit_input(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    gate = f"{run_id}-{form.get('activation', '')}"
    Admin(queuety).answer(run_id, "input", _data(form), None, gate, None)


def send_signal(queuety: Queuety, run_id: int, form: Mapping[str, str]) -> None:
    queuety.signal(run_id, form.get("signal", ""), Admin(queuety).fitted(run_id, _data(form), insists=False))


def _data(form: Mapping[str, str]) -> Any:
    text = form.get("data", "").strip()
    return parsing.value(text, "What you gave as the data") if text else None


FORMS = {
    "input": submit_input,
    "signal": send_signal,
    "update-state": update_state,
    "skip-step": skip_step,
    "upgrade": upgrade,
    "dismiss-compensation": dismiss_compensation,
}


def reason_in(form: Mapping[str, str]) -> str:
    if not (reason := form.get("reason", "").strip()):
        raise InvalidPayload("Give a reason. It is shown in the timeline.")
    return reason


def json_object(form: Mapping[str, str], field: str) -> dict[str, Any]:
    value = parsing.value(form.get(field, "").strip() or "{}", f"What you gave as the {field}")
    if not isinstance(value, dict):
        raise InvalidPayload(f'The {field} must be a JSON object, such as {{"amount": 5}}.')
    return value
