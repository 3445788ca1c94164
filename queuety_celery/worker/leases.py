"""Keeps this process's claims alive while their handlers run, with one thread for all of them."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .. import log_context
from ..errors import DatabaseUnavailable, SetupError
from ..store.db.database import Database
from ..store.queries import jobs
from ..store.tables.job import Job
from ..values.clock import micros

log = log_context.get_logger(__name__)

OVERRUN_SECONDS = 600
"""For this long after its timeout, a handler that cannot be stopped keeps its lease and its slots."""
_LEASES_PER_WRITE = 100
_IDLE_SECONDS = 2


@dataclass(eq=False)
class Lease:
    """This process's hold on a claimed job."""

    keeper: "LeaseKeeper"
    job: Job
    renewed_at: float = field(default_factory=time.monotonic)
    timeout: float | None = None
    started_at: float = 0
    lost: bool = False

    def start_timeout(self, timeout: float | None) -> None:
        """Count the handler's ``timeout`` from now. None stops the count."""
        self.started_at, self.timeout = time.monotonic(), timeout
        self.keeper.tell_of_change()

    @property
    def is_overdue(self) -> bool:
        return self.timeout is not None and time.monotonic() > self.started_at + self.timeout

    def renew(self, **also: Any) -> None:
        """An outage is no loss: the claim stands until recovery takes it."""
        if not self.lost:
            with suppress(DatabaseUnavailable, SetupError):
                started = time.monotonic()
                self.lost |= not self._set(self.keeper.seconds, **also)
                self.renewed_at = started

    def surrender(self, **also: Any) -> None:
        """End the lease now, so that recovery need not wait for it."""
        self.lost = True
        self.keeper.tell_of_change()
        with suppress(DatabaseUnavailable, SetupError):
            self._set(0, **also)

    def _set(self, seconds: float, **also: Any) -> bool:
        write = partial(jobs.set_lease_if_mine, job=self.job, lease=micros(seconds), **also)
        return self.keeper.database.run_autocommit(write, patience=0)


def overran(job: Job, timeout: float | None) -> dict[str, Any]:
    """What tells recovery that a lease ended because of its handler's timeout."""
    return {"details": jobs.dump_details(job.changed(overran=timeout))}


class LeaseKeeper:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self.database = database
        self.seconds = lease_seconds
        self._held: set[Lease] = set()
        self._last_held_at = 0.0
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._telling = threading.Lock()
        self.on_change: Callable[[Collection[Lease]], None] | None = None

    def hold(self, job: Job) -> Lease:
        lease = Lease(self, job)
        with self._starting:
            self._held.add(lease)
            if self._thread is None:
                self._thread = threading.Thread(target=self._keep, name="queuety-leases", daemon=True)
                self._thread.start()
        self.tell_of_change()
        return lease

    def tell_of_change(self) -> None:
        if self.on_change is not None:
            with self._telling:
                self.on_change(self._held.copy())

    def release(self, lease: Lease) -> None:
        """Stop renewing it."""
        self._held.discard(lease)
        self._last_held_at = time.monotonic()
        self.tell_of_change()

    def _keep(self) -> None:
        while True:
            time.sleep(min(self.seconds / 6, 0.5))
            with self._starting:
                if not self._held and time.monotonic() - self._last_held_at >= _IDLE_SECONDS:
                    self._thread = None
                    break
            try:
                self._tend(self._held.copy())
            except (DatabaseUnavailable, SetupError):
                continue  # no loss: the claims stand until recovery can write, and then we can too
            except Exception:
                log.exception("Could not renew the leases of this process's jobs.")
        self.database.pools.close_spare()

    def _tend(self, leases: set[Lease]) -> None:
        now = time.monotonic()
        for lease in leases:
            timeout = lease.timeout
            if timeout and not lease.lost and now > lease.started_at + timeout + OVERRUN_SECONDS:
                lease.surrender(**overran(lease.job.changed(is_still_running=True), timeout))
        due = [lease for lease in leases if not lease.lost and now - lease.renewed_at >= self.seconds / 3]
        for start in range(0, len(due), _LEASES_PER_WRITE):
            self._renew_together(due[start : start + _LEASES_PER_WRITE])
        if leases:
            self.tell_of_change()

    def _renew_together(self, leases: list[Lease]) -> None:
        started, database = time.monotonic(), self.database
        renew = partial(jobs.renew_leases, jobs=[lease.job for lease in leases], lease=micros(self.seconds))
        renewed = database.transact(renew, patience=0, pool=database.pools.leases)
        for lease in leases:
            lease.lost |= lease.job.claim not in renewed
            if renewed.get(lease.job.claim):
                lease.renewed_at = started
