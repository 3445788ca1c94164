"""Handlers that stay inside a C call, where no signal handler runs."""

import ctypes
import signal

from queuety_celery import step_context
from tests.app.order import QUICK_BACKOFF
from tests.support.inside import record
from tests.support.registration import handler


def sleep_in_c(seconds, *, holding_gil):
    # Most C libraries go back to waiting after a signal. Blocking it has the same effect.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    (ctypes.PyDLL if holding_gil else ctypes.CDLL)(None).sleep(seconds)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


@handler
def hold_gil(state, *_):
    record("hold_gil")
    if step_context().attempt == 1:
        sleep_in_c(state["seconds"], holding_gil=True)


@handler(max_attempts=2, backoff=QUICK_BACKOFF, timeout=0.3)
def stick_once(state):
    record("stick_once")
    if step_context().attempt == 1:
        sleep_in_c(600, holding_gil=state["holding_gil"])
