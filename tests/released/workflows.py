"""Handlers that every release can register, on two queues. They use only the first release's API.

Recorded runs name these handlers and hold their outputs, so add to them and change none.
"""

from decimal import Decimal
from pathlib import Path

from celery import Celery

import queuety_celery
from queuety_celery import PermanentError, Queuety, step_context
from tests.support.effects import EffectLog
from tests.support.switches import Faults, Gates

QUEUES = ("old", "new")
PACKAGE = str(Path(queuety_celery.__file__).parent)
TIMER_SECONDS = 30
"""Long enough to be pending in a recording, and over before any test loads it."""


def build(directory, settings, without_handlers=()):
    """Each handler is registered once for each queue, as in ``charge@old``."""
    app = Celery("released", set_as_current=False)
    app.conf.update(settings)
    queuety = Queuety(app)
    for function, options in _handlers(Path(directory)):
        for queue in QUEUES:
            name = f"{function.__name__}@{queue}"
            if name not in without_handlers:
                queuety.handler(name=name, queue=queue, **options)(function)
    return app, queuety


def _handlers(directory):
    effects, gates, faults = EffectLog(directory), Gates(directory), Faults(directory)

    def note(name, **details):
        effects.record(name, package=PACKAGE, **details)

    def hold(gate):
        gates.pass_through(gate, step_context().attempt)

    def reserve(state):
        note("reserve")
        return {"reserved": Decimal("12.50")}

    def charge(state):
        note("charge")
        return {"charged": "12,50 €"}

    def ship(state):
        note("ship")
        return {"shipped": True}

    def book(state):
        note("book")
        step_context().connection.exec_driver_sql("SELECT 1")
        return {"booked": True}

    def slow(state):
        step_context().heartbeat({"done": 1})
        note("slow")
        hold(state.get("gate", "slow"))
        return {"slow": True}

    def flaky(state):
        note("flaky")
        faults.raise_if_injected("flaky")
        return {"flaky": True}

    def fragile(state):
        note("fragile")
        faults.raise_if_injected("fragile")
        return {"fragile": True}

    def decline(state):
        note("decline")
        hold("decline")
        raise PermanentError("the card was declined")

    def count(state):
        note("count")
        passes = state.get("passes", 0) + 1
        return {"passes": passes, "enough": passes >= 3}

    def has_enough(state):
        note("has_enough")
        return state["enough"]

    def double(state, item, index):
        note("double", item=item)
        if item == 0:
            raise PermanentError("nothing to double")
        hold(f"item{item}")
        return {"doubled": item * 2}

    def add_up(state, aggregate):
        note("add_up")
        return {"sum": sum(result["output"]["doubled"] for result in aggregate["results"])}

    def stream(state):
        note("stream")
        for chunk in ["one ", "two ", "three"][len(step_context().chunks) :]:
            if chunk == "three":
                hold("stream")
            yield chunk

    def report(state):
        note("report")
        step_context().put_artifact("report", {"total": Decimal("1.10")}, metadata={"pages": 2})
        return {"report": "a long line\n" * 500}

    def release(snapshot):
        note("release", snapshot=sorted(snapshot))

    def refund(snapshot):
        note("refund", snapshot=sorted(snapshot))
        hold(snapshot.get("gate", "refund"))

    def fragile_refund(snapshot):
        note("fragile_refund", snapshot=sorted(snapshot))
        faults.raise_if_injected("fragile")

    def alert(state):
        note("alert")

    plain = (reserve, charge, ship, slow, fragile, decline, count, has_enough, double, add_up, stream, report)
    return [
        *((function, {}) for function in (*plain, release, refund, fragile_refund, alert)),
        (book, {"transactional": True}),
        (flaky, {"backoff": [TIMER_SECONDS]}),
    ]
