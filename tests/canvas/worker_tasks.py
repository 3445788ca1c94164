"""Workers import this, with ``--include``. A test steers ``work`` by the gate and the fault of its name."""

import signal
import time

from celery.exceptions import SoftTimeLimitExceeded

from tests.support.inside import perform
from tests.support.site_app import app


@app.task(name="work", bind=True, max_retries=0)
def work(self, *before, name):
    perform(name, {"before": before, "retries": self.request.retries})
    return name


@app.task(name="sleep")
def sleep(*, deaf=False):
    perform("sleep", {})
    if deaf:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    try:
        time.sleep(100)
    except SoftTimeLimitExceeded:
        return "cleaned up"
    return None


@app.task(name="stubborn")
def stubborn():
    for _ in range(2):
        try:
            time.sleep(100)
        except Exception as error:
            perform(type(error).__name__, {})


@app.task(name="leaky", bind=True)
def leaky(self, value):
    if not self.request.retries:
        raise self.retry((value + "!",), countdown=0, exc=ValueError(value))
    raise ValueError(value)


@app.task(name="leaky_errback")
def leaky_errback(request, error, traceback):
    raise error
