"""Waiting for signals, and the three gates that people answer: approval, input and decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from hashlib import sha256
from typing import Any

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..values import checks, codec
from ..values.equality import is_same
from ..values.state import entries_of
from .base import RunView, Step
from .outcomes import Advance, AwaitSignals, Signal
from .waiting import Waiting

_MATCHES_NOTHING = -1


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(k in whole and _contains(whole[k], v) for k, v in part.items())
    return is_same(whole, part)


def _canonical(value: Any) -> Any:
    """The same JSON for equal values, such as ``7``, ``7.0`` and ``Decimal("7.00")``. Others may share it.

    Stored keys depend on it, so it can never change.
    """
    if isinstance(value, int | float | Decimal):
        return float(value) + 0.0 if -(10**300) < value < 10**300 else None
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, dict):
        return [[key, _canonical(value[key])] for key in sorted(value)]
    if isinstance(value, datetime | time):
        return None  # one moment has many spellings
    return value.hex() if isinstance(value, bytes) else str(value)


def match_key_of(signal_name: str, data: str, steps: Sequence[Step]) -> int | None:
    """The key to store a signal under, so that waits which would refuse it need not read it.

    It holds for these steps only. None, which every wait reads, if waits with different rules could take it.
    """
    waits = [step for step in steps if isinstance(step, WaitForSignal) and signal_name in step.signals]
    if not waits:
        return None
    value = codec.decode(data) if any(step.match_payload or step.correlation_key for step in waits) else None
    keys = {step.match_key_for(value) for step in waits} - {None}
    return None if len(keys) > 1 else keys.pop() if keys else _MATCHES_NOTHING


@dataclass(frozen=True, kw_only=True)
class WaitForSignal(Waiting):
    kind = "signal"

    signals: Sequence[str]
    mode: str = "all"
    match_payload: str | None = None
    """Encoded."""
    correlation_key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.signals:
            checks.name("A signal's name", name)
        if not self.signals or len(set(self.signals)) < len(self.signals):
            raise checks.wrong("The signals to wait for", "one or more different names", self.signals)
        if self.mode == "quorum":
            raise DefinitionError("Signals are awaited in mode 'all' or 'any'. Quorums are for workflows.")
        if self.correlation_key is not None:
            checks.state_key("correlation_key", self.correlation_key)

    def enter(self, run: RunView) -> AwaitSignals | Failure:
        if self.correlation_key and self.correlation_key not in run.state:
            return self.lacks(self.correlation_key, "the value that its signal must carry")
        value = run.state.get(self.correlation_key) if self.correlation_key else None
        details = {"gate": self.kind, "result_key": self.result_key}
        details |= {"correlation_key": self.correlation_key, "correlation_value": value}
        accepts, key = partial(self.accepts, run), self._match_key(value)
        return AwaitSignals(
            names=self.signals,
            accepts=accepts,
            match_key=key,
            mode=self.mode,
            details=details,
            **self.timing(),
        )

    def _match_key(self, correlation_value: Any) -> int:
        rule = codec.dump_json([self.match_payload, self.correlation_key, _canonical(correlation_value)])
        return int.from_bytes(sha256(codec.to_bytes(rule)).digest()[:6], "big")

    def match_key_for(self, data: Any) -> int | None:
        """The key of the visits that could accept this data. None if no visit could."""
        expected, key = codec.decode(self.match_payload) if self.match_payload else {}, self.correlation_key
        if key:
            if not isinstance(data, dict) or key not in data:
                return None
            expected[key] = data[key]
        if expected and not _contains(data, expected):
            return None
        return self._match_key(data[key] if key else None)

    def signal_for(self, answer: str) -> str | None:
        """The signal by which a person gives this gate the answer approve, reject or input."""
        return None

    def expected_data(self, run: RunView) -> dict[str, Any]:
        expected = codec.decode(self.match_payload) if self.match_payload else {}
        if self.correlation_key:
            expected[self.correlation_key] = run.state.get(self.correlation_key)
        return expected

    def accepts(self, run: RunView, signal: Signal) -> bool:
        expected = self.expected_data(run)
        if not expected:
            return True
        data, key = codec.decode(signal.data), self.correlation_key
        return _contains(data, expected) and (key is None or is_same(data[key], expected[key]))

    def finish(self, run: RunView, value: Sequence[Signal]) -> Advance | Failure:
        if self.result_key:
            return self.stored(self._result(value))
        sources = {}
        for signal in value:
            data = self._mergeable(signal)
            if not isinstance(data, Mapping):
                return Failure(
                    FailureKind.INVALID_PAYLOAD,
                    f"step {self.title!r} merges signal {signal.name!r} into the state, so "
                    f"its data must be a dict, not {type(data).__name__}. Retry the run, and send it again.",
                )
            sources[f"the signal {signal.name!r}"] = entries_of(data, "signal")
        return self.merged(run, sources)

    def _result(self, signals: Sequence[Signal]) -> Any:
        return codec.decode(signals[0].data)

    def _mergeable(self, signal: Signal) -> Any:
        return codec.decode(signal.data)


@dataclass(frozen=True, kw_only=True)
class WaitForSignals(WaitForSignal):
    kind = "signals"

    def _result(self, signals: Sequence[Signal]) -> Any:
        return {signal.name: codec.decode(signal.data) for signal in signals}


@dataclass(frozen=True, kw_only=True)
class WaitForInput(WaitForSignal):
    kind = "input"

    def signal_for(self, answer: str) -> str | None:
        return self.signals[0] if answer == "input" else None


@dataclass(frozen=True, kw_only=True)
class WaitForApproval(WaitForSignal):
    kind = "approval"

    def signal_for(self, answer: str) -> str | None:
        return self.signals[0] if answer in ("approve", "reject") else None

    def finish(self, run: RunView, value: Sequence[Signal]) -> Advance | Failure:
        if not value[0].rejects:
            return super().finish(run, value)
        reason = codec.decode(value[0].data)
        ending = f": {reason!r:.1000}" if reason else "."
        return Failure(FailureKind.REJECTED, f"step {self.title!r} was rejected{ending}")


@dataclass(frozen=True, kw_only=True)
class WaitForDecision(WaitForSignal):
    """Its signals are the one that approves, then the one that rejects."""

    kind = "decision"

    def signal_for(self, answer: str) -> str | None:
        return {"approve": self.signals[0], "reject": self.signals[1]}.get(answer)

    def _result(self, signals: Sequence[Signal]) -> Any:
        return self._mergeable(signals[0])

    def _mergeable(self, signal: Signal) -> Any:
        approved = signal.name == self.signals[0] and not signal.rejects
        outcome = "approved" if approved else "rejected"
        return {"outcome": outcome, "signal": signal.name, "data": codec.decode(signal.data)}
