"""How the members of a canvas's last group ended, if that group has failed the run."""

from ..engine.view import View
from ..failure import Failure, FailureKind
from ..steps.canvas import Group
from ..store.queries import timeline


def members(view: View) -> list[str | Failure] | None:
    """The encoded result or the failure of each. None unless all have ended."""
    run, fan = view.run, view.run.visit.fan
    is_last = run.step == len(view.definition.steps) - 1 and isinstance(view.step, Group)
    if not (is_last and fan and fan.succeeded + fan.failed == fan.total):
        return None
    events = view.query(lambda db: timeline.read(db, run.id, only=["attempt_failed", "leg_failed"]))
    last = {event.details.get("branch"): event.details for event in events}
    found: list[str | Failure] = []
    for branch in view.branches():
        name, _, message = str(branch.error).partition(": ")
        told = last.get(branch.position, {})
        told = told if told.get("error") == branch.error else {}
        kind = next((kind for kind in FailureKind if kind.value == name), FailureKind.EXCEPTION)
        failure = Failure(kind, message, True, name, told.get("raised", ()), details=told.get("raised_with"))
        found.append(branch.output or failure)
    return found
