import asyncio
import os
import signal
import time

from queuety_celery import Refused, step_context
from tests.support.inside import perform, record
from tests.support.registration import handler


def _rows(state):
    return range((step_context().checkpoint or 0) + 1, state["rows"] + 1)


@handler(max_attempts=2)
def export_rows(state):
    """It dies after each of the rows in ``dies_after``, and before each of those in ``dies_before``."""
    for row in _rows(state):
        if row in state.get("dies_before", ()):
            step_context().save(row - 1)
            os.kill(os.getpid(), signal.SIGKILL)
        record("row", row=row)
        time.sleep(state.get("pause", 0))
        step_context().save(row)
        if row in state.get("dies_after", ()):
            os.kill(os.getpid(), signal.SIGKILL)


@handler(max_attempts=1)
async def export_rows_async(state):
    for row in _rows(state):
        record("row", row=row)
        await asyncio.sleep(state.get("pause", 0))
        step_context().save(row)


@handler
def deposit(state, data):
    perform("deposit", state)
    if data["amount"] < 0:
        raise Refused("a deposit is never negative")
    return {"balance": state.get("balance", 0) + data["amount"]}
