"""When a schedule's ticks are. Moments are microseconds, as everywhere in the store."""

from collections.abc import Iterator
from datetime import datetime
from itertools import count, islice, takewhile
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Struct

from ..errors import DefinitionError
from . import checks
from .clock import from_datetime, micros, system_clock, to_datetime

_SHORTEST_SECONDS = 0.1
_MOST_COUNTED = 10_000
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = 'A cron expression has a minute, an hour, a day, a month and a weekday, as in "0 2 * * *"'


class Timetable(Struct, frozen=True):
    cron: str | None
    every: float | None
    tz: str

    @classmethod
    def checked(cls, cron: Any, every: Any, tz: Any) -> "Timetable":
        if (cron is None) == (every is None):
            raise DefinitionError(
                'A schedule needs either cron=, as in "0 2 * * *", or every=, and not both.'
            )
        zone = _checked_zone(tz)
        if every is not None:
            if (seconds := checks.seconds("every", every, positive=True)) < _SHORTEST_SECONDS:
                raise checks.wrong("every", f"at least {_SHORTEST_SECONDS} seconds", every)
            return cls(None, seconds, zone)
        timetable = cls(_checked_cron(cron), None, zone)
        if next(timetable.after(system_clock(), 0), None) is None:
            raise DefinitionError(f"The cron expression {cron!r} names no day in the next 50 years.")
        return timetable

    def local(self, moment: int) -> datetime:
        return to_datetime(moment).astimezone(ZoneInfo(self.tz))

    def after(self, moment: int, anchor: int) -> Iterator[int]:
        """The ticks that follow. Those of ``every`` are whole intervals away from the ``anchor``."""
        if self.cron is not None:
            return self._of_cron(self.cron, moment)
        step = micros(self.every or 0)
        return count(moment + step - (moment - anchor) % step, step)

    def _of_cron(self, cron: str, moment: int) -> Iterator[int]:
        from cronsim import CronSim

        fields, start = cron.split(), self.local(moment)
        if len(CronSim(cron, start).hours) == 24:
            fields[1] = "*"  # only then does it count real hours, and not times of day
        for found in CronSim(" ".join(fields), start):
            # In the hour that is repeated, it may answer with a time of day that has just been.
            if (tick := from_datetime(found)) > moment:
                yield (moment := tick)

    def due(self, first: int, now: int) -> tuple[int, int]:
        """How many ticks there are from ``first`` until ``now``, and the last.

        Cron's are counted to a bound.
        """
        if self.every is not None:
            more = (now - first) // micros(self.every)
            return more + 1, first + more * micros(self.every)
        later = list(islice(takewhile(lambda tick: tick <= now, self.after(first, first)), _MOST_COUNTED - 1))
        return len(later) + 1, later[-1] if later else first


def _checked_zone(tz: Any) -> str:
    name = checks.name("tz", getattr(tz, "key", None) or (tz if str(tz) != "UTC" else "UTC"))
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DefinitionError(
            f'There is no time zone named {name!r}. Give one such as "Europe/Berlin".'
        ) from None
    return name


def _checked_cron(given: Any) -> str:
    from cronsim import CronSim, CronSimError

    if not isinstance(given, str) or len(given) > 500:
        raise checks.wrong("cron", 'text such as "0 2 * * *"', given)
    fields = _NICKNAMES.get(given.strip().lower(), given).split()
    if len(fields) != 5:  # libraries disagree on where a sixth has the seconds
        raise DefinitionError(f"{given!r} has {len(fields)} fields. {_FIELDS}. For seconds, use every=.")
    try:
        CronSim(cron := " ".join(fields), to_datetime(0))
    except CronSimError as error:
        raise DefinitionError(f"{given!r} has a {str(error).lower()}. {_FIELDS}.") from None
    return cron
