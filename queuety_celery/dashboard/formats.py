"""Times, sizes and users' text as people read them."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any
from unicodedata import east_asian_width

from ..inspection.previews import preview
from ..inspection.wording import path_words, shorten

# Controls, lone surrogates (which cannot be sent), and marks that would reorder the text around them.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def visible(value: Any) -> Any:
    """Applied to everything that a template prints, before it is escaped."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], value)
    return value


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    left, parts = round(seconds), list[str | None]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count:,} {unit}" if count else None)
    return " ".join(filter(None, parts[:2]))


def span(length: timedelta) -> str:
    return duration(length.total_seconds())


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S}"


def size(length: int) -> str:
    return f"{length / 1e6:.1f} MB" if length >= 1e6 else f"{length / 1e3:.1f} kB"


def words(name: object) -> str:
    return str(name).replace("_", " ")


def wrap(text: str, width: int) -> list[str]:
    """For SVG, which wraps nothing. ``width`` counts ordinary letters, and a wide one counts for more."""
    lines, line = [], ""
    for character in visible(text):
        if line and _width(line + character) > width:
            cut = max(map(line.rfind, " _-./")) + 1
            cut = cut if cut > len(line) // 2 else len(line)
            lines.append(line[:cut])
            line = line[cut:]
        line += character
    return [*lines, line]


def _width(text: str) -> float:
    return sum(
        2 if east_asian_width(one) in "WF" else 1.7 if one in "MWmw@%" else 1.25 if one.isupper() else 1
        for one in text
    )


FILTERS: dict[str, Callable[..., str]] = {
    "duration": duration,
    "moment": moment,
    "number": "{:,}".format,
    "path": path_words,
    "preview": preview,
    "shorten": shorten,
    "size": size,
    "span": span,
    "words": words,
}
