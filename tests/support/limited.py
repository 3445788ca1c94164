"""Handlers with limits. They are not in ``tests.app``, so that other sites declare no limit."""

from queuety_celery import Limit
from tests.support.inside import perform

TWO = Limit("two", concurrency=2)
RATE = Limit("rate", rate="5/s")


def register(queuety):
    def logged(name):
        return lambda state, *branch: perform(name, state)

    queuety.handler(name="ship", limits=[TWO], max_attempts=10)(logged("ship"))
    queuety.handler(name="pay", limits=[TWO], transactional=True)(logged("pay"))
    queuety.handler(name="call", limits=[RATE])(logged("call"))
