"""Sending signals to a run."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..engine import advance, compensation
from ..engine.transaction import Change
from ..errors import InvalidPayload, InvalidTransition
from ..model import WorkflowStatus, require_status
from ..steps.signals import match_key_of
from ..store.queries import runs, signals
from ..store.tables.run import Answer
from ..values import checks, codec
from ..values.state import NEXT_STEP, misplaced_jump
from . import gates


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
    is_request: bool = False

    @property
    def id_digest(self) -> bytes:
        return runs.key_digest(self.signal_id or self.token)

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
    if isinstance(data := codec.as_stored(data, "signal"), Mapping) and NEXT_STEP in data:
        raise misplaced_jump("signal")
    return None if data is None else codec.encode(data, "signal")


def send(change: Change, new: NewSignal) -> None:
    run = change.run
    if store(change, new) and (run.status is WorkflowStatus.WAITING_FOR_SIGNAL or run.signals_waiting):
        advance.proceed(change)


def store(change: Change, new: NewSignal) -> bool:
    """False if the run has had it before."""
    run, id_digest = change.run, new.id_digest
    gate, name, data = None, str(new.name), new.data or "{}"
    if new.answer:
        try:
            gate, name = gates.find(change, new.answer, new.name, new.gate)
            data = gates.data_for(change, gate, new.data, new.gate)
        except InvalidTransition:
            names = set(gates.taking(change, new.answer, new.name).values())
            if signals.has_id(change.db, run.id, id_digest, names):
                return False  # its first copy has closed the gate
            raise
    number = run.events + 1
    row = {"run_id": run.id, "number": number, "name": name, "data": data, "rejects": new.answer == "reject"}
    ids: dict[str, Any] = {
        "signal_id": new.signal_id,
        "id_digest": id_digest,
        "reply": {} if new.is_request else None,
    }
    match_key = match_key_of(name, data, change.definition.steps)
    if not signals.insert_unless_seen(change.db, **row, **ids, match_key=match_key):
        return False
    require_status("signal", run.id, run.status)
    if run.undo.has_begun:
        raise InvalidTransition(
            f"Cannot signal workflow {run.id}: it is failed and {compensation.why_final(change)}, so it will "
            "never wait again. Undo whatever this signal reports, or dispatch a new run."
        )
    if gate:
        run.gates.answers.append(Answer(number, gate.name, name))
    note = f"{name} ({new.answer})" if new.answer else name
    change.record("signal_received", note=f"{note}: {new.comment}" if new.comment else note)
    run.may_have_signals = True
    run.signals_waiting += name in change.definition.signal_handlers
    return True
