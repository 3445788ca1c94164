"""Checks of users' arguments. Each error gives the option, what was expected and what came."""

import reprlib
from datetime import timedelta
from enum import Enum
from typing import TypeVar

from ..errors import DefinitionError, QueuetyError

E = TypeVar("E", bound=Enum)
Seconds = float | timedelta

MAX_NAME_LENGTH = 200
MAX_SECONDS = 100 * 365 * 86400


def wrong(
    option: str, expected: str, got: object, error: type[QueuetyError] = DefinitionError
) -> QueuetyError:
    return error(f"{option} must be {expected}, got {reprlib.repr(got)}.")


def name(option: str, value: object, error: type[QueuetyError] = DefinitionError) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH or not value.isprintable():
        raise wrong(option, f"text of 1 to {MAX_NAME_LENGTH} printable characters", value, error)
    return str.__str__(value)


def key(option: str, value: object, error: type[QueuetyError] = DefinitionError) -> str:
    """An identifier from the user's own world: any text, compared exactly."""
    if not isinstance(value, str) or not 0 < len(value) <= 10_000:
        raise wrong(option, "text of 1 to 10,000 characters (pass an id through str())", value, error)
    return str.__str__(value)


def state_key(option: str, value: object) -> str:
    if not isinstance(value, str) or not value or value == "_next_step":
        raise wrong(option, "a state key, which is any text but '_next_step'", value)
    return str.__str__(value)


def result_key(option: str, value: object) -> str:
    """A state key that a step writes."""
    if state_key(option, value).startswith("_"):
        raise wrong(option, "a state key that does not start with '_'", value)
    return state_key(option, value)


def path(option: str, value: object) -> list[str]:
    """A state key, or a tuple of keys into nested dicts."""
    keys = list(value) if isinstance(value, tuple | list) else [value]
    if not keys or not all(isinstance(one, str) for one in keys):
        raise wrong(option, "a state key, or a tuple of keys into nested dicts", value)
    return [state_key(option, keys[0]), *map(str.__str__, keys[1:])]


def count(option: str, value: object, minimum: int = 1, error: type[QueuetyError] = DefinitionError) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise wrong(option, f"a whole number of at least {minimum}", value, error)
    return int(value)


def seconds(
    option: str, value: object, *, positive: bool = False, error: type[QueuetyError] = DefinitionError
) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if (
        isinstance(number, bool)
        or not isinstance(number, int | float)
        or not 0 <= number <= MAX_SECONDS
        or (positive and number == 0)
    ):
        least = "above zero" if positive else "not negative"
        raise wrong(option, f"a number or a timedelta, {least} and at most 100 years", value, error)
    return float(number)


def duration(option: str, secs: object, minutes: object, hours: object, days: object) -> float:
    parts = (("seconds", secs, 1), ("minutes", minutes, 60), ("hours", hours, 3600), ("days", days, 86400))
    total = sum(
        seconds(f"{option}({unit}=)", value) * (1 if isinstance(value, timedelta) else factor)
        for unit, value, factor in parts
    )
    return seconds(option, total)


def choice(option: str, value: object, among: type[E], error: type[QueuetyError] = DefinitionError) -> E:
    try:
        return among(value)
    except ValueError:
        raise wrong(option, "one of " + ", ".join(repr(m.value) for m in among), value, error) from None
