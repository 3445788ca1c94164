"""What ``parallel`` and ``for_each`` share: branches that are handlers or legs, and a join."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..failure import Failure
from ..values import codec
from ..values.state import State
from .base import RunView, Step


@dataclass(frozen=True, kw_only=True)
class FanOutStep(Step):
    """A step whose ``enter`` answers with ``FanOut``."""

    branch_method: ClassVar[str] = "handle"
    """The method that a class needs to serve as a branch's handler."""

    reducer: str | None = None

    def work(self) -> Sequence[str | Mapping[str, Any]]:
        """What the branches run. Each is the name of a handler, or the definition of a leg."""
        raise NotImplementedError

    def place_of(self, position: int) -> int:
        """The index in ``work`` of what the branch at this position runs."""
        raise NotImplementedError

    def branch_handlers(self) -> dict[int, str]:
        """By their index in ``work``."""
        return {place: one for place, one in enumerate(self.work()) if isinstance(one, str)}

    def legs(self) -> dict[int, Mapping[str, Any]]:
        return {place: one for place, one in enumerate(self.work()) if not isinstance(one, str)}

    def handlers(self) -> list[str]:
        return [*self.branch_handlers().values(), *filter(None, [self.reducer])]

    def main_handler(self) -> str | None:
        return self.describe_branch(0) if len(self.work()) == 1 else None

    def leg_state(self, state: State, item: str | None) -> State:
        return state

    def describe_branch(self, position: int) -> str:
        work = self.work()[self.place_of(position)]
        return work if isinstance(work, str) else str(work["name"])

    def branch_output(self, value: Any, state: Container[str]) -> str:
        """Encode what a branch returned. ``state`` has the keys that are never control values."""
        return codec.encode(value, "output")

    def clash(self, run: RunView) -> Failure | None:
        """Why the outputs of the branches so far cannot be merged, if that is so."""
        return None

    def shown_branch_output(self, output: str) -> Any:
        return codec.decode(output)

    def aggregate(self, run: RunView) -> Any:
        """What the reducer gets after the state."""
        raise NotImplementedError
