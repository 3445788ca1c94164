"""Both kinds of fan-out over the same three branch names, so that one test can cover either."""

import pytest

from tests.app import fanning, order
from tests.support.waiting import wait_for

BRANCHES = ["reserve", "charge", "ship"]
PAYLOAD = {"items": BRANCHES}

both_kinds = pytest.mark.parametrize("kind", ["parallel", "for_each"])


def add_fan(flow, kind):
    if kind == "parallel":
        return flow.parallel([order.reserve, order.charge, order.ship], "fan", overwrite=True)
    return flow.for_each("items", fanning.shout, name="fan")


def branches_shown(state):
    """The branches whose output is in ``state``."""
    if "fan_results" in state:
        return [result["item"] for result in state["fan_results"]["results"]]
    keys = ["reservation", "payment", "parcel"]
    return [branch for branch, key in zip(BRANCHES, keys, strict=True) if key in state]


def wait_for_recorded_branches(site, run, count):
    def recorded():
        return sum(event.kind == "branch_completed" for event in site.queuety.workflow_timeline(run))

    wait_for(lambda: recorded() >= count, what=f"{count} branches of run {run} to be recorded")


def let_queue_drain(site):
    """Returns once a run queued behind everything else has been through a worker."""
    marker = site.queuety.workflow("marker").then("tests.app.basic.do_nothing").dispatch()
    assert site.finish(marker).status == "completed"
