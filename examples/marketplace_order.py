"""An order with several sellers: an error route, a choice, a leg for each payout, and signals at any time.

Run it with ``python examples/demo.py marketplace_order``. The log lines stand in for calls to other services.
"""

import logging
import time
from datetime import timedelta
from uuid import uuid4

from common import make_app

from queuety_celery import CANCEL, Queuety, step_context

app = make_app("marketplace_order")
queuety = Queuety(app)
log = logging.getLogger(__name__)


class CardDeclined(Exception):
    pass


class AccountFrozen(Exception):
    pass


@queuety.handler
def reserve(state):
    log.info("Reserving the goods of order %s", state["order"])


@queuety.handler
def release(state):
    log.info("Releasing the goods of order %s", state["order"])


@queuety.handler(no_retry_on=CardDeclined)
def charge(state):
    if state["card"] == "expired":
        raise CardDeclined("the card has expired")
    return {"payment": f"P-{state['order']}"}


@queuety.handler
def refund(state):
    log.info("Refunding %s", state["payment"])


@queuety.handler
def tell_customer(state):
    log.info("Sorry, %s", state["error"]["message"])


@queuety.handler
def send_link(state):
    return {"delivered": "by email"}


@queuety.handler
def nudge_warehouse(state):
    log.info("Order %s has not been packed yet", state["order"])


@queuety.handler
def ship(state):
    return {"delivered": f"to {state['address']}"}


@queuety.handler
def change_address(state, data):
    return None if "delivered" in state else {"address": data["address"]}


@queuety.handler
def transfer(state):
    return {"transfer": f"T-{state['order']}-{state['seller']}"}


@queuety.handler
def claw_back(state):
    log.info("Reversing %s", state["transfer"])


@queuety.handler(no_retry_on=AccountFrozen)
def notify(state):
    if state["seller"] == "frozen":
        raise AccountFrozen("the seller's account is frozen")


@queuety.handler
def page_on_call(state):
    log.error("Order %s failed: %s", state["order"], step_context().error)


declined = queuety.workflow("declined").then(tell_customer, "tell_customer").goto(CANCEL, "cancel")
parcel = (
    queuety.workflow("parcel")
    .wait_for_signal("packed", name="packed", reminders={timedelta(days=1): nudge_warehouse})
    .then(ship, "ship")
)
payout = (
    queuety.workflow("payout").then(transfer, "transfer").compensate_with(claw_back).then(notify, "notify")
)

order = (
    queuety.workflow("order")
    .on_queue(app.conf.task_default_queue)
    .then(reserve, "reserve")
    .compensate_with(release)
    .then(charge, "charge")
    .compensate_with(refund)
    .on_error(CardDeclined, declined)
    .choose("delivery", {"digital": send_link, "parcel": parcel}, name="delivery")
    .for_each("sellers", payout, "payouts", item_key="seller", name="payouts")
    .on_signal("address_changed", change_address)
    .on_failure(page_on_call)
    .compensate_on_failure()
)


def play_webhooks(workflow_id):
    """Their senders know the order's number, and not the run's id."""
    while (run := queuety.workflow_status(workflow_id)).status == "running":
        time.sleep(0.05)
    for name, data in [("address_changed", {"address": "2 New Street"}), ("packed", None)]:
        print(f"  Webhook: {name}")
        queuety.signal_by_key("order", run.idempotency_key, name, data, hold_for=timedelta(minutes=5))


def placed(**changes):
    """The workflow and the payload of a new order."""
    number = uuid4().hex[:8]
    usual = {"card": "good", "delivery": "digital", "address": "1 Old Street", "sellers": ["ann", "bob"]}
    return order.idempotency_key(f"order-{number}"), {"order": number, **usual, **changes}


DEMO_RUNS = [
    ("A parcel whose address changes:", *placed(delivery="parcel"), play_webhooks),
    ("A card that is declined:", *placed(card="expired")),
    ("A payout that fails:", *placed(sellers=["ann", "frozen"])),
]
