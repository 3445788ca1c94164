"""A host app with tenants, as such apps are: a header for every task, and a variable that it sets."""

import os
from contextlib import contextmanager
from contextvars import ContextVar

from celery import current_task, signals

from queuety_celery import PermanentError, step_context
from tests.support.inside import perform, record

current = ContextVar("tenant", default=None)


def add_header(headers, **_):
    if current.get():
        headers["tenant"] = current.get()


def enter(task, **_):
    current.set(task.request.get("tenant"))


@contextmanager
def request_of(tenant):
    token = current.set(tenant)
    signals.before_task_publish.connect(add_header)
    try:
        yield
    finally:
        signals.before_task_publish.disconnect(add_header)
        current.reset(token)


def note(state, *rest):
    seen = [current.get(), step_context().headers.get("tenant"), current_task.request.get("tenant")]
    record("tenant", seen=seen, expected=state["owner"], task=step_context().task_name)


def note_and_wait(state):
    note(state)
    perform(f"gate of {state['owner']}", {})


def note_and_fail(state):
    note(state)
    raise PermanentError("so that the run is undone")


if "QUEUETY_TEST_SITE" in os.environ:  # a worker has included this
    from tests.support.site_app import queuety

    signals.before_task_publish.connect(add_header)
    signals.task_prerun.connect(enter)
    for handler in (note, note_and_wait, note_and_fail):
        queuety.handler(name=handler.__name__)(handler)
