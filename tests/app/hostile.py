"""Handlers that put the payload's text wherever a handler can."""

from queuety_celery import PermanentError, step_context
from tests.support.registration import handler


@handler
def spread(state):
    text = state["text"]
    step_context().put_artifact("page", text, "text")
    yield text
    return {text: [text]}


@handler
def complain(state):
    raise PermanentError(state["text"])
