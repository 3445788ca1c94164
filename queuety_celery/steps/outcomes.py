"""What a step asks the engine to do. The engine applies these and never asks which kind of step spoke."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidPayload
from ..values.state import Entries, public_entries


@dataclass(frozen=True)
class Call:
    """Run a handler, then give its value to ``Step.finish``."""

    handler: str


@dataclass(frozen=True)
class Sleep:
    """Call ``Step.finish`` at this moment."""

    until: int
    follows_state: bool = False


@dataclass(frozen=True)
class FanOut:
    """Run a branch per handler or, with ``items``, per item. Then the reducer, then ``Step.finish``."""

    handlers: Sequence[str | None]
    """None stands for one of ``Step.legs``."""
    needed: int | None
    """How many must succeed. None waits for all, however they end."""
    items: Sequence[str] | None = None
    window: int | None = None
    reducer: str | None = None
    batch_size: int = 1

    @property
    def total(self) -> int:
        return len(self.handlers if self.items is None else self.items)

    @property
    def leg_count(self) -> int:
        return self.handlers.count(None) * (1 if self.items is None else self.total)


@dataclass(frozen=True)
class AwaitSignals:
    """Give ``Step.signalled`` the oldest signals that ``Step.accepts``: one of each name, or of any."""

    names: Sequence[str]
    mode: str
    timeout: float | None
    details: Mapping[str, Any]
    """For the run's status."""
    match_key: int | None = None
    """Every signal that the step accepts is stored under this key, or under none."""


@dataclass(frozen=True)
class AwaitRuns:
    """Call ``Step.runs_completed`` once ``needed`` of these runs have completed."""

    ids: Sequence[int]
    needed: int
    mode: str = "all"
    timeout: float | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None


@dataclass(frozen=True)
class StartRuns:
    """Start ``Step.nested`` with each payload laid over ``shared``, and give the ids to ``Step.finish``."""

    shared: Entries
    payloads: Sequence[Entries]


@dataclass(frozen=True)
class RunChild:
    """Start ``Step.nested`` with this run's state and await it. It stops and retries with its parent."""


@dataclass(frozen=True)
class Advance:
    """Complete the step, merge ``output`` and go to the step named ``goto``, or to the next."""

    output: Entries = field(default_factory=dict)
    goto: str | None = None
    repeating: bool = False
    timed_out: bool = False
    """The step gave up, so there is nothing of it to undo."""

    @classmethod
    def returning(cls, value: Any) -> "Advance":
        output = public_entries(value, "output")
        goto = value.get("_next_step") if isinstance(value, Mapping) else None
        if not isinstance(goto, str | None):
            raise InvalidPayload(f"_next_step must be a step's name, NEXT, END or CANCEL, got {goto!r:.80}.")
        return cls(output, None if goto is None else str.__str__(goto))


@dataclass(frozen=True)
class Fail:
    error: str
    undo: bool = True
    """False for a fault of the deployed code, which is no reason to compensate."""
    raised: Sequence[str] = ()
    """If a handler raised it: the qualified names of its class and that class's bases."""
    is_passed_on: bool = False
    """It has failed a leg or a child already."""

    def to_dict(self, step_name: str | None) -> dict[str, Any]:
        """As users get it."""
        kind, _, message = self.error.partition(": ")
        return {"type": kind, "message": message, "step": step_name}


Outcome = Call | Sleep | FanOut | AwaitSignals | AwaitRuns | StartRuns | RunChild | Advance | Fail
