"""What all waits share: an optional time-out, and where to go when it comes."""

from dataclasses import dataclass

from ..errors import DefinitionError
from ..values import checks
from .base import Step
from .outcomes import Advance, Fail


@dataclass(frozen=True, kw_only=True)
class Waiting(Step):
    result_key: str | None = None
    timeout: float | None = None
    on_timeout: str | None = None

    def __post_init__(self) -> None:
        if self.result_key is not None:
            checks.state_key("result_key", self.result_key)
        if self.on_timeout is not None:
            checks.name("on_timeout", self.on_timeout)
            if self.timeout is None:
                raise DefinitionError(f"Step {self.name!r} has on_timeout but no timeout. Add timeout=...")

    def jumps(self) -> dict[str, str]:
        return {self.on_timeout: "timeout"} if self.on_timeout else {}

    def timed_out(self) -> Advance | Fail:
        if self.on_timeout:
            return Advance(goto=self.on_timeout, timed_out=True)
        return Fail(f"WaitTimeout: step {self.name!r} timed out, after its timeout of {self.timeout:g} s.")
