"""``delay``: wait for a length of time, or until a moment held in the state."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from dateutil.parser import isoparse

from ..errors import DefinitionError
from ..failure import Failure
from ..values import checks, clock
from .base import RunView, Step
from .outcomes import Sleep


@dataclass(frozen=True, kw_only=True)
class Delay(Step):
    kind = "delay"

    seconds: float = 0.0
    until_key: str | None = None

    def __post_init__(self) -> None:
        if self.until_key is not None:
            checks.state_key("until_key", self.until_key)
            if self.seconds:
                message = "delay() takes a length of time or until_key, not both. Use two delays."
                raise DefinitionError(message)

    def enter(self, run: RunView) -> Sleep | Failure:
        if self.until_key is None:
            return Sleep(run.now + clock.micros(self.seconds))
        if self.until_key not in run.state:
            return self.lacks(self.until_key, "the moment to wait for")
        value = run.state.get(self.until_key)
        moment = _as_datetime(value)
        if moment is None:
            expected = "an aware datetime or an ISO 8601 string with an offset"
            return self.misfit(self.until_key, value, expected)
        if moment.utcoffset() is None:
            expected = "a time zone or a UTC offset, since a naive datetime is ambiguous"
            return self.misfit(self.until_key, value, expected)
        return Sleep(clock.from_datetime(moment), follows_state=True)


def _as_datetime(value: Any) -> datetime | None:
    try:
        return value if isinstance(value, datetime) else isoparse(value) if isinstance(value, str) else None
    except (ValueError, OverflowError):
        return None
