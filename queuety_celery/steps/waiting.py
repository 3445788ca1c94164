"""What all waits share: reminders, an optional time-out, and where to go when that comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..values import checks
from .base import Step
from .outcomes import Advance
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

    def targets(self) -> list[tuple[str, Target]]:
        return [*([("timeout", self.on_timeout)] if self.on_timeout else []), *super().targets()]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        return replace(super().with_targets(new), on_timeout=self.on_timeout and new(self.on_timeout))

    def other_handlers(self) -> list[str]:
        return [*super().other_handlers(), *(handler for _, handler in self.reminders)]

    def timing(self) -> dict[str, Any]:
        """The fields of ``Await`` that are about time."""
        on_timeout: Advance | Failure | None = None
        if self.on_timeout:
            on_timeout = Advance(goto=str(self.on_timeout), timed_out=True)
        elif self.timeout is not None:
            message = f"step {self.name!r} timed out, after its timeout of {self.timeout:g} s."
            on_timeout = Failure(FailureKind.WAIT_TIMEOUT, message)
        return {"timeout": self.timeout, "on_timeout": on_timeout, "reminders": self.reminders}
