"""``repeat_until`` and ``repeat_while``: go back to an earlier step."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..values import checks, codec
from .base import RunView, Step
from .outcomes import Advance, Call
from .targets import Target


@dataclass(frozen=True, kw_only=True)
class Repeat(Step):
    kind = "repeat"
    method = "matches"
    asks_yes_or_no = True

    target: str
    until: bool
    state_key: str | None = None
    expected: str = "true"
    """Encoded, since it can be any value that state can hold."""
    condition: str | None = None
    max_iterations: int | None = None

    def __post_init__(self) -> None:
        if (self.state_key is None) == (self.condition is None):
            raise DefinitionError("A repeat needs either state_key or condition, and not both.")
        if self.state_key is not None:
            checks.state_key("state_key", self.state_key)
        if self.max_iterations is not None:
            checks.count("max_iterations", self.max_iterations, minimum=0)

    def check_after(self, earlier: Collection[str]) -> None:
        if not isinstance(self.target, str) or self.target not in earlier:
            expected = f"the name of an earlier step ({', '.join(earlier) or 'there is none'})"
            raise checks.wrong("target_step", expected, self.target)

    def handlers(self) -> list[str]:
        return [self.condition] if self.condition else []

    def targets(self) -> list[tuple[str, Target]]:
        return [("until" if self.until else "while", self.target), *super().targets()]

    def enter(self, run: RunView) -> Call | Advance | Failure:
        if self.condition:
            return Call(self.condition)
        return self.finish(run, run.state.get(str(self.state_key)) == codec.decode(self.expected))

    def finish(self, run: RunView, value: Any) -> Advance | Failure:
        if bool(value) == self.until:
            return Advance()
        if self.max_iterations is not None and run.repeats >= self.max_iterations:
            return Failure(
                FailureKind.BUDGET_EXCEEDED,
                f"step {self.title!r} has gone back to {self.target!r} "
                f"{run.repeats} times, which is its max_iterations.",
            )
        return Advance(goto=self.target, repeating=True)
