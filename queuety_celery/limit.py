"""``Limit``: how much work may run at once or start in a period, and when it must stop for a while."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from .errors import DefinitionError, QueuetyError
from .values import checks
from .values.names import qualified_name

Path = str | Sequence[str]
ErrorType = type[BaseException] | str

_UNITS = {"s": 1, "m": 60, "h": 3600}
_RATE = re.compile(
    r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*(?:(?:/|per )\s*(s(?:ec(?:ond)?)?|m(?:in(?:ute)?)?|h(?:r|our)?)\s*)?",
    re.ASCII | re.IGNORECASE,
)


class Rate(NamedTuple):
    claims: int
    seconds: float


def _unit(found: re.Match[str]) -> str:
    return (found[2] or "s")[0].lower()


@lru_cache(maxsize=256)
def parse_rate(text: str) -> Rate | None:
    """None if it is no rate. A fraction above 1 is none, since no whole number of claims would fit it."""
    found = _RATE.fullmatch(text)
    if found is None or (count := float(found[1])) == 0:
        return None
    seconds = _UNITS[_unit(found)]
    if count < 1:
        return Rate(1, seconds / count)
    return Rate(int(count), seconds) if count.is_integer() else None


def checked_rate(value: object, error: type[QueuetyError] = DefinitionError) -> str:
    text = f"{value}/s" if type(value) in (int, float) else value
    if not isinstance(text, str) or parse_rate(text) is None or not (found := _RATE.fullmatch(text)):
        expected = 'a whole number of starts per second, minute or hour, such as "10/s", "90/m" or "5/h"'
        raise checks.wrong("rate", expected, value, error)
    return f"{found[1]}/{_unit(found)}"


@dataclass(frozen=True, init=False)
class Limit:
    """It holds for every handler and workflow that names it, on all workers together.

    ``per`` and ``fair_by`` are state keys, or tuples of keys into nested dicts. Each value of ``per`` has an
    allowance of its own, and the values of ``fair_by`` take turns at one allowance.

    With ``opens_on`` it is a circuit breaker, which takes exception classes or their names, as ``on_error``
    does. It opens after ``opens_after`` such failures in a row, and work then waits. Every ``probe_every``
    seconds one waiting job is tried, and a success closes it. Neither the failure that opens it nor a failed
    probe uses an attempt.
    """

    name: str
    concurrency: int | None
    rate: str | None
    per: Path | None
    fair_by: Path | None
    opens_on: tuple[str, ...]
    opens_after: int
    probe_every: float

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: str | float | None = None,
        per: Path | None = None,
        fair_by: Path | None = None,
        opens_on: ErrorType | Sequence[ErrorType] = (),
        opens_after: int = 3,
        probe_every: checks.Seconds = 30,
    ) -> None:
        vars(self).update(
            name=checks.name("A limit's name", name),
            concurrency=None if concurrency is None else checks.count("concurrency", concurrency),
            rate=None if rate is None else checked_rate(rate),
            per=_path("per", per),
            fair_by=_path("fair_by", fair_by),
            opens_on=tuple(map(_error_name, opens_on if isinstance(opens_on, list | tuple) else [opens_on])),
            opens_after=checks.count("opens_after", opens_after),
            probe_every=checks.seconds("probe_every", probe_every, positive=True),
        )
        if concurrency is None and rate is None and not self.opens_on:
            message = f"The limit {name!r} limits nothing. Give it concurrency=, rate= or opens_on=."
            raise DefinitionError(message)
        if not self.opens_on and (self.opens_after, self.probe_every) != (3, 30):
            raise DefinitionError(f"The limit {name!r} would never open. Give it the errors in opens_on=.")


def _error_name(error: object) -> str:
    if isinstance(error, type) and issubclass(error, BaseException):
        # The engine's own failures, such as a time-out, are known by their bare names.
        return error.__name__ if error.__module__.startswith("queuety_celery.") else qualified_name(error)
    if not isinstance(error, str) or not re.fullmatch(r"[\w.<>]+", error):
        raise checks.wrong("opens_on", "an exception class, the name of one, or a tuple of those", error)
    return error


def _path(option: str, given: Path | None) -> Path | None:
    if given is None:
        return None
    keys = checks.path(option, given)
    return keys[0] if len(keys) == 1 else tuple(keys)


def to_document(limit: Limit) -> dict[str, Any]:
    unused = () if limit.opens_on else ("opens_on", "opens_after", "probe_every")
    return {key: value for key, value in asdict(limit).items() if value is not None and key not in unused}


def from_document(document: Mapping[str, Any]) -> Limit:
    return Limit(**document)


def several(given: object) -> tuple[Limit, ...]:
    found: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(limit, Limit) for limit in found):
        raise checks.wrong("limits", "a list of Limit objects", given)
    return tuple(dict.fromkeys(found))
