"""Handlers that do what a plain one does not: exit, fork, or return something awkward."""

import asyncio
import os
import sys
import time

from sqlalchemy import text

from queuety_celery import step_context
from tests.support.inside import perform, record
from tests.support.registration import handler

once = handler(max_attempts=1)


@once
def leave(state, *rest):
    record("leave")
    if state["how"] == "exit":
        sys.exit("no licence")
    raise asyncio.CancelledError("no licence")


class _Ambiguous:
    def __bool__(self):
        raise ValueError("no licence")


@once
def be_ambiguous(state):
    return _Ambiguous()


@once
def fork_a_child(state):
    record("fork_a_child")
    if (child := os.fork()) == 0:
        if state["how"] == "exit":
            sys.exit(0)
        return {"from": "child"}
    os.waitpid(child, 0)
    perform("after_the_child", state)
    return {"from": "parent"}


@once
def return_many_keys(state):
    """Each value is too short to be stored apart from the run."""
    record("return_many_keys")
    return {f"noise_{number}": os.urandom(200).hex() for number in range(state["bytes"] // 400)}


@once
def return_noise(state, *rest):
    record("return_noise")
    return {"noise": os.urandom(state["bytes"] // 2).hex()}


@once
def nap(state, item, index):
    time.sleep(0.3)
    step_context().heartbeat()


@handler(transactional=True, max_attempts=1)
def nap_in_transaction(state, item, index):
    step_context().connection.execute(text("DO SLEEP(0.02)"))
    step_context().heartbeat()


@handler(transactional=True, max_attempts=1)
def always_deadlock(state):
    record("always_deadlock")
    deadlock = "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213, MESSAGE_TEXT = 'Deadlock found'"
    step_context().connection.execute(text(deadlock))
