"""What every step kind has, and what it may know about its run."""

import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Protocol

from typing_extensions import Self

from ..errors import DefinitionError
from ..values import checks, codec
from ..values.state import Entries, State
from . import targets
from .outcomes import Advance, Fail, Outcome
from .targets import ErrorRoute, Target


class Branch(NamedTuple):
    """One that has ended. The item and the output are encoded."""

    position: int
    item: Any
    output: Any
    error: str | None


class Signal(NamedTuple):
    number: int
    name: str
    data: str
    rejects: bool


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

    def group(self, key: str) -> list[int] | None: ...


def check_quorum(mode: str, quorum: int | None) -> None:
    if mode == "quorum":
        checks.count("In quorum mode, quorum", quorum)
    elif quorum is not None:
        raise DefinitionError(f"quorum={quorum!r} has no effect in {mode} mode. Add mode='quorum'.")


def without_defaults(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that were set. A later release can add a field and keep every hash."""
    values = ((f, getattr(instance, f.name)) for f in fields(instance))
    return {
        f.name: value
        for f, value in values
        if f.default is MISSING or type(value) is not type(f.default) or value != f.default
    }


@dataclass(frozen=True, kw_only=True)
class Step:
    kind: ClassVar[str]
    method: ClassVar[str] = "handle"
    """The method that a class needs to serve as this step's handler."""
    branch_method: ClassVar[str] = "handle"
    may_stream: ClassVar[bool] = False
    falls_through: ClassVar[bool] = True
    """False if it only ever goes to its targets."""
    _kinds: ClassVar[dict[str, type["Step"]]] = {}

    name: str
    compensation: str | None = None
    partial: bool = False
    error_routes: Sequence[ErrorRoute] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Step._kinds[cls.kind] = cls

    def to_document(self) -> dict[str, Any]:
        return {"kind": self.kind, **without_defaults(self)}

    @staticmethod
    def from_document(document: Mapping[str, Any]) -> "Step":
        return Step._kinds[document["kind"]](**{k: v for k, v in document.items() if k != "kind"})

    def format(self) -> int:
        """The lowest stored format that has this kind, and the options that this step uses."""
        is_new = (
            self.error_routes or self.legs() or any(targets.is_new(target) for _, target in self.targets())
        )
        return 2 if is_new else 1

    def check_after(self, earlier: Collection[str]) -> None:
        """Refuse a step that does not fit after the steps with these names."""

    def check_among(self, steps: Sequence["Step"]) -> None:
        """Refuse a step that does not fit the whole workflow."""

    def nested(self) -> Mapping[str, Any] | None:
        """The definition of the children that this step starts."""
        return None

    def undoes_child(self) -> bool:
        """Whether its child is undone with the run even after it has completed."""
        return False

    def legs(self) -> dict[int, Mapping[str, Any]]:
        """The definitions of its branches that are workflows, by their place in ``FanOut.handlers``."""
        return {}

    def leg_state(self, state: State, item: str | None) -> State:
        return state

    def starts_group(self) -> str | None:
        return None

    def targets(self) -> list[tuple[str, Target]]:
        """Where this step may go instead of the next, each after a word for why."""
        return [(targets.describe(route), route["target"]) for route in self.error_routes]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        return replace(
            self, error_routes=[{**route, "target": new(route["target"])} for route in self.error_routes]
        )

    def reminder_times(self) -> Sequence[Sequence[Any]]:
        """The seconds and the handler of each."""
        return ()

    def handlers(self) -> list[str]:
        """The handlers that do this step's work."""
        return []

    def enter(self, run: RunView) -> Outcome:
        raise NotImplementedError

    def arguments(self, run: RunView) -> tuple[Any, ...]:
        """What its handler gets after the state."""
        return ()

    def returned(self, value: Any) -> Any:
        """What ``finish`` gets for the handler's value. An error here is the handler's."""
        return value

    def finish(self, run: RunView, value: Any) -> Advance | Fail:
        """The work that ``enter`` asked for is done; ``value`` is what its handler, if any, returned."""
        return Advance()

    def accepts(self, run: RunView, signal: Signal) -> bool:
        raise NotImplementedError

    def signalled(self, run: RunView, signals: Sequence[Signal]) -> Advance | Fail:
        raise NotImplementedError

    def runs_completed(self, run: RunView, states: Mapping[int, State]) -> Advance | Fail:
        raise NotImplementedError

    def timed_out(self) -> Advance | Fail:
        raise NotImplementedError

    def output_so_far(self, run: RunView) -> Entries:
        """What a step that did not complete adds to the state that its compensation gets."""
        return {}

    def branch_output(self, value: Any) -> str:
        return codec.encode(value, "output")

    def shown_branch_output(self, output: str) -> Any:
        return codec.decode(output)

    def items(self, run: RunView, key: str) -> list[Any] | Fail:
        if key not in run.state:
            return self.lacks(key, "a list")
        items = run.state.get(key)
        return items if isinstance(items, list) else self.misfit(key, items, "a list")

    def lacks(self, key: str, expected: str) -> Fail:
        return Fail(
            f"InvalidState: step {self.name!r} needs {expected} in state[{key!r}], and that key is missing. "
            "Put it in the payload, or return it from an earlier step."
        )

    def misfit(self, key: str, value: Any, expected: str) -> Fail:
        return Fail(
            f"InvalidState: step {self.name!r} needs state[{key!r}] to have {expected}, "
            f"and it has the {type(value).__name__} {reprlib.repr(value)}."
        )
