"""``queuety_retention``: purging a batch at a time, between the relay's other duties."""

import time
from collections.abc import Iterator

from .. import log_context
from ..engine.core import Engine
from ..errors import DatabaseUnavailable, describe
from ..operations import purge

log = log_context.get_logger(__name__)

_LONGEST_PAUSE_SECONDS = 60
# Runs that are old and still live are passed over in every sweep, which must not keep the relay busy.
_REST_FACTOR = 10


class Retention:
    def __init__(self, engine: Engine, seconds: float) -> None:
        self._engine = engine
        self._seconds = seconds
        self._sweep: Iterator[int] | None = None
        self._busy_for = self._next_at = 0.0

    def take_turn(self) -> bool:
        """True if there is more to do at once."""
        started = time.monotonic()
        if self._sweep is None and started < self._next_at:
            return False
        try:
            self._sweep = self._sweep or purge.batches(
                self._engine, purge.cutoff_for(self._engine, self._seconds)
            )
            count = next(self._sweep, None)
        except DatabaseUnavailable:
            count = None
        except Exception as error:
            log.error("Nothing is being purged under queuety_retention. %s", describe(error))
            count, self._busy_for = None, _LONGEST_PAUSE_SECONDS / _REST_FACTOR
        self._busy_for += 0 if count else time.monotonic() - started
        if count is None:
            pause = max(min(self._seconds / 4, _LONGEST_PAUSE_SECONDS), self._busy_for * _REST_FACTOR)
            self._sweep, self._busy_for, self._next_at = None, 0, time.monotonic() + pause
        return count is not None
