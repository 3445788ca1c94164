"""One poll for all the runs that an event loop's tasks are waiting on.

A task remembers the mark that its run had before its last read, and sleeps until the poll finds another.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ..engine.core import Engine
from ..errors import QueuetyError
from ..process import PerProcess
from ..store.queries import chunks
from .streams import POLL_SECONDS

T = TypeVar("T")
Mark = Hashable

_READERS = 2
# So that no turn of the event loop has a crowd of tasks to run.
_TASKS_AT_ONCE = 20
_LOOK_ANYWAY_SECONDS = 10
_threads = PerProcess(
    lambda: (ThreadPoolExecutor(_READERS, "queuety-follow"), ThreadPoolExecutor(1, "queuety-poll"))
)


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self._turns = asyncio.Semaphore(_TASKS_AT_ONCE)
        self._watchers: Counter[int] = Counter()
        self._marks: dict[int, Mark] = {}
        self._sleepers: dict[int, set[asyncio.Future[None]]] = defaultdict(set)
        self._shared: dict[int, dict[Hashable, asyncio.Future[Any]]] = defaultdict(dict)
        self._pause = POLL_SECONDS
        self._polling: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._watchers

    @contextmanager
    def watching(self, run_id: int, pause: float) -> Iterator[None]:
        """``pause`` is the longest between two polls."""
        self._watchers[run_id] += 1
        self._pause = min(self._pause, pause)
        try:
            yield
        finally:
            self._watchers[run_id] -= 1
            if not self._watchers[run_id]:
                for by_run in (self._watchers, self._marks, self._sleepers, self._shared):
                    by_run.pop(run_id, None)

    async def read(self, work: Callable[[], T]) -> T:
        async with self._turns:
            return await self._loop.run_in_executor(_threads.get()[0], work)

    async def read_once(self, run_id: int, what: Hashable, work: Callable[[], T]) -> T:
        """Tasks that want the same of a run, while its mark stays the same, share one read."""
        if run_id not in self._marks:
            return await self.read(work)
        async with self._turns:
            shared = self._shared[run_id]
            if what not in shared:
                shared[what] = self._loop.run_in_executor(_threads.get()[0], work)
            result: T = await asyncio.shield(shared[what])
            await asyncio.sleep(0)
            return result

    async def change(self, run_id: int, seen: Mark) -> Mark:
        """The run's mark, once that is not ``seen``."""
        if self._polling is None or self._polling.done():
            self._polling = self._loop.create_task(self._poll())
        while self._marks.get(run_id, seen) == seen:
            sleepers, woken = self._sleepers[run_id], self._loop.create_future()
            sleepers.add(woken)
            try:
                await woken
            finally:
                sleepers.discard(woken)
        return self._marks[run_id]

    async def _poll(self) -> None:
        while self._watchers:
            run_ids = list(self._watchers)
            marks = await self._loop.run_in_executor(_threads.get()[1], self._read_marks, run_ids)
            woken = 0
            for run_id, mark in marks.items():
                if run_id in self._watchers and self._marks.get(run_id) != mark:
                    self._marks[run_id] = mark
                    self._shared.pop(run_id, None)
                    for sleeper in list(self._sleepers[run_id]):
                        if not sleeper.done():
                            sleeper.set_result(None)
                        if (woken := woken + 1) % _TASKS_AT_ONCE == 0:
                            await asyncio.sleep(0)

    def _read_marks(self, run_ids: list[int]) -> dict[int, Mark]:
        """If the poll fails, each task looks for itself now and then, and meets the error."""
        try:
            self.engine.wait(self._pause)
            found = self.engine.database.run(partial(chunks.marks, run_ids=run_ids))
        except Exception as error:
            pause = _LOOK_ANYWAY_SECONDS if isinstance(error, QueuetyError) else POLL_SECONDS
            return dict.fromkeys(run_ids, time.monotonic() // pause)
        return {run_id: found.get(run_id, "gone") for run_id in run_ids}
