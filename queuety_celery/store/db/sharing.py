"""SQLAlchemy pools that share one bound on their connections, which its own pools cannot do."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy.pool import ConnectionPoolEntry, Pool

from ...errors import DatabaseBusy

# SQLAlchemy logs each recycled connection under the name of the pool's class, which its own level misses.
logging.getLogger(f"{__name__}.SharingPool").setLevel(logging.WARNING)

_WAIT_SECONDS = 30
_LOOK_SECONDS = 0.25
# Opening a connection is slow, so one that is in steady use is not closed for another pool's sake.
_SPARE_AFTER_SECONDS = 1


class Quota:
    """How many connections some pools may have open between them."""

    def __init__(self, size: int, setting: int) -> None:
        self.size = size
        self.setting = setting
        """The ``queuety_pool_size`` that it is a part of."""
        self.pools: list[SharingPool] = []
        # Re-entrant, because the garbage collector returns a forgotten connection from anywhere.
        self.lock = threading.RLock()


class SharingPool(Pool):
    """Pools that all have callers waiting end up with equal shares."""

    def __init__(self, creator: Any, **options: Any) -> None:
        super().__init__(creator, **options)
        self._idle: list[tuple[float, ConnectionPoolEntry]] = []
        self._open = 0
        self._waiting = 0

    def join(self, quota: Quota, most: int, suits: Callable[[Any], bool] | None = None) -> None:
        """An idle connection that ``suits`` refuses is used only when there is no room for another."""
        self._quota, self._most, self._suits = quota, most, suits
        self._changed = threading.Condition(quota.lock)
        quota.pools.append(self)

    def _do_get(self) -> ConnectionPoolEntry:
        with self._quota.lock:
            self._waiting += 1
            try:
                entry = self._take()
            finally:
                self._waiting -= 1
        try:
            return entry or self._create_connection()
        except BaseException:
            self._give_up_place()
            raise

    def _take(self) -> ConnectionPoolEntry | None:
        """An idle connection, or None with a place for a new one."""
        give_up_at = time.monotonic() + _WAIT_SECONDS
        while True:
            for index in reversed(range(len(self._idle))):
                raw = self._idle[index][1].dbapi_connection
                if raw is None or self._suits is None or self._suits(raw):
                    return self._idle.pop(index)[1]
            if self._open < self._most and not self._needier() and (self._has_room() or self._make_room()):
                self._open += 1
                return None
            if self._idle:
                return self._idle.pop()[1]
            if time.monotonic() >= give_up_at:
                raise DatabaseBusy(
                    f"This process has waited {_WAIT_SECONDS} s for one of its database connections. "
                    f"Raise queuety_pool_size, which is {self._quota.setting}."
                )
            self._changed.wait(_LOOK_SECONDS)

    def _has_room(self) -> bool:
        return sum(pool._open for pool in self._quota.pools) < self._quota.size

    def _make_room(self) -> bool:
        spare_since = time.monotonic() - (_SPARE_AFTER_SECONDS if self._open else 0)
        for pool in self._quota.pools:
            if pool is not self and pool._idle and pool._idle[0][0] <= spare_since:
                pool.close_idle(keep=len(pool._idle) - 1)
                return True
        return False

    def _needier(self, margin: int = 0) -> "SharingPool | None":
        """A pool that has callers waiting, and fewer connections than this one."""
        waiting = (pool for pool in self._quota.pools if pool._waiting and not pool._idle)
        return next((pool for pool in waiting if pool._open < min(self._open - margin, pool._most)), None)

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        with self._quota.lock:
            self._idle.append((time.monotonic(), record))
            if needier := self._needier(margin=1):
                self.close_idle(keep=len(self._idle) - 1)
            (needier or self)._changed.notify()

    def _give_up_place(self) -> None:
        with self._quota.lock:
            self._open -= 1
            self._changed.notify()

    def close_idle(self, keep: int = 0) -> None:
        with self._quota.lock:
            while len(self._idle) > keep:
                self._idle.pop(0)[1].close()
                self._give_up_place()

    def close_unused_for(self, seconds: float) -> None:
        with self._quota.lock:
            self.close_idle(keep=sum(since > time.monotonic() - seconds for since, _ in self._idle))

    def dispose(self) -> None:
        """Those that are in use are replaced when they are next asked for."""
        self._invalidate_time = time.time()
        self.close_idle()

    def status(self) -> str:
        return f"{self._open} open, {len(self._idle)} idle"
