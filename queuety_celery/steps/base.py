"""What every step kind has, and what it may know about its run."""

import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Protocol

from typing_extensions import Self

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..values import checks
from ..values.state import Entries, State
from . import targets
from .outcomes import Advance, Outcome
from .targets import ErrorRoute, Target


class Branch(NamedTuple):
    """A branch that has ended. The item and the output are encoded."""

    position: int
    item: Any
    output: Any
    error: str | None


class RunView(Protocol):
    @property
    def state(self) -> State: ...

    @property
    def now(self) -> int: ...

    @property
    def repeats(self) -> int:
        """How often this step has sent the run back in the current loop."""

    @property
    def branch_count(self) -> int: ...

    def branches(self) -> Sequence[Branch]: ...

    def strays(self) -> Sequence[Branch]:
        """The branches that succeeded late, and those in doubt."""

    @property
    def replaceable(self) -> Collection[str]:
        """The keys of the state that a wait may replace."""

    def group(self, key: str) -> list[int] | None: ...


def check_quorum(mode: str, quorum: int | None) -> None:
    if mode == "quorum":
        checks.count("In quorum mode, quorum", quorum)
    elif quorum is not None:
        raise DefinitionError(f"quorum={quorum!r} has no effect in {mode} mode. Add mode='quorum'.")


def without_defaults(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that were set. A later release can add a field and keep every hash."""
    values = ((f, getattr(instance, f.name)) for f in fields(instance))
    return {f.name: one for f, one in values if type(one) is not type(f.default) or one != f.default}


@dataclass(frozen=True, kw_only=True)
class Step:
    kind: ClassVar[str]
    method: ClassVar[str] = "handle"
    """The method that a class needs to serve as this step's handler."""
    may_stream: ClassVar[bool] = False
    asks_yes_or_no: ClassVar[bool] = False
    """``finish`` gets the truth of the handler's value. An error in testing it is the handler's."""
    reads_lazily: ClassVar[bool] = False
    """Its handler gets a state that decodes only what is read."""
    falls_through: ClassVar[bool] = True
    """False if it only ever goes to its targets."""
    ends_round: ClassVar[bool] = False
    _kinds: ClassVar[dict[str, type["Step"]]] = {}

    name: str
    compensation: str | None = None
    partial: bool | None = None
    """Whether the compensation runs for a step that did not complete. If None, one in doubt is held."""
    error_routes: Sequence[ErrorRoute] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Step._kinds[cls.kind] = cls

    @property
    def title(self) -> str:
        """For people. A step that is named by its position goes by its handler, or else by its kind."""
        if not self.name.rpartition(".")[2].isdigit():
            return self.name
        return (self.main_handler() or self.kind).rpartition(".")[2]

    def main_handler(self) -> str | None:
        return next(iter(self.handlers()), None)

    def to_document(self) -> dict[str, Any]:
        return {"kind": self.kind, **without_defaults(self)}

    @staticmethod
    def from_document(document: Mapping[str, Any]) -> "Step":
        return Step._kinds[document["kind"]](**{k: v for k, v in document.items() if k != "kind"})

    def check_after(self, earlier: Collection[str]) -> None:
        """Refuse a step that does not fit after the steps with these names."""

    def check_among(self, steps: Sequence["Step"]) -> None:
        """Refuse a step that does not fit the whole workflow."""

    def nested(self) -> Mapping[str, Any] | None:
        """The definition of the children that this step starts."""
        return None

    def legs(self) -> dict[int, Mapping[str, Any]]:
        """The definitions of its branches that are workflows, by their index in ``FanOutStep.work``."""
        return {}

    def targets(self) -> list[tuple[str, Target]]:
        """Where this step may go instead of the next, each after a word for why."""
        return [(targets.describe(route), route["target"]) for route in self.error_routes]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        routes = [{**route, "target": new(route["target"])} for route in self.error_routes]
        return replace(self, error_routes=routes)

    def handlers(self) -> list[str]:
        """The handlers that do this step's work."""
        return []

    def other_handlers(self) -> list[str]:
        """Those that it may call besides."""
        return [self.compensation] if self.compensation else []

    def enter(self, run: RunView) -> Outcome:
        """Say what the engine should do. It may be asked again, so it changes nothing."""
        raise NotImplementedError

    def finish(self, run: RunView, value: Any) -> Advance | Failure:
        """The work that ``enter`` asked for is done; each outcome says what ``value`` is."""
        return Advance()

    def output_if_skipped(self, given: Entries | None) -> Entries:
        """What the state gets when an operator skips the step, with or without an output."""
        return given or {}

    def output_so_far(self, run: RunView) -> Entries:
        """What a step that did not complete adds to the state that its compensation gets."""
        return {}

    def output_to_undo(self, run: RunView, outcome: Advance) -> Entries:
        """What a step that completed adds to that state."""
        return outcome.output

    @property
    def aggregate_key(self) -> str | None:
        """The key of the output to which its stray branches are added for its compensation."""
        return None

    def items(self, run: RunView, key: str) -> list[Any] | Failure:
        if key not in run.state:
            return self.lacks(key, "a list")
        items = run.state.get(key)
        return items if isinstance(items, list) else self.misfit(key, items, "a list")

    def lacks(self, key: str, expected: str) -> Failure:
        return Failure(
            FailureKind.INVALID_STATE,
            f"step {self.title!r} needs {expected} in state[{key!r}], and that key is missing. "
            "Put it in the payload, or return it from an earlier step.",
        )

    def misfit(self, key: str, value: Any, expected: str) -> Failure:
        return Failure(
            FailureKind.INVALID_STATE,
            f"step {self.title!r} needs state[{key!r}] to have {expected}, "
            f"and it has the {type(value).__name__} {reprlib.repr(value)}.",
        )
