"""A handler's ``timeout``: interrupt it where Python allows. One that returns late has succeeded."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from types import FrameType
from typing import Any, TypeVar

from ..errors import StepTimeout
from . import child_processes

T = TypeVar("T")

_UNWINDING_SECONDS = 0.4
_gevent_timer: ContextVar[Any] = ContextVar("queuety_timer", default=None)


class _Interrupted(BaseException):
    """Not an Exception, so that a handler's own ``except Exception`` cannot swallow it."""


def timed_out(seconds: float) -> StepTimeout:
    return StepTimeout(f"the handler timed out: it ran past its timeout of {seconds:g} s")


def call_within(seconds: float, work: Callable[[], T]) -> T:
    started = time.monotonic()
    try:
        with _greenlet_timer(seconds) if uses_gevent() else _alarm(seconds):
            return work()
    except _Interrupted as interrupted:
        raise timed_out(seconds).with_traceback(interrupted.__traceback__) from None
    except Exception as error:
        if time.monotonic() - started < seconds:
            raise
        raise timed_out(seconds) from error


def uses_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def _kill_awaited_processes(innermost: FrameType | None) -> None:
    """Before the handler unwinds, after which nothing leads to them."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    child_processes.kill_those_in(takewhile(lambda frame: frame.f_code is not call_within.__code__, frames))


def _interrupt(signum: int, frame: FrameType | None) -> None:
    _kill_awaited_processes(frame)
    raise _Interrupted


def _has_signals() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    # There is one timer, which its first user keeps.
    if not _has_signals() or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    previous = signal.signal(signal.SIGALRM, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def raising_after(seconds: float, error: Exception) -> Iterator[None]:
    """A soft limit: the handler may catch ``error`` and go on, until its timeout."""
    if uses_gevent():
        with sys.modules["gevent"].Timeout(seconds, error):
            yield
        return
    left, started = _alarm_seconds_left(), time.monotonic()
    if not _has_signals() or 0 < left <= seconds or (not left and signal.getitimer(signal.ITIMER_REAL)[0]):
        yield
        return

    def hand_back() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, left and max(left - (time.monotonic() - started), 0.001))

    def interrupt(signum: int, frame: FrameType | None) -> None:
        hand_back()
        raise error

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        if signal.getsignal(signal.SIGALRM) is interrupt:
            hand_back()


@contextmanager
def _greenlet_timer(seconds: float) -> Iterator[None]:
    """A signal would land in whichever greenlet happens to be running."""
    gevent = sys.modules["gevent"]
    handler = gevent.getcurrent()

    def interrupt() -> None:
        _kill_awaited_processes(handler.gr_frame)
        handler.throw(_Interrupted())

    with gevent.get_hub().loop.timer(seconds) as timer:
        timer.start(interrupt, update=True)
        token = _gevent_timer.set(timer)
        try:
            yield
        finally:
            _gevent_timer.reset(token)


def _alarm_seconds_left() -> float:
    is_ours = _has_signals() and signal.getsignal(signal.SIGALRM) is _interrupt
    return signal.getitimer(signal.ITIMER_REAL)[0] if is_ours else 0


def postpone_alarm() -> None:
    """Let an event loop cancel its coroutine first. A second interruption would cut its clean-up short."""
    if left := _alarm_seconds_left():
        signal.setitimer(signal.ITIMER_REAL, left + _UNWINDING_SECONDS)


def stop_alarm() -> None:
    """Before a wait for another thread, which an interruption would leave running."""
    if _alarm_seconds_left():
        signal.setitimer(signal.ITIMER_REAL, 0)


def stop_greenlet_timer() -> None:
    """As ``stop_alarm``, on the gevent pool."""
    if (timer := _gevent_timer.get()) is not None:
        timer.stop()
