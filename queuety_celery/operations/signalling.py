"""Sending signals to a run."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..engine import advance, compensation
from ..engine.transaction import Change
from ..errors import InvalidPayload, InvalidTransition
from ..model import WorkflowStatus, require_status
from ..steps.outcomes import Signal
from ..steps.signals import WaitForSignal, match_key_of
from ..store.queries import runs, signals
from ..values import checks, codec
from ..values.state import public_items
from . import gates

_CONVENTIONAL = {"approve": ("approval", "approved"), "reject": ("rejected",), "input": ("input",)}


@dataclass(frozen=True)
class NewSignal:
    name: str | None
    data: str | None
    answer: str | None = None
    """From a person: approve, reject or input. The gate then supplies what is None."""
    signal_id: str | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    """Stands in for a missing id, so that repeating the transaction cannot store the signal twice."""
    gate: str | None = None
    comment: str | None = None

    @classmethod
    def of(
        cls,
        name: str | None,
        data: Any,
        signal_id: str | None,
        answer: str | None = None,
        gate: str | None = None,
    ) -> "NewSignal":
        """From a user's arguments."""
        name = None if name is None else checks.name("signal_name", name, InvalidPayload)
        signal_id = None if signal_id is None else checks.key("signal_id", signal_id, InvalidPayload)
        gate = None if gate is None else checks.name("gate", gate, InvalidPayload)
        return cls(name, _encode_data(data), answer, signal_id, gate=gate)


def _encode_data(data: Any) -> str | None:
    if isinstance(data, Mapping):
        data = dict(public_items(data, "signal"))
    return None if data is None else codec.encode(data, "signal")


def send(change: Change, new: NewSignal) -> None:
    run = change.run
    if store(change, new) and (run.status is WorkflowStatus.WAITING_FOR_SIGNAL or run.signals_waiting):
        advance.proceed(change)


def store(change: Change, new: NewSignal) -> bool:
    """False if the run has had it before."""
    run = change.run
    name, expected = _gate_expects(change, new) if new.answer else (new.name, {})
    data = new.data or codec.encode(expected)
    signal = Signal(run.events + 1, str(name), data, new.answer == "reject")
    ids = {
        "run_id": run.id,
        "signal_id": new.signal_id,
        "id_digest": runs.key_digest(new.signal_id or new.token),
    }
    match_key = match_key_of(signal.name, data, change.definition.steps)
    stored = signals.insert_unless_seen(change.db, **signal._asdict(), **ids, match_key=match_key)
    if not stored:
        return False
    if new.gate is not None:
        gates.answer(change, new.gate, signal)
    require_status("signal", run.id, run.status)
    if run.undo.has_begun:
        raise InvalidTransition(
            f"Cannot signal workflow {run.id}: it is failed and {compensation.why_final(change)}, so it will "
            "never wait again. Undo whatever this signal reports, or dispatch a new run."
        )
    note = f"{name} ({new.answer})" if new.answer else name
    change.record("signal_received", note=f"{note}: {new.comment}" if new.comment else note)
    run.signals_waiting += name in change.definition.signal_handlers
    return True


def _gate_expects(change: Change, new: NewSignal) -> tuple[str, dict[str, Any]]:
    """The name and the least data that the current or next gate takes."""
    steps = change.definition.layout.nearest_first(change.run.step)
    waits = [step for step in steps if isinstance(step, WaitForSignal)]
    answer = str(new.answer)
    for step in waits:
        names = [new.name] if new.name else [step.signal_for(answer), *_CONVENTIONAL[answer]]
        if name := next((name for name in names if name in step.signals), None):
            if new.data is None and new.gate is None:
                _require_correlation_value(change, step)
            return name, step.expected_data(change)
    if new.name:
        return new.name, {}
    require_status("signal", change.run.id, change.run.status)
    raise InvalidTransition(
        f"Workflow {change.run.id} is {change.run.status} and has no gate that takes the answer {answer!r}. "
        "Name the signal with signal_name=, or use signal()."
    )


def _require_correlation_value(change: Change, step: WaitForSignal) -> None:
    """Without it the answer would be stored, and never match."""
    if (key := step.correlation_key) and key not in change.state:
        require_status("signal", change.run.id, change.run.status)
        raise InvalidTransition(
            f"Workflow {change.run.id} is {change.run.status}, and step {step.name!r} correlates on {key!r}, "
            "which is not in the state yet. Put it in data=, or answer once the run has reached that step."
        )
