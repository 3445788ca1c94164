"""Writes that wait in the background for the database to return, so that no worker slot has to."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ... import log_context
from ...errors import DatabaseUnavailable
from ...store.db.database import Database, read_clock

log = log_context.get_logger(__name__)

T = TypeVar("T")

_PAUSE_SECONDS = 0.25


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


class OutageBacklog:
    """Losing it with the process is safe: leases expire and lost messages are published again."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writes: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.outage: str | None = None
        """Why the database cannot be reached, for as long as it cannot."""

    def add(self, write: Callable[[], object], *, first: bool = False) -> None:
        with self._lock:
            (self._writes.appendleft if first else self._writes.append)(write)
            if self._thread is None:
                self._thread = threading.Thread(target=self._drain, name="queuety-outage", daemon=True)
                self._thread.start()

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _drain(self) -> None:
        while True:
            self._wait_for_database()
            with self._lock:
                if not self._writes:
                    self._thread = None
                    return
                write = self._writes.popleft()
            try:
                write()
            except DatabaseUnavailable:
                self._writes.append(write)
                time.sleep(_PAUSE_SECONDS)
            except Exception:
                log.exception("A write that had waited for the database failed; recovery will redo its job")

    def _wait_for_database(self) -> None:
        while True:
            try:
                self._database.run(read_clock)
            except DatabaseUnavailable as error:
                self.outage = str(error)
                time.sleep(_PAUSE_SECONDS)
                continue
            except Exception:
                log.exception("The database is back, but cannot be used")
            self.outage = None
            return
