"""A worker's module with a marker in every place that takes users' data, and Sentry and OpenTelemetry on."""

import sentry_sdk
from celery import signals

from queuety_celery import Limit, Refused, step_context
from tests.support import traced
from tests.support.inside import site_directory
from tests.support.marked import MARKER
from tests.support.site_app import app, queuety

traced.set_up_otel()


@signals.task_prerun.connect
def note_tenant(task, **_):
    if task.name == "queuety.job" and (task.request.headers or {}).get("tenant") != MARKER:
        (site_directory() / "a task lacked its header").write_text(repr(vars(task.request)))


@queuety.handler(name="store", limits=[Limit("fair", concurrency=5, per="customer", fair_by="customer")])
def store(state):
    context, customer = step_context(), state["customer"]
    assert context.headers["tenant"] == MARKER
    context.put_artifact(customer, customer, kind=customer)
    sentry_sdk.capture_exception(raised(KeyError("by the handler itself")))


@queuety.handler(name="reply")
def reply(state, data):
    step_context().save(MARKER)
    if not data:
        raise Refused(MARKER)
    return {"reply": data}


def raised(error):
    try:
        raise error
    except KeyError:
        return error


@app.task
def charge(customer):
    raise ValueError(f"declined for {customer}")


queuety.task_step(charge, name="task")
