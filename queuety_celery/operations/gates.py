"""Answers that name one visit to a gate, so that a second click cannot answer the next."""

from ..engine.transaction import Change
from ..engine.view import View
from ..errors import InvalidTransition
from ..steps.outcomes import Signal
from ..steps.signals import WaitForSignal
from ..store.queries import events, signals, timeline
from ..values.clock import to_datetime

_HOW_IT_ENDED = {
    "step_completed": "was answered",
    "step_timed_out": "timed out",
    "step_failed": "was rejected or timed out",
    "step_skipped": "was skipped",
    "step_interrupted": "was left because of a signal",
}


def id_of(view: View) -> str:
    return f"{view.run.id}-{view.run.visit.number}"


def answer(change: Change, gate: str, signal: Signal) -> None:
    """The wait takes the signal at once, although the run may be paused or in a caller's transaction."""
    run, wait = change.run, change.run.visit.wait
    step = change.step if gate == id_of(change) and run.live and wait else None
    if wait is None or not isinstance(step, WaitForSignal):
        raise _refusal(change, gate, _what_became_of(change, gate))
    if signal.name in wait.matched or (wait.matched and step.mode == "any"):
        raise _refusal(change, gate, "it has been answered already")
    if signal.name not in step.signals:
        raise _refusal(change, gate, f"step {step.name!r} does not take this answer")
    if not step.accepts(change, signal):
        raise _refusal(change, gate, f"the data lacks what step {step.name!r} must match")
    wait.matched[signal.name] = signal.number
    # Now, or a later visit would take it if the run left this one first.
    signals.consume(change.db, run.id, [signal.number])


def _what_became_of(change: Change, gate: str) -> str:
    run, (run_id, _, visit) = change.run, gate.partition("-")
    is_number = visit.isascii() and visit.isdigit() and len(visit) < 20
    if run_id != str(run.id) or not is_number or int(visit) > run.visit.number:
        return 'the run has had no such gate. Take the id from wait_details["gate_id"]'
    for event in timeline.read(change.db, run.id, only=_HOW_IT_ENDED):
        if event.details[events.VISIT] == int(visit):
            actor = f" by {event.details['actor']}" if "actor" in event.details else ""
            moment = f"{to_datetime(event.created_at):%Y-%m-%d %H:%M:%S} UTC"
            return f"step {event.details['step_name']!r} {_HOW_IT_ENDED[event.kind]}{actor} at {moment}"
    if not run.live:
        return f"the run is {run.status}" + (f" ({run.error})" if run.error else "")
    return "the run is no longer waiting there"


def _refusal(change: Change, gate: str, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot answer gate {gate!r:.80} of workflow {change.run.id}: {reason}.")
