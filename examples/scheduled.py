"""Two schedules: one syncs stock every few seconds, and one sends invoices every night.

From this folder:

    celery -A scheduled queuety migrate
    celery -A scheduled worker --loglevel=INFO
    celery -A scheduled queuety schedules

The log lines stand in for calls to other services.
"""

import logging
import os

from common import make_app

from queuety_celery import Queuety, step_context

app = make_app("scheduled")
queuety = Queuety(app)
log = logging.getLogger(__name__)


@queuety.handler
def fetch_stock(state):
    return {"stock": {"bolts": 120, "nuts": 80, "washers": 0}}


@queuety.handler
def store_stock(state):
    return {"stored": f"{state['warehouse']}: {len(state['stock'])} items"}


@queuety.handler
def find_accounts(state):
    return {"accounts": ["ada", "bob"]}


@queuety.handler
def send_invoice(state, account, index):
    day = state["scheduled_for"].date()
    log.info("Invoicing %s for %s, request %s", account, day, step_context().idempotency_key)


@queuety.handler
def count_invoices(state, aggregate):
    return {"invoices": aggregate["succeeded"]}


sync_stock = queuety.workflow("sync_stock").then(fetch_stock, "fetch").then(store_stock, "store")
daily_invoices = (
    queuety.workflow("daily_invoices")
    .then(find_accounts, "find_accounts")
    .for_each("accounts", send_invoice, reducer=count_invoices, name="invoice")
)

# After an outage, one sync is enough, but every day needs its invoices.
TICK_SECONDS = float(os.environ.get("EXAMPLE_TICK_SECONDS", "15"))
queuety.schedule("stock", sync_stock, every=TICK_SECONDS, payload={"warehouse": "north"}, catch_up=False)
queuety.schedule("invoices", daily_invoices, cron="0 2 * * *", tz="Europe/Berlin")
