"""A workflow that puts a marker into every kind of stored value, and a search of the tables for it."""

import os
import zlib
from base64 import b64encode
from contextlib import suppress

from sqlalchemy import text

from queuety_celery import Limit, PermanentError, RetryAfter, step_context
from queuety_celery.store.tables import schema

MARKER = "Erika Mustermann"
LONG = f"{MARKER} " * 300
PAYLOAD = {"customer": MARKER, "letter": LONG, "items": [MARKER, LONG, "bad"]}


def write(state, *rest):
    context = step_context()
    context.heartbeat({"at": state["customer"]})
    context.put_artifact("letter", state["letter"], metadata={"for": state["customer"]})
    if rest[:1] == ("bad",):
        raise PermanentError(f"no such customer: {state['customer']}")
    return {"copy": state["letter"] + "!"}


def stream(state):
    yield state["customer"]


def linger(state, item, index):
    step_context().heartbeat(state["customer"])
    if item != "bad":
        raise ConnectionError(f"cannot reach {item}")
    raise RetryAfter(3600)


def fail(state):
    raise PermanentError(f"declined for {state['customer']}")


def register(queuety):
    queuety.handler(name="write")(write)
    queuety.handler(name="limited", limits=[Limit("each", rate="100/h", per="customer")])(write)
    queuety.handler(name="linger", backoff=[3600])(linger)
    for handler in (stream, fail):
        queuety.handler(name=handler.__name__)(handler)


def saga(queuety):
    inner = queuety.workflow("inner").then("write").compensate_with("write")
    flow = queuety.workflow("marked").then("limited").compensate_with("write").then("stream")
    flow = flow.for_each("items", "write", mode="all_settled").parallel([inner]).run_workflow("child", inner)
    return flow.wait_for_signal("go", "answer", correlation_key="customer")


def dispatch_all(queuety):
    """They come to rest failed, in a fan-out, waiting, and with a compensation that has failed."""
    queuety.signal_by_key("marked", "later", "go", {"customer": MARKER}, hold_for=3600)
    endings = [
        saga(queuety).then("fail"),
        saga(queuety).for_each("items", "linger"),
        saga(queuety).wait_for_signal("more"),
        saga(queuety).then("write").compensate_with("fail").then("fail").compensate_on_failure(),
    ]
    runs = [flow.dispatch(PAYLOAD) for flow in endings]
    for run in runs:
        queuety.signal(run, "go", {"customer": MARKER})
    return runs


def forms_in_messages():
    """kombu puts a message's body in Base64, where text has three spellings, by its place."""
    return [MARKER, *(b64encode(f"{' ' * shift}{MARKER}".encode()).decode()[4:-4] for shift in range(3))]


def stored_values(site):
    """The table and the bytes of every value, unpacked where that needs no key."""
    with site.engine.connect() as db:
        for table in schema.metadata.tables:
            for value in (value for row in db.execute(text(f"SELECT * FROM {table}")) for value in row):
                data = value if isinstance(value, bytes) else str(value).encode()
                with suppress(zlib.error):
                    data = zlib.decompress(data)
                yield table.removeprefix("queuety_"), data


def tables_with(site, *needles):
    return {table for table, data in stored_values(site) if any(one.encode() in data for one in needles)}


if "QUEUETY_TEST_SITE" in os.environ:  # a worker has included this
    from tests.support.site_app import queuety

    register(queuety)
