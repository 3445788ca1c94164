"""Loop bodies and conditions."""

from queuety_celery import END
from tests.app.order import QUICK_BACKOFF
from tests.support.inside import perform, record
from tests.support.registration import handler


@handler(backoff=QUICK_BACKOFF)
def poll(state):
    """Each pass has a gate and a fault of its own: poll1, poll2 and so on."""
    polls = state.get("polls", 0) + 1
    perform(f"poll{polls}", state)
    return {"polls": polls, "ready": polls >= state["needed"]}


@handler(backoff=QUICK_BACKOFF)
def is_ready(state):
    perform("is_ready", state)
    return state["ready"]


@handler
class IsReady:
    def matches(self, state):
        return state["ready"]


@handler
def is_pending(state):
    return not state["ready"]


@handler
class IsPending:
    def matches(self, state):
        return not state["ready"]


@handler
def start_row(state):
    record("row")
    return {"row": state.get("row", 0) + 1, "column": 0}


@handler
def fill_cell(state):
    record("cell")
    return {"column": state["column"] + 1}


@handler
def route(state):
    perform("route", state)
    target, *rest = state["route"]
    return {"_next_step": target or END, "route": rest}
