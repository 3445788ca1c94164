"""``then``: run one handler and merge what it returns."""

from dataclasses import dataclass
from typing import Any

from .base import RunView, Step
from .outcomes import Advance, Call


@dataclass(frozen=True, kw_only=True)
class Then(Step):
    kind = "then"
    may_stream = True

    handler: str

    def handlers(self) -> list[str]:
        return [self.handler]

    def enter(self, run: RunView) -> Call:
        return Call(self.handler)

    def finish(self, run: RunView, value: Any) -> Advance:
        return Advance.returning(value, run.state)
