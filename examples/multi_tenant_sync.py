"""Syncing shops of very different sizes through one carrier: limits, turns, skipping and a debounce.

Run it with ``python examples/demo.py multi_tenant_sync``. A short sleep stands in for the carrier's API.
"""

import time
from uuid import uuid4

from common import make_app

from queuety_celery import Limit, Queuety

app = make_app("multi_tenant_sync")
queuety = Queuety(app)

carrier = Limit("carrier", concurrency=2, rate="10/s", fair_by="shop")
one_sync_per_shop = Limit("sync", concurrency=1, per="shop")


@queuety.handler
def list_parcels(state):
    return {"parcels": list(range(state["size"]))}


@queuety.handler(limits=[carrier])
def track(state, parcel, index):
    time.sleep(0.02)
    return "delivered"


@queuety.handler
def summarize(state, aggregate):
    return {"parcels": aggregate["succeeded"]}


@queuety.handler
def rebuild_page(state):
    return {"page": f"built from edit {state['edit']}"}


sync = (
    queuety.workflow("sync")
    .on_queue(app.conf.task_default_queue)
    .then(list_parcels, "list_parcels")
    .for_each("parcels", track, reducer=summarize, name="track")
    .with_limit(one_sync_per_shop, when_full="skip")
)
page = queuety.workflow("page").on_queue(app.conf.task_default_queue).then(rebuild_page, "rebuild_page")

# Unique, because the demo may be given a database that it has used before.
LARGE, SMALL = (f"{size}-{uuid4().hex[:6]}" for size in ("large", "small"))
edited = page.debounce(SMALL, 1, at_most=10)


def play_other_callers(large_run):
    while queuety.workflow_status(large_run).wait_type != "limit":
        time.sleep(0.02)
    if sync.dispatch({"shop": LARGE, "size": 50}) == large_run:
        print("  A second sync of the large shop was skipped.")
    queuety.wait_until_finished(sync.dispatch({"shop": SMALL, "size": 2}))
    progress = queuety.workflow_status(large_run).progress or {"succeeded": 50}
    print(f"  The small shop is done, and the large one has {progress['succeeded']} of 50 parcels.")


def play_editor(page_run):
    for edit in (2, 3):
        if edited.dispatch({"edit": edit}) == page_run:
            print(f"  Edit {edit} joined the run that was waiting.")


DEMO_RUNS = [
    (
        "A large shop, and a small one that comes later:",
        sync,
        {"shop": LARGE, "size": 50},
        play_other_callers,
    ),
    ("Three edits in a row:", edited, {"edit": 1}, play_editor),
]
