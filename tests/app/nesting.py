"""Steps for children and for the step contract."""

from tests.app.order import QUICK_BACKOFF
from tests.support.inside import perform
from tests.support.registration import handler


@handler(backoff=QUICK_BACKOFF)
def work_on_item(state):
    """The item is also the name of the gate and the fault that steer its run."""
    perform(state["item"], state)
    return {"last": state["item"], state["item"]: "done"}


@handler(backoff=QUICK_BACKOFF)
def charge_as_condition(state):
    perform("charge", state)
    return True


@handler(backoff=QUICK_BACKOFF)
def charge_as_stream(state):
    yield "charging"
    perform("charge", state)
    return {"payment": "P-1"}
