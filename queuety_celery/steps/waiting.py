"""What all waits share: reminders, an optional time-out, and where to go when that comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..values import checks
from .base import Step
from .outcomes import Advance, Fail
from .targets import Target


@dataclass(frozen=True, kw_only=True)
class Waiting(Step):
    result_key: str | None = None
    timeout: float | None = None
    on_timeout: Target | None = None
    reminders: Sequence[Sequence[Any]] = ()

    def __post_init__(self) -> None:
        if self.result_key is not None:
            checks.state_key("result_key", self.result_key)
        if self.on_timeout is not None and self.timeout is None:
            raise DefinitionError(f"Step {self.name!r} has on_timeout but no timeout. Add timeout=...")

    def format(self) -> int:
        return 2 if self.reminders else super().format()

    def targets(self) -> list[tuple[str, Target]]:
        return [*([("timeout", self.on_timeout)] if self.on_timeout else []), *super().targets()]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        return replace(super().with_targets(new), on_timeout=self.on_timeout and new(self.on_timeout))

    def reminder_times(self) -> Sequence[Sequence[Any]]:
        return self.reminders

    def timed_out(self) -> Advance | Fail:
        if self.on_timeout:
            return Advance(goto=str(self.on_timeout), timed_out=True)
        return Fail(f"WaitTimeout: step {self.name!r} timed out, after its timeout of {self.timeout:g} s.")
