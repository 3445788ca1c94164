"""Stored times are whole microseconds since 1970 on the database's UTC clock."""

import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from math import ceil

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def system_clock() -> int:
    return time.time_ns() // 1000


def micros(seconds: float) -> int:
    return ceil(seconds * SECOND)


def to_datetime(moment: int) -> datetime:
    """A moment in another time zone may lie just outside the years that Python can hold in UTC."""
    return _EPOCH + timedelta(microseconds=min(max(moment, MOMENTS.start), MOMENTS[-1]))


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


MOMENTS = range(
    from_datetime(datetime.min.replace(tzinfo=timezone.utc)),
    from_datetime(datetime.max.replace(tzinfo=timezone.utc)) + 1,
)


@dataclass(frozen=True)
class Clock:
    """One reading of the database's clock, carried forward without asking again.

    ``asked_at`` is the monotonic time before the query went out, so ``now()`` is never behind
    the database, and a delay counted from it never ends early.
    """

    reading: int
    asked_at: float

    def now(self) -> int:
        return self.reading + micros(time.monotonic() - self.asked_at)
