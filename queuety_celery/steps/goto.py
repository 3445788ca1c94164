"""``goto``: a step that only goes somewhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from typing_extensions import Self

from ..errors import DefinitionError
from .base import RunView, Step
from .outcomes import Advance
from .targets import Target


@dataclass(frozen=True, kw_only=True)
class Goto(Step):
    kind = "goto"
    falls_through = False

    target: Target

    def __post_init__(self) -> None:
        if self.error_routes:
            raise DefinitionError(
                f"Step {self.name!r} is a goto, which cannot fail, so its on_error can never be reached. "
                "Put on_error right after the step that fails."
            )

    def targets(self) -> list[tuple[str, Target]]:
        return [("goto", self.target)]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        return replace(self, target=new(self.target))

    def enter(self, run: RunView) -> Advance:
        return Advance(goto=str(self.target))
