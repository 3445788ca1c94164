"""Telling a worker that is being stopped from a handler that calls ``sys.exit``."""

import sys

from billiard import common
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.worker import state


def is_terminating() -> bool:
    """A cold shutdown, or a pool process that has had SIGTERM."""
    had_signal = common._should_have_exited[0]  # type: ignore[attr-defined]
    return bool(had_signal) or (state.should_terminate is not None and state.should_terminate is not False)


def is_stopping() -> bool:
    """A warm shutdown too, in the worker's main process."""
    return is_terminating() or (state.should_stop is not None and state.should_stop is not False)


def ends_the_process(error: BaseException) -> bool:
    """For an error that is no ``Exception``. gevent's pool kills a task with ``GreenletExit``."""
    gevent = sys.modules.get("gevent")
    of_gevent = (gevent.GreenletExit,) if gevent else ()
    stops_the_worker = (WorkerShutdown, WorkerTerminate, KeyboardInterrupt, *of_gevent)
    return is_terminating() or isinstance(error, stops_the_worker)
