"""How long handlers have been running, from one look at the database to the next.

No row says when its attempt began. Remembering the claims here costs a step nothing.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..store.queries.handler_jobs import Attempt
from ..values.clock import SECOND


class Longest(NamedTuple):
    seconds: float
    run_id: int


class AttemptAges:
    def __init__(self) -> None:
        self._first_seen: dict[Attempt, int] = {}

    def longest(self, running: Iterable[Attempt], now: int) -> dict[str, Longest]:
        """By handler. An attempt's age counts from the first call that was given it."""
        self._first_seen = {attempt: self._first_seen.get(attempt, now) for attempt in running}
        found: dict[str, Longest] = {}
        for attempt, since in sorted(self._first_seen.items(), key=lambda seen: (seen[1], seen[0].run_id)):
            found.setdefault(attempt.handler, Longest(max(now - since, 0) / SECOND, attempt.run_id))
        return found
