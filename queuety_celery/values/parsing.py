"""Reading what people type on the command line and in the dashboard. Whatever we print can be typed back."""

import json
import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import product
from typing import Any

from dateutil import parser
from pytimeparse2 import parse as parse_length  # type: ignore[import-untyped]

from ..errors import InvalidPayload, QueuetyError
from . import codec
from .checks import MAX_SECONDS
from .formats import Damaged

LARGEST_ID = 2**63 - 1
_LONGEST = 100
_MOMENT = "Write it like 2030-01-31 or 2030-01-31 14:00, in UTC unless you add an offset such as +01:00"
_LENGTH = "Write it like 30s, 5min, 12h or 90d"
_DEFAULT_DAYS = tuple(map(datetime.fromisoformat, ("2000-01-01", "2004-03-02")))
"""A part that the text lacks differs between the two readings."""


class Unclear(QueuetyError):
    """The text means nothing, or could mean two things."""

    def __init__(self, text: str, cause: str, remedy: str) -> None:
        super().__init__(f"{text!r:.80} {cause}. {remedy}.")


class TypedNumber(float):
    """A number with a fraction. It keeps its digits, in case it stands for a ``Decimal``."""

    def __init__(self, text: str) -> None:
        self.text = text


def whole_number(text: str) -> int | None:
    """Such as a run's id, which we print as ``42`` and as ``#42``."""
    found = re.fullmatch(r"#?\s?([0-9]{1,19})", text.strip())
    return int(found[1]) if found else None


def choice(text: str, options: Collection[str]) -> str:
    """In any case, and with spaces or hyphens for its underscores."""
    word = re.sub(r"[\s-]+", "_", text.strip().lower()).replace("canceled", "cancelled")
    if word not in options:
        raise Unclear(text, "is none of the choices", f"It must be one of {', '.join(options)}")
    return word


def path(text: str) -> tuple[str, ...]:
    """Keys joined by dots. A dot that is part of a key has a backslash before it."""
    return tuple(key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", text))


def where(pairs: Sequence[str]) -> dict[tuple[str, ...], list[str | int]]:
    """Such as ``customer=7``. Digits stand for the integer and for the text."""
    found: dict[tuple[str, ...], list[str | int]] = {}
    for pair in pairs:
        keys, equals, text = (part.strip() for part in pair.partition("="))
        if not (keys and equals and text):
            raise Unclear(pair, "is no field to search by", "Write it like customer=7 or address.city=Oslo")
        number = [int(text)] if re.fullmatch(r"0|-?[1-9][0-9]{0,99}", text) else []
        unquoted = [text[1:-1]] if re.fullmatch(r'".+"', text) else []
        found.setdefault(path(keys), []).extend([text, *number, *unquoted])
    return found


def length(text: str, *, is_age: bool = False) -> timedelta:
    """A bare number is seconds, and ``m`` is minutes. Neither is taken for an age, where a slip deletes."""
    words = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.strip().lower())
    if re.search(r"\d\s*(mo|y)", words):
        raise Unclear(text, "counts months or years, whose lengths vary", "Give it in days, as in 90d")
    if is_age and re.search(r"\d\s*m(?![a-z])", words):
        raise Unclear(text, "could be minutes or months", "Write min, or give it in days, as in 90d")
    if ":" in words or (is_age and not words[-1:].isalpha()):
        raise Unclear(text, "has no unit", _LENGTH)
    seconds = parse_length(words) if words.isascii() and len(words) <= _LONGEST else None
    if not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_SECONDS:
        raise Unclear(text, "is no length of time of up to 100 years", _LENGTH)
    return timedelta(seconds=seconds)


def moment(text: str) -> datetime:
    found = local_moment(text)
    return found if found.tzinfo else found.replace(tzinfo=timezone.utc)


def since(text: str) -> timedelta | datetime:
    """A length of time up to now, or a moment, which has a year."""
    is_length = re.fullmatch(r"\d+\s*[a-z]+", text.strip(), re.IGNORECASE) or not re.search(r"\d{4}", text)
    return length(text) if is_length else moment(text)


def local_moment(text: str) -> datetime:
    """Without a time zone, if the text has none."""
    # We add the age in brackets. dateutil would give "UTC+1" the opposite sign.
    words = re.sub(r"\s*\((in \d+ \w+|\d+ \w+ ago)\)$", "", text.strip()[: _LONGEST + 1])
    words = re.sub(r"\s*(UTC|GMT)(?=[+-])", "", words, flags=re.IGNORECASE)
    if words.isdigit() and not re.fullmatch(r"20\d\d[01]\d[0-3]\d", words):
        raise Unclear(text, "could be a year, a time of day or a Unix timestamp", _MOMENT)
    if re.fullmatch(r"\d{4}-\d\d-\d\d\s*[+-]\d\d(:?\d\d)?", words):
        raise Unclear(text, "has an offset, and no time of day", _MOMENT)
    if len(words) > _LONGEST or "(" in words or not re.search(r"\d{4}", words):
        raise Unclear(text, "is no date with a year of four digits", _MOMENT)

    def zone(name: str | None, offset: int | None) -> tzinfo | None:
        if name and name.upper() not in ("UTC", "GMT", "Z"):
            raise Unclear(text, f"names the zone {name}, and such names are ambiguous", _MOMENT)
        return None if offset is None else timezone(timedelta(seconds=offset))

    day_first = [False] if re.match(r"\d{4}", words) else [False, True]
    try:
        readings = {
            parser.parse(words, default=default, dayfirst=first, tzinfos=zone)
            for default, first in product(_DEFAULT_DAYS, day_first)
        }
    except (ValueError, OverflowError):
        raise Unclear(text, "is no date", _MOMENT) from None
    if len(readings) > 1:
        raise Unclear(text, "lacks its day or its month, or could have either first", _MOMENT)
    return readings.pop()


def value(raw: bytes | str, source: str) -> Any:
    """JSON, in which a type that JSON lacks is written as we print it, with ``$type``."""
    return document(raw, source, parse_float=TypedNumber, object_pairs_hook=_typed)


def _typed(pairs: list[tuple[str, Any]]) -> Any:
    plain = codec.without_repeats(pairs)
    if isinstance(number := plain.get("value"), TypedNumber) and plain.get("$type") == "decimal":
        plain["value"] = number.text
    try:
        return codec.from_envelope(plain)
    except Damaged:
        raise ValueError(f"{plain['value']!r:.80} is no {plain['$type']}") from None


def document(raw: bytes | str, source: str, **options: Any) -> Any:
    try:
        return json.loads(raw, **{"object_pairs_hook": codec.without_repeats, **options})
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        if not error.doc.strip():
            problem = "it is empty"
    except UnicodeDecodeError as error:
        problem = f"byte {error.start + 1} is not {error.encoding.upper()}. Save it as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error).partition("; use sys.")[0]
    raise InvalidPayload(f"{source} is not valid JSON: {problem}.")
