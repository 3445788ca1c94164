"""Errors that are raised inside an ``asyncio.TaskGroup``."""

import asyncio

import pytest

from queuety_celery import END, PermanentError, RetryAfter, step_context

pytestmark = pytest.mark.skipif(not hasattr(asyncio, "TaskGroup"), reason="It needs Python 3.11.")


class Declined(Exception):
    pass


def charging(desk, *errors, **options):
    attempts = []

    async def fail(error):
        raise error

    async def charge(state):
        attempts.append(desk.now)
        async with asyncio.TaskGroup() as group:
            for error in errors if step_context().attempt == 1 else ():
                group.create_task(fail(error))

    desk.queuety.handler(name="charge", **options)(charge)
    return desk.flow().then("charge"), attempts


def test_a_permanent_error_ends_the_attempts(desk):
    flow, attempts = charging(desk, PermanentError("closed"), PermanentError("closed too"))

    assert (desk.run(flow).error, len(attempts)) == ("PermanentError: closed", 1)


def test_the_longest_wait_counts(desk):
    flow, attempts = charging(desk, RetryAfter(100), RetryAfter(900))

    desk.run(flow)

    assert (attempts[1] - attempts[0]).total_seconds() >= 900


def test_a_route_takes_the_class_inside(desk):
    flow, _ = charging(desk, Declined("no"), no_retry_on=(Declined,))

    assert desk.run(flow.on_error(Declined, END)).state["error"]["type"] == "Declined"


def test_errors_that_disagree_are_all_named_and_take_no_route(desk):
    flow, _ = charging(desk, Declined("no"), KeyError("k"), max_attempts=1)

    assert desk.run(flow.on_error(Declined, END)).error.endswith("Declined: no; KeyError: 'k'")
