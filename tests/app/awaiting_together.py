"""An async handler that returns only once many of its kind are running in its process."""

import asyncio

from queuety_celery import step_context
from tests.support.registration import handler

_arrived = []


@handler
async def meet(state):
    _arrived.append(True)
    await asyncio.get_running_loop().getaddrinfo("localhost", 80)
    while len(_arrived) < state["count"]:
        await asyncio.sleep(0.2)
    return {"attempt": step_context().attempt}
