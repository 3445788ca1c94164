"""Keeps a worker's row up to date, so that the database alone can tell who consumes a queue."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .. import log_context
from ..errors import QueuetyError
from ..store.db.database import Database
from ..store.queries import workers
from ..store.queries.workers import Worker

log = log_context.get_logger(__name__)

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 3
_BREAK_SECONDS = 60


class Duties(NamedTuple):
    publish: Callable[[list[str]], None]
    """Tells the database what this worker's code has, for each of these queues."""
    after_beat: Callable[[float], None]
    """Gets the seconds for which the worker has been beating without a break."""


class Heartbeat:
    """It has a thread of its own, because the relay's may be off, or waiting for the broker."""

    def __init__(self, database: Database, describe: Callable[[], Worker], duties: Duties) -> None:
        self._duties = duties
        self._beat_at = self._unbroken_since = -math.inf
        self._published: set[str] = set()
        self._database = database
        self._describe = describe
        self._id = secrets.token_hex(16)
        self._stopping = threading.Event()
        self._written: Worker | None = None
        self._next_beat = self._interval = 0.0
        self._complained = False
        self.in_pass = threading.Lock()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        while not self._stopping.is_set():
            with self.in_pass:
                self._beat_if_due()
            self._stopping.wait(_LOOK_SECONDS)
        # If the database is away, the row falls silent instead.
        with self.in_pass, suppress(QueuetyError):
            self._database.transact(lambda db: workers.remove(db, self._id), patience=0)

    def has_published(self) -> bool:
        return bool(self._published)

    def _after_beat(self, worker: Worker) -> None:
        before, self._beat_at = self._beat_at, time.monotonic()
        if self._beat_at - before > self._interval + _BREAK_SECONDS:
            self._unbroken_since = self._beat_at
        if new := [queue for queue in worker.queues if queue not in self._published]:
            self._duties.publish(new)
            self._published.update(new)
        self._duties.after_beat(self._beat_at - self._unbroken_since)

    def _beat_if_due(self) -> None:
        try:
            worker = self._describe()
            if worker != self._written or time.monotonic() >= self._next_beat:
                self._written, self._next_beat = worker, time.monotonic() + _RETRY_SECONDS
                beat = partial(workers.beat, worker_id=self._id, worker=worker)
                interval = self._database.run_autocommit(beat, patience=0)
                self._after_beat(worker)
                self._database.pools.close_stale()
                self._interval, self._next_beat = interval, self._beat_at + interval
        except QueuetyError:
            pass  # the relay and the tasks report an outage or missing tables
        except Exception:
            if not self._complained:
                log.exception("This worker cannot record its queues, so they may be reported as unconsumed")
            self._complained = True
