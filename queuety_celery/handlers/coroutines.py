"""Running an ``async def`` handler to its end, on an event loop of its own."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

from ..errors import QueuetyError
from . import child_processes, context, timeouts
from .context import RunningStep

_MOST_THREADS = 100_000


def run(work: Callable[[RunningStep], Awaitable[Any]], step: RunningStep, timeout: float | None) -> Any:
    if not timeouts.uses_gevent():
        if not _has_running_loop():
            timeouts.postpone_alarm()
            return _run(work, step, timeout)
        with ThreadPoolExecutor(1) as thread:  # the test kit, called from an async test
            return thread.submit(copy_context().run, _run, work, step, timeout).result()
    # Greenlets share a thread, and a thread can have only one running loop.
    gevent: Any = sys.modules["gevent"]
    hub = gevent.get_hub()
    timeouts.stop_greenlet_timer()
    value, error = _threads_beside(hub).apply(
        _caught, (copy_context().run, _run, work, cast(RunningStep, _OnHub(step, gevent, hub)), timeout)
    )
    if error is not None:
        raise error
    return value


@cache
def _threads_beside(hub: Any) -> Any:
    """Not the hub's own ten threads, which every name lookup needs. The worker's concurrency bounds these."""
    return import_module("gevent.threadpool").ThreadPool(_MOST_THREADS, hub, idle_task_timeout=60)


def _run(work: Callable[[RunningStep], Awaitable[Any]], step: RunningStep, timeout: float | None) -> Any:
    async def main() -> Any:
        if timeout:
            asyncio.get_running_loop().call_later(timeout, _kill_awaited_processes)
        if not _uses_django():
            return await asyncio.wait_for(work(step), timeout)
        bridge, connections = sys.modules["asgiref.sync"], sys.modules["django.db"].connections
        # Without this, all the steps of a process share one thread and one connection for the async ORM.
        async with bridge.ThreadSensitiveContext():
            try:
                return await asyncio.wait_for(work(step), timeout)
            finally:
                # Celery's clean-up never reaches that thread.
                await bridge.sync_to_async(connections.close_all)()

    try:
        with context.entered(step):
            return _run_on_new_loop(main())
    except asyncio.CancelledError as error:
        raise QueuetyError("the handler's coroutine was cancelled") from error


def _kill_awaited_processes() -> None:
    """Cancelling a coroutine leaves the process that it waits for running."""
    frames = []
    for task in asyncio.all_tasks():
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
    child_processes.kill_those_in(frames)


def _uses_django() -> bool:
    """Some library may have imported Django into a program that never configures it."""
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


class _LoopAmongGreenlets(asyncio.SelectorEventLoop):
    """Under gevent, an executor's threads are greenlets of the loop's own thread.

    From Python 3.14, asyncio takes such a one for the loop itself, and does not wake the loop for its result.
    """

    def __init__(self) -> None:
        self._current = sys.modules["gevent"].getcurrent
        self._own = self._current()
        super().__init__()

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        schedule = super().call_soon if self._current() is self._own else self.call_soon_threadsafe
        return schedule(callback, *arguments, context=context)


def _run_on_new_loop(main: Coroutine[Any, Any, Any]) -> Any:
    """``asyncio.run`` would unset the thread's current loop, which the host's own tasks may be using."""
    loop = _LoopAmongGreenlets() if timeouts.uses_gevent() else asyncio.new_event_loop()
    try:
        return loop.run_until_complete(main)
    finally:
        try:
            loop.run_until_complete(_wind_down(loop))
        finally:
            loop.close()


async def _wind_down(loop: asyncio.AbstractEventLoop) -> None:
    unfinished = asyncio.all_tasks() - {asyncio.current_task()}
    for task in unfinished:
        task.cancel()
    await asyncio.gather(*unfinished, return_exceptions=True)
    await loop.shutdown_asyncgens()
    timeouts.stop_alarm()
    await loop.shutdown_default_executor()


def _caught(function: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
    """gevent prints an error that crosses threads as if nobody had handled it."""
    try:
        return function(*arguments), None
    except (Exception, context.Stopped) as error:
        return None, error


class _OnHub:
    """The step's context for another thread. Its connections are the hub's, so each use goes there."""

    def __init__(self, step: RunningStep, gevent: Any, hub: Any) -> None:
        self._step = step
        self._gevent = gevent
        self._hub = hub

    def __getattr__(self, name: str) -> Any:
        value = self._on_hub(getattr, self._step, name)
        return partial(self._on_hub, value) if callable(value) else value

    def _on_hub(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Not gevent's own: a wait on that raises LoopExit if this thread's hub has nothing else to wait for.
        outcome = self._gevent.monkey.get_original("queue", "SimpleQueue")()
        call = partial(function, *arguments, **options)
        self._hub.loop.run_callback_threadsafe(self._gevent.spawn, lambda: outcome.put(_caught(call)))
        value, error = outcome.get()
        if error is not None:
            raise error
        return value
