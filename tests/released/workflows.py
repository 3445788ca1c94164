"""The handlers of the recorded runs, on two queues. Every release can load this module.

Recorded runs name these handlers and hold their outputs, so add to them and change none.
"""

from decimal import Decimal
from pathlib import Path

from celery import Celery

import queuety_celery
from queuety_celery import PermanentError, Queuety, step_context
from tests.released.plain import plain, shortened
from tests.support.effects import EffectLog
from tests.support.switches import Faults, Gates

_CONTEXT = ("error", "item_index", "headers", "workflow_name", "definition_version")
QUEUES = ("old", "new")
PACKAGE = str(Path(queuety_celery.__file__).parent)
TIMER_SECONDS = 30
"""Long enough to be pending in a recording, and over before any test loads it."""
LIMITS = {
    "single": {"concurrency": 1},
    "per_account": {"concurrency": 1, "per": "account"},
    "rated": {"rate": "2/m"},
    "fair": {"concurrency": 1, "fair_by": "account"},
    "overridden": {"concurrency": 5},
    "abandoned": {"concurrency": 1},
    "borrowed": {"concurrency": 1},
    "undoing": {"concurrency": 1},
}
"""Each is the limit of a handler of the same name, which one condition has to itself."""


def build(directory, settings, without_handlers=()):
    """Each handler is registered once for each queue, as in ``charge@old``."""
    app = Celery("released", set_as_current=False)
    app.conf.update(settings)
    queuety = Queuety(app)
    for function, options in _handlers(Path(directory)):
        stem = options.pop("name", function.__name__)
        for queue in QUEUES:
            name = f"{stem}@{queue}"
            if name not in without_handlers:
                queuety.handler(name=name, queue=queue, **options)(function)
    return app, queuety


def _handlers(directory):
    effects, gates, faults = EffectLog(directory), Gates(directory), Faults(directory)

    def note(name, state, given=None, **details):
        """``given`` is what the handler got besides the state. The first release has less of a context."""
        saw = {field: getattr(step_context(), field, None) for field in _CONTEXT}
        saw.update(state=state, given=given, headers=dict(saw["headers"] or {}))
        effects.record(name, package=PACKAGE, saw=shortened(plain(saw)), **details)

    def hold(gate):
        gates.pass_through(gate, step_context().attempt)

    def reserve(state):
        note("reserve", state)
        return {"reserved": Decimal("12.50")}

    def charge(state):
        note("charge", state)
        return {"charged": "12,50 €"}

    def ship(state):
        note("ship", state)
        return {"shipped": True}

    def book(state):
        note("book", state)
        step_context().connection.exec_driver_sql("SELECT 1")
        return {"booked": True}

    def slow(state):
        step_context().heartbeat({"done": 1})
        note("slow", state)
        hold(state.get("gate", "slow"))
        return {"slow": True}

    def flaky(state):
        note("flaky", state)
        faults.raise_if_injected("flaky")
        return {"flaky": True}

    def fragile(state):
        note("fragile", state)
        faults.raise_if_injected("fragile")
        return {"fragile": True}

    def decline(state):
        note("decline", state)
        hold("decline")
        raise PermanentError("the card was declined")

    def count(state):
        note("count", state)
        passes = state.get("passes", 0) + 1
        return {"passes": passes, "enough": passes >= 3}

    def has_enough(state):
        note("has_enough", state)
        return state["enough"]

    def double(state, item, index):
        note("double", state, item=item)
        if item == 0:
            raise PermanentError("nothing to double")
        hold(f"item{item}")
        return {"doubled": item * 2}

    def add_up(state, aggregate):
        note("add_up", state, aggregate)
        return {"sum": sum(result["output"]["doubled"] for result in aggregate["results"])}

    def stream(state):
        note("stream", state)
        for chunk in ["one ", "two ", "three"][len(step_context().chunks) :]:
            if chunk == "three":
                hold("stream")
            yield chunk

    def report(state):
        note("report", state)
        step_context().put_artifact("report", {"total": Decimal("1.10")}, metadata={"pages": 2})
        return {"report": "a long line\n" * 500}

    def release(snapshot):
        note("release", snapshot, snapshot=sorted(snapshot))

    def refund(snapshot):
        note("refund", snapshot, snapshot=sorted(snapshot))
        hold(snapshot.get("gate", "refund"))

    def fragile_refund(snapshot):
        note("fragile_refund", snapshot, snapshot=sorted(snapshot))
        faults.raise_if_injected("fragile")

    def alert(state):
        note("alert", state)

    def behave_as(item):
        """0 always fails, 13 fails until it is mended, and any other has a gate and a fault of its own."""
        if item == 0:
            raise PermanentError("there is no item 0")
        if item == 13:
            faults.raise_if_injected("fragile")
        hold(f"item{item}")
        faults.raise_if_injected(f"item{item}")

    def pack(state):
        note("pack", state)
        behave_as(state["item"])
        return {"packed": state["item"]}

    def spell(state, item, index):
        """The output is long for an even number."""
        note("spell", state, [item, index])
        number = item["number"] if isinstance(item, dict) else item
        behave_as(number)
        return {"text": f"{number} é " * (1 if number % 2 else 150)}

    def gather(state, aggregate):
        note("gather", state, aggregate)
        return {"gathered": len(aggregate["results"])}

    def move(state, data):
        note("move", state, data)
        behave_as(data.get("item", 1))
        return {"address": data["street"], **({"_next_step": data["to"]} if "to" in data else {})}

    def stray(state):
        note("stray", state)
        return {"_next_step": "nowhere"}

    def metered(state):
        note("metered", state)
        behave_as(state["item"])
        return {"metered": True}

    def limited():
        limit = queuety_celery.Limit
        for name, options in LIMITS.items():
            yield metered, {"name": name, "limits": [limit(name, **options)]}
        both = [
            limit("shops", concurrency=2, rate="1000/s"),
            limit("shop", concurrency=1, per=("item", "shop")),
        ]
        yield spell, {"name": "spell_per_shop", "limits": both}

    steps = (reserve, charge, ship, slow, fragile, decline, count, has_enough, double, add_up, stream, report)
    undoing = (release, refund, fragile_refund, alert)
    return [
        *((function, {}) for function in (*steps, *undoing, pack, spell, gather, move, stray)),
        (book, {"transactional": True}),
        (flaky, {"backoff": [TIMER_SECONDS]}),
        (charge, {"name": "costly", "cost_units": 2}),
        *(limited() if hasattr(queuety_celery, "Limit") else ()),
    ]
