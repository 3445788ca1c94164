"""How long to wait after a failed attempt."""

import random

from ..values import checks

Backoff = str | tuple[float, ...]

_BASE_SECONDS = 5
_MAX_SECONDS = 3600


def parse(value: object) -> Backoff:
    if isinstance(value, str) and value in ("exponential", "linear", "fixed"):
        return value
    if isinstance(value, list | tuple) and value:
        return tuple(checks.seconds("each backoff value", item) for item in value)
    raise checks.wrong("backoff", "'exponential', 'linear', 'fixed' or a list of seconds", value)


def seconds_after(backoff: Backoff, attempt: int) -> float:
    if isinstance(backoff, tuple):
        return backoff[min(attempt, len(backoff)) - 1]
    if backoff == "fixed":
        return _BASE_SECONDS
    if backoff == "linear":
        return min(_BASE_SECONDS * attempt, _MAX_SECONDS)
    doubled = min(_BASE_SECONDS << min(attempt - 1, 20), _MAX_SECONDS)
    # Jitter spreads out the runs that one outage failed together.
    return doubled * random.uniform(0.8, 1.0)
