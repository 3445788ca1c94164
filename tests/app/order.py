"""A three-step saga. Tests steer each handler through the gate and the fault of the same name."""

from tests.support.inside import perform
from tests.support.registration import handler

QUICK_BACKOFF = [0.05]


@handler(backoff=QUICK_BACKOFF)
def reserve(state):
    perform("reserve", state)
    return {"reservation": "R-1", "stage": "reserved"}


@handler(backoff=QUICK_BACKOFF)
def charge(state):
    perform("charge", state)
    return {"payment": "P-1", "stage": "charged"}


@handler(backoff=QUICK_BACKOFF)
def ship(state):
    perform("ship", state)
    return {"parcel": "S-1", "stage": "shipped"}


@handler(backoff=QUICK_BACKOFF)
def release(state):
    perform("release", state)


@handler(backoff=QUICK_BACKOFF)
def refund(state):
    perform("refund", state)


@handler(backoff=QUICK_BACKOFF)
def recall(state):
    perform("recall", state)


@handler(backoff=QUICK_BACKOFF)
def apologise(state):
    perform("apologise", state)


RESERVED = {"reservation": "R-1", "stage": "reserved"}
CHARGED = {**RESERVED, "payment": "P-1", "stage": "charged"}
SHIPPED = {**CHARGED, "parcel": "S-1", "stage": "shipped"}


def order_saga(queuety, name="order"):
    flow = queuety.workflow(name).on_cancel(apologise)
    for step, compensation in [(reserve, release), (charge, refund), (ship, recall)]:
        flow = flow.then(step, step.__name__).compensate_with(compensation)
    return flow
