"""Charges that take longer than their timeout, in ways that an interruption does not reach."""

import asyncio
import subprocess
import time

from tests.support.inside import record
from tests.support.registration import handler

overruns = handler(timeout=0.5, max_attempts=2, backoff=[0])
SECONDS = 2


def charge(state):
    record("charge")
    time.sleep(SECONDS)
    record("charge", phase="left")


@overruns
async def in_a_thread(state):
    await asyncio.to_thread(charge, state)


def _pipeline(state):
    return f"(sleep {SECONDS}; echo charge) | cat >> {state['file']}"


@overruns
def in_a_shell(state):
    subprocess.run(_pipeline(state), shell=True, check=True)


@overruns
async def in_an_async_shell(state):
    process = await asyncio.create_subprocess_shell(_pipeline(state))
    await process.wait()


@handler
def refund(state):
    record("refund")
