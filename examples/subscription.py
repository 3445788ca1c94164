"""One run for the whole life of a subscription: monthly billing, dunning, plan changes and cancellation.

Run it with ``python examples/demo.py subscription``. The log lines stand in for a payment service.
"""

import logging
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from common import make_app
from dateutil.relativedelta import relativedelta

from queuety_celery import END, PermanentError, Queuety, Refused, step_context

app = make_app("subscription")
queuety = Queuety(app)
log = logging.getLogger(__name__)

PRICES = {"basic": 900, "team": 2900}


class CardDeclined(PermanentError):
    pass


@queuety.handler
def charge(state):
    if state["card"] == "expired":
        raise CardDeclined("the card has expired")
    cents = PRICES[state["plan"]]
    log.info("Charging %s %s cents, request %s", state["customer"], cents, step_context().idempotency_key)
    # Counted from the start, so that the 31st comes back after February. It keeps the customer's time of day.
    months = state.get("months", 0) + 1
    return {"months": months, "renews_at": state["started_at"] + relativedelta(months=months)}


@queuety.handler
def remind(state):
    log.info("Asking %s for another card", state["customer"])


@queuety.handler
def change_plan(state, data):
    if data["plan"] not in PRICES:
        raise Refused(f"there is no plan named {data['plan']}")
    return {"plan": data["plan"], "next_charge": PRICES[data["plan"]]}


@queuety.handler
def cancel(state, data):
    return {"paid_until": state.get("renews_at"), "_next_step": END}


dunning = (
    queuety.workflow("dunning")
    .then(remind, "remind")
    .wait_for_signal(
        "new_card",
        name="new_card",
        overwrite=True,
        timeout=timedelta(days=14),
        on_timeout=END,
        reminders={timedelta(days=3): remind, timedelta(days=10): remind},
    )
    .goto("charge")
)

subscription = queuety.register_workflow(
    queuety.workflow("subscription")
    .then(charge, "charge")
    .on_error(CardDeclined, dunning)
    .delay(until_key="renews_at", name="paid_month")
    .restart(keep=["plan", "card", "started_at", "months"], name="renew")
    .on_signal("change_plan", change_plan)
    .on_signal("cancel", cancel)
    .search_by("customer")
)


def customer(run_id):
    """Plays the web requests of a customer who upgrades in the third month, and then leaves."""
    while queuety.wait_until_step(run_id, "charge", timeout=30).round < 3:
        pass
    try:
        queuety.request(run_id, "change_plan", {"plan": "gold"})
    except Refused as refusal:
        print(f"  refused: {refusal}")
    print(f"  replied: {queuety.request(run_id, 'change_plan', {'plan': 'team'})}")
    queuety.request(run_id, "cancel")


# It began ten weeks ago, so that two renewals are due at once.
STARTED_AT = datetime.now(ZoneInfo("Europe/Berlin")) - timedelta(weeks=10)
ADA = {"customer": "ada", "plan": "basic", "card": "good", "started_at": STARTED_AT}
DEMO_RUNS = [("Three months, a change of plan and a cancellation:", subscription, ADA, customer)]
