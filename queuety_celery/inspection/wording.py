"""Users' text and moments, as they appear in a sentence."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from ..model import ScheduleStatus

_MOST_NAMES = 5


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def quoted(names: Sequence[str], conjunction: str = "and") -> str:
    shown = [f"“{name}”" for name in names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES:,} more")
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def with_error(opening: str, error: str | None) -> str:
    """A sentence that ends with the beginning of the error, if there is one."""
    text = f"{opening}: {shorten(' '.join(error.split()), 200)}" if error else opening
    return text if text.endswith((".", "…")) else f"{text}."


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def path_words(path: str | Sequence[str] | None) -> str:
    return path if isinstance(path, str) else ".".join(path or ())


def timing(schedule: ScheduleStatus) -> str:
    return (
        f"{schedule.cron} ({schedule.tz})"
        if schedule.cron
        else f"every {timedelta(seconds=schedule.every or 0)}"
    )
