"""What a step asks the engine to do. The engine applies these, whatever the kind of step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from ..errors import InvalidPayload
from ..failure import Failure
from ..values import records
from ..values.state import NEXT_STEP, Entries, State, output_entries


class Advance(Struct, frozen=True, omit_defaults=True):
    """Complete the step, merge ``output`` and go to the step named ``goto``, or to the next."""

    output: Entries = {}
    """Encoded, as ``entries_of`` makes them."""
    goto: str | None = None
    repeating: bool = False
    """The jump counts towards a loop's ``max_iterations``."""
    timed_out: bool = False
    """The step gave up, so there is nothing of it to undo."""
    is_cut_off: bool = False
    """Its task's replacement ended early, so nobody knows how much of the step is done."""
    replaces_aggregate: bool = False
    """A reducer has put a value of its own under its fan-out's ``result_key``."""
    replaceable: Sequence[str] = ()
    """The keys of the output that a wait wrote, or that hold a typed default."""

    @classmethod
    def returning(cls, value: Any, state: State) -> "Advance":
        output = output_entries(value, state)
        goto = value.get(NEXT_STEP) if isinstance(value, Mapping) else None
        if not isinstance(goto, str | None):
            raise InvalidPayload(f"_next_step must be a step's name, NEXT, END or CANCEL, got {goto!r:.80}.")
        defaults = () if value is None or type(value) is dict else records.defaulted_keys(value)
        return cls(output, None if goto is None else str.__str__(goto), replaceable=defaults)


@dataclass(frozen=True)
class Call:
    """Run a handler, then give its value to ``Step.finish``."""

    handler: str


@dataclass(frozen=True)
class Sleep:
    """Call ``Step.finish`` at this moment."""

    until: int
    follows_state: bool = False
    """The moment comes from the state, and so moves when the state changes."""


@dataclass(frozen=True)
class FanOut:
    """Run the branches of a ``FanOutStep``, then its reducer, and give that one's value to ``finish``."""

    items: Sequence[str | None]
    """Encoded, one for each branch. None for a branch that gets only the state."""
    needed: int | None
    """How many must succeed. None waits for all, however they end."""
    window: int | None = None
    batch_size: int = 1
    runs_all: bool = False
    """Whether a failure waits for the other branches before it fails the step."""


class Signal(NamedTuple):
    number: int
    name: str
    data: str
    rejects: bool
    is_request: bool = False


@dataclass(frozen=True, kw_only=True)
class Await:
    """What both kinds of wait have."""

    mode: str = "all"
    timeout: float | None = None
    on_timeout: Advance | Failure | None = None
    reminders: Sequence[Sequence[Any]] = ()
    """The seconds and the handler of each."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """For the run's status."""


@dataclass(frozen=True, kw_only=True)
class AwaitSignals(Await):
    """Give ``Step.finish`` the oldest signals that are accepted: one of each name, or of any."""

    names: Sequence[str]
    accepts: Callable[[Signal], bool]
    match_key: int | None = None
    """Every signal that is accepted is stored under this key, or under none."""


@dataclass(frozen=True, kw_only=True)
class AwaitRuns(Await):
    """Once ``needed`` of these runs have completed, give ``Step.finish`` their states by id."""

    ids: Sequence[int]
    needed: int
    group: str | None = None


@dataclass(frozen=True)
class StartRuns:
    """Start ``Step.nested`` with each payload laid over ``shared``, and give the ids to ``Step.finish``."""

    shared: Entries
    """A part of the run's own state."""
    payloads: Sequence[Entries]
    group: str | None = None


@dataclass(frozen=True)
class RunChild:
    """Start ``Step.nested`` with this run's state, and give ``Step.finish`` what the child changed."""

    is_part: bool
    """Whether the child is undone with the run even after it has completed."""


@dataclass(frozen=True)
class Replacement:
    """A handler's value that means: run this definition as a child, and take its result as mine."""

    document: Mapping[str, Any]
    payload: Entries


@dataclass(frozen=True)
class NewRound:
    """Settle what the run has done, and go to its first step with these keys of the state, or with all."""

    keep: Sequence[str] | None


Outcome = (
    Call | Sleep | FanOut | AwaitSignals | AwaitRuns | StartRuns | RunChild | NewRound | Advance | Failure
)
