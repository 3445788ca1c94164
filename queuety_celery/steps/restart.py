"""``restart``: a step that begins the run's next round."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import DefinitionError
from .base import RunView, Step
from .outcomes import NewRound


@dataclass(frozen=True, kw_only=True)
class Restart(Step):
    kind = "restart"
    falls_through = False
    ends_round = True

    keep: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.compensation:
            raise DefinitionError(
                f"Step {self.name!r} is a restart, which is never undone. Put compensate_with after the step "
                "whose work it undoes."
            )

    def enter(self, run: RunView) -> NewRound:
        return NewRound(self.keep)
