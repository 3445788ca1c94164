"""Handlers that write their state's ``text`` to the log, in each way that users do."""

import asyncio
import logging

from celery.utils.log import get_task_logger

from queuety_celery import step_context
from tests.support.registration import handler, host_task

log = logging.getLogger("shop")
task_log = get_task_logger("shop.tasks")


@handler(backoff=[0.05])
def talk(state):
    log.warning("plain says %s", state["text"])
    task_log.warning("task logger says %s", state["text"])
    print("print says", end="")
    if step_context().attempt == 1:
        raise ValueError(state["text"])


@handler
async def talk_async(state, item, index):
    await asyncio.sleep(0.01)
    log.warning("branch of %s says", state["owner"])


@handler(max_attempts=1)
def complain(state):
    raise ValueError(state["text"]) from KeyError(state["text"])


@host_task
def chat():
    log.warning("the host says\ntwo lines")
