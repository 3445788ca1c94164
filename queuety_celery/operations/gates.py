"""Finding the one visit to one gate that a person's answer is for, so that it can never pass another."""

from collections.abc import Mapping

from ..engine.transaction import Change
from ..engine.view import View
from ..errors import InvalidTransition
from ..failure import FailureKind
from ..model import require_status
from ..steps.outcomes import Signal
from ..steps.signals import WaitForSignal
from ..store.queries import events, signals, timeline
from ..values import codec
from ..values.clock import to_datetime

_HOW_IT_ENDED = {
    "step_completed": "was answered",
    "step_timed_out": "timed out",
    "step_failed": "was rejected or timed out",
    "step_skipped": "was skipped",
    "step_interrupted": "was left because of a signal",
}


_CONVENTIONAL = {"approve": ("approval", "approved"), "reject": ("rejected",), "input": ("input",)}
_SIGNALS_READ = 100
_BY_ID = 'Pass gate= with the id from wait_details["gate_id"]'


def id_of(view: View) -> str:
    return f"{view.run.id}-{view.run.visit.number}"


def taking(view: View, answer: str, signal_name: str | None) -> dict[int, str]:
    """The steps that take the answer approve, reject or input, each with its signal for that."""
    found = {}
    for index, step in enumerate(view.definition.steps):
        if isinstance(step, WaitForSignal):
            names = [signal_name] if signal_name else [step.signal_for(answer), *_CONVENTIONAL[answer]]
            if name := next((name for name in names if name in step.signals), None):
                found[index] = name
    return found


def find(change: Change, answer: str, signal_name: str | None, gate: str | None) -> tuple[WaitForSignal, str]:
    """The gate and its signal. Raises unless it is open for this answer."""
    run, definition, signals_of = change.run, change.definition, taking(change, answer, signal_name)
    if gate is not None and (gate == id_of(change) or gate not in definition.index_of):
        if gate != id_of(change) or not (run.live and run.visit.wait):
            raise refusal(change, gate, _what_became_of(change, gate))
        index = run.step
    else:
        require_status("signal", run.id, run.status)
        index = _the_only(change, answer, signals_of) if gate is None else definition.index_of[gate]
        if index in signals_of:
            _require_ahead(change, index)
    step = definition.steps[index]
    if index not in signals_of or not isinstance(step, WaitForSignal):
        raise refusal(change, gate or step.name, f"step {step.name!r} does not take this answer")
    if _has_answer(change, step, signals_of[index]):
        raise refusal(change, gate or step.name, "it has been answered already")
    return step, signals_of[index]


def _the_only(change: Change, answer: str, signals_of: Mapping[int, str]) -> int:
    run = change.run
    if not signals_of:
        raise InvalidTransition(
            f"Workflow {run.id} is {run.status} and has no gate that takes the answer {answer!r}. "
            "Name the signal with signal_name=, or use signal()."
        )
    if len(signals_of) > 1:
        names = ", ".join(repr(change.definition.steps[index].name) for index in signals_of)
        raise InvalidTransition(
            f"Workflow {run.id} has several gates that take the answer {answer!r}: {names:.1000}. "
            f"{_BY_ID}, or with the name of the step."
        )
    return min(signals_of)


def _require_ahead(change: Change, index: int) -> None:
    """For a gate that was not given by its id, which alone tells two visits apart."""
    run, layout, name = change.run, change.definition.layout, change.definition.steps[index].name
    is_here, is_passed = run.step == index, name in run.gates.passed
    if index in layout.reachable(index) or (is_here and is_passed):
        raise refusal(change, name, f"it is in a loop, so the answer must be for one visit. {_BY_ID}")
    if is_passed or (layout.precedes(index, run.step) and index not in layout.reachable(run.step)):
        raise refusal(change, name, "the run is past it")


def _has_answer(change: Change, step: WaitForSignal, name: str) -> bool:
    run, failure = change.run, change.run.failure
    is_here = not change.past_last_step and change.step is step
    given = {one.name for one in run.gates.answers if one.step == step.name}
    if is_here and (run.visit.exit or (failure and failure.kind is FailureKind.REJECTED)):
        return True
    if is_here and run.live and run.visit.wait:
        given.update(run.visit.wait.matched)
    others = (one for one in change.definition.steps if isinstance(one, WaitForSignal) and one is not step)
    if is_here or all(set(one.signals).isdisjoint(step.signals) for one in others):
        bound = {one.number for one in run.gates.answers}
        waiting = (Signal(*row) for row in signals.waiting(change.db, run.id, step.signals, 0, _SIGNALS_READ))
        plain = (one for one in waiting if one.name in step.signals and one.number not in bound)
        given.update(one.name for one in plain if step.accepts(change, one))
    return name in given or (bool(given) and step.mode == "any")


def data_for(change: Change, step: WaitForSignal, data: str | None, gate: str | None) -> str:
    """The caller's data, which must match, or else the least that the gate takes."""
    run, key = change.run, step.correlation_key
    if data is None:
        if key and key not in change.state:
            raise InvalidTransition(
                f"Workflow {run.id} is {run.status}, and step {step.name!r} correlates on {key!r}, which is "
                "not in the state yet. Put it in data=, or answer once the run has reached that step."
            )
        return codec.encode(step.expected_data(change))
    # Until the run is at the gate, the value that it correlates on may still change.
    is_here = not change.past_last_step and change.step is step
    if not (
        step.accepts(change, Signal(0, "", data, False))
        if is_here
        else step.match_key_for(codec.decode(data)) is not None
    ):
        raise refusal(change, gate or step.name, f"the data lacks what step {step.name!r} must match")
    return data


def _what_became_of(change: Change, gate: str) -> str:
    run, (run_id, _, visit) = change.run, gate.partition("-")
    is_number = visit.isascii() and visit.isdigit() and len(visit) < 20
    if run_id != str(run.id) or not is_number or int(visit) > run.visit.number:
        return f"the run has had no such gate. {_BY_ID}, or with the name of the step"
    for event in timeline.read(change.db, run.id, only=_HOW_IT_ENDED):
        if event.details[events.VISIT] == int(visit):
            actor = f" by {event.details['actor']}" if "actor" in event.details else ""
            moment = f"{to_datetime(event.created_at):%Y-%m-%d %H:%M:%S} UTC"
            return f"step {event.details['step_name']!r} {_HOW_IT_ENDED[event.kind]}{actor} at {moment}"
    if not run.live:
        return f"the run is {run.status}" + (f" ({run.error})" if run.error else "")
    return "the run is no longer waiting there"


def refusal(change: Change, gate: str, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot answer gate {gate!r:.80} of workflow {change.run.id}: {reason}.")
