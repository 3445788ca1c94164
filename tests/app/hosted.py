"""Handlers and tasks for the tests of pools and of hosts' settings."""

import asyncio
import time

from queuety_celery import step_context
from tests.app.order import QUICK_BACKOFF
from tests.support.config import SiteConfig
from tests.support.inside import record
from tests.support.registration import handler, host_task


@handler
async def double_item(state, item, index):
    await asyncio.sleep(0.1)
    step_context().heartbeat({"item": item})
    return [item * 2, step_context().workflow_id]


@handler(max_attempts=2, backoff=QUICK_BACKOFF, timeout=1)
async def hang_once(state):
    if step_context().attempt == 1:
        await asyncio.Event().wait()
    return {"attempt": step_context().attempt}


@handler(max_attempts=1, timeout=0.3)
def sleep_past_timeout(state):
    try:
        time.sleep(state["seconds"])
    finally:
        record("sleep_past_timeout", "left")
    return {"late": True}


@handler
def dispatch_on_other_app(state):
    _, queuety = SiteConfig(**state["other"]).build()
    return {"other_run": queuety.workflow("guest").then("tests.app.basic.increment").dispatch()}


@host_task
def sleep(seconds):
    time.sleep(seconds)
