"""Writes that the database could not take. One thread repeats them, so that no worker slot has to wait."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from .. import log_context
from ..errors import DatabaseBusy, DatabaseUnavailable, SetupError
from ..store.db.database import Database
from ..store.queries import jobs

log = log_context.get_logger(__name__)

T = TypeVar("T")

MOST_RESULTS = 100
"""With this many waiting, the process starts no more jobs."""
MOST_MESSAGES = 200
"""Beyond this many, a spent message is forgotten. A probe finds its job, as it does for any lost one."""
_PAUSE_SECONDS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2


def through_outage(work: Callable[[], T], seconds: float) -> T:
    """For callers that have nothing else to do until the database is back."""
    give_up_at = time.monotonic() + seconds
    while True:
        try:
            return work()
        except DatabaseUnavailable:
            if time.monotonic() >= give_up_at:
                raise
            time.sleep(_PAUSE_SECONDS)


@dataclass(eq=False)
class Waiting:
    write: Callable[[], object]
    error: Exception
    run_id: int | None = None
    """Set for a result, or for anything else that ends a claim whose lease is being kept."""
    since: float = field(default_factory=time.monotonic)
    next_try: float = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: list[Waiting] = []
        self.results: list[Waiting] = []
        self._changed = threading.Condition()
        self._is_draining = False
        self.outage: Exception | None = None
        """Why the database takes no writes at all, for as long as it takes none."""

    @property
    def has_met_a_lock(self) -> bool:
        return any(isinstance(result.error, DatabaseBusy) for result in self.results)

    def in_the_way_of(self, run_id: int) -> Waiting | None:
        """The result for whose sake no job of this run should start now."""
        results = self.results
        if len(results) >= MOST_RESULTS:
            return results[-1]
        return next((result for result in results if result.run_id == run_id), None)

    def add(self, waiting: Waiting, *, forgettable: bool = False) -> None:
        with self._changed:
            if forgettable and len(self._waiting) - len(self.results) >= MOST_MESSAGES:
                return
            self._waiting.insert(len(self._waiting) if forgettable else 0, waiting)
            if waiting.run_id is not None:
                # A new list each time, so that readers need no lock.
                self.results = [*self.results, waiting]
            if not self._is_draining:
                self._is_draining = True
                threading.Thread(target=self._drain, name="queuety-backlog", daemon=True).start()

    def wait(self, seconds: float, *, for_results: bool) -> None:
        """``for_results`` waits for those without a limit."""
        with self._changed:
            if for_results and (count := len(self.results)):
                log.warning("This process exits when the database has taken its %s result(s).", count)
                self._changed.wait_for(lambda: not self.results)
            self._changed.wait_for(lambda: not self._waiting, seconds)

    def _drain(self) -> None:
        suspect = True
        while True:
            with self._changed:
                if not self._waiting:
                    self._is_draining = False
                    return
                due = [waiting for waiting in self._waiting if waiting.next_try <= time.monotonic()]
            for waiting in due:
                if suspect:
                    self._wait_for_database()
                suspect = not self._try(waiting) and not isinstance(waiting.error, DatabaseBusy)
            time.sleep(_SHORTEST_PAUSE)

    def _try(self, waiting: Waiting) -> bool:
        try:
            waiting.write()
        except (DatabaseUnavailable, SetupError) as error:
            waiting.error = error
            # A claim whose lease nobody keeps must be given back before recovery's second look.
            longest = _PAUSE_SECONDS * 4 if waiting.run_id is None else _LONGEST_PAUSE
            waiting.next_try = time.monotonic() + min(max(waiting.seconds / 2, _SHORTEST_PAUSE), longest)
            return False
        except Exception:
            log.exception("A write that had waited for the database failed; recovery will redo its job")
        with self._changed:
            self._waiting.remove(waiting)
            self.results = [result for result in self.results if result is not waiting]
            self._changed.notify_all()
        return True

    def _wait_for_database(self) -> None:
        while True:
            try:
                self._database.run_autocommit(jobs.try_a_write)
            except (DatabaseUnavailable, SetupError) as error:
                if self.outage is None:
                    log.warning("This process starts no workflow steps for now. %s", error)
                self.outage = error
                time.sleep(_PAUSE_SECONDS)
                continue
            except Exception:
                log.exception("The database is back, but cannot be used")
            self.outage = None
            return
