"""``choose``: go to the target for a value of the state, or for the value that a handler returns."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from typing_extensions import Self

from ..failure import Failure, FailureKind
from .base import RunView, Step
from .outcomes import Advance, Call
from .targets import Target


def _is_same(value: Any, case: Any) -> bool:
    """``1`` is neither ``True`` nor ``1.0``. An enum of text or integers counts as its value."""
    is_same_type = isinstance(value, type(case)) and isinstance(value, bool) == isinstance(case, bool)
    return is_same_type and value == case


@dataclass(frozen=True, kw_only=True)
class Choose(Step):
    kind = "choose"
    falls_through = False

    path: Sequence[str] = ()
    handler: str | None = None
    cases: Sequence[Sequence[Any]]
    """A value and its target each."""
    otherwise: Target | None = None

    def handlers(self) -> list[str]:
        return [self.handler] if self.handler else []

    def targets(self) -> list[tuple[str, Target]]:
        others = [("otherwise", self.otherwise)] if self.otherwise else []
        return [*((str(value), target) for value, target in self.cases), *others, *super().targets()]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        cases = [[value, new(target)] for value, target in self.cases]
        otherwise = self.otherwise and new(self.otherwise)
        return replace(super().with_targets(new), cases=cases, otherwise=otherwise)

    def enter(self, run: RunView) -> Call | Advance | Failure:
        if self.handler:
            return Call(self.handler)
        try:
            value = run.state.at(self.path)
        except LookupError as missing:
            return Failure(
                FailureKind.INVALID_STATE,
                f"step {self.title!r} chooses on {missing.args[0]}, which is missing. "
                "Put it in the payload, or return it from an earlier step.",
            )
        return self.finish(run, value)

    def finish(self, run: RunView, value: Any) -> Advance | Failure:
        value = value.value if isinstance(value, Enum) else value
        if target := next((target for case, target in self.cases if _is_same(value, case)), self.otherwise):
            return Advance(goto=str(target))
        cases = ", ".join(repr(case) for case, _ in self.cases)
        return Failure(
            FailureKind.INVALID_STATE,
            f"step {self.title!r} has no case for {reprlib.repr(value)}. Its cases are "
            f"{cases:.1000}. Add one, or pass otherwise=.",
        )
