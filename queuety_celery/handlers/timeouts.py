"""A handler's ``timeout``: interrupt it where Python allows, and refuse a late result everywhere."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from ..errors import StepTimeout

# Less than the time after which an overrunning handler's lease is given up.
_UNWINDING_SECONDS = 0.4


class _Interrupted(BaseException):
    """Not an Exception, so that a handler's own ``except Exception`` cannot swallow it."""


def timed_out(seconds: float) -> StepTimeout:
    return StepTimeout(f"the handler timed out: it ran past its timeout of {seconds:g} s")


def _interrupt(signum: int, frame: FrameType | None) -> None:
    raise _Interrupted


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    # Signals reach only the main thread, and there is one timer, which its first user keeps.
    has_alarm = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not has_alarm or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    previous = signal.signal(signal.SIGALRM, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def postpone_alarm() -> None:
    """Let an event loop cancel its coroutine first. A second interruption would cut its clean-up short."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        return
    if signal.getsignal(signal.SIGALRM) is _interrupt and (left := signal.getitimer(signal.ITIMER_REAL)[0]):
        signal.setitimer(signal.ITIMER_REAL, left + _UNWINDING_SECONDS)


def _interruption(seconds: float) -> AbstractContextManager[object]:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        return _alarm(seconds)
    # A signal would land in whichever greenlet happens to be running.
    timer: AbstractContextManager[object] = sys.modules["gevent"].Timeout(seconds, _Interrupted())
    return timer


@contextmanager
def limited_to(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return
    started = time.monotonic()
    try:
        with _interruption(seconds):
            yield
    except _Interrupted as interrupted:
        raise timed_out(seconds).with_traceback(interrupted.__traceback__) from None
    except Exception as error:
        if time.monotonic() - started < seconds:
            raise
        raise timed_out(seconds) from error
    if time.monotonic() - started > seconds:
        raise timed_out(seconds)
