import signal
import sys
from collections import Counter

import pytest

from tests.app import basic, fanning, order
from tests.support.fans import (
    BRANCHES,
    PAYLOAD,
    add_fan,
    branches_shown,
    let_queue_drain,
    wait_for_recorded_branches,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")

DISPATCH_AND_DIE_AFTER_ONE_PIPELINE = """
import itertools, os, signal
from celery.signals import after_task_publish
from tests.app import fanning
from tests.support.site_app import queuety

published = itertools.count(1)

@after_task_publish.connect
def die(**_):
    if next(published) == 101:
        os.kill(os.getpid(), signal.SIGKILL)

flow = queuety.workflow("orphaned").for_each("items", fanning.shout, reducer=fanning.gather)
flow.dispatch({"items": [f"row{number}" for number in range(120)]})
"""


def gathering(site, reducer=fanning.gather, **options):
    return site.queuety.workflow("gathering").for_each("items", fanning.shout, reducer=reducer, **options)


def test_doubled_branches_do_not_stand_in_for_a_slow_one(private_site):
    site = private_site
    site.gates.hold("c")
    run = gathering(site).dispatch({"items": list("abc")})
    site.duplicate_messages()
    assert site.queue_length() == 6
    site.start_worker()
    wait_for_recorded_branches(site, run, 2)
    let_queue_drain(site)
    assert sorted(site.effects.names(run)) == ["a", "b", "c"]
    site.gates.release("c")

    assert site.finish(run).state["outputs"] == ["A", "B", "C"]
    assert site.effects.names(run)[3:] == ["gather"]


def test_the_rest_go_out_when_the_publisher_dies_part_way(private_site):
    site = private_site
    publisher = site.run(sys.executable, "-c", DISPATCH_AND_DIE_AFTER_ONE_PIPELINE)
    assert (publisher.returncode, site.queue_length()) == (-signal.SIGKILL, 100), publisher.stdout
    site.start_worker()
    run = site.queuety.list_workflows()[0].workflow_id
    items = [f"row{number}" for number in range(120)]

    assert site.finish(run, timeout=60).state["outputs"] == [item.upper() for item in items]
    assert Counter(site.effects.names(run)) == Counter([*items, "gather"])


def test_a_large_fan_out_does_not_queue_ahead_of_another_workflow(private_site):
    site = private_site
    large = gathering(site, max_concurrency=5).dispatch({"items": ["row"] * 2000})
    assert site.queue_length() == 5
    small = site.queuety.workflow("small").then(basic.do_nothing).dispatch()
    site.start_worker("--concurrency=1")

    assert site.finish(small).status == "completed"
    assert [effect.workflow_id for effect in site.effects.all() if effect.phase == "started"][:6] == [
        *[large] * 5,
        small,
    ]


def test_another_worker_reruns_only_the_branches_of_a_killed_worker(private_site):
    site = private_site
    doomed = site.start_worker("--concurrency=3")
    site.gates.hold("ship", attempt=1)
    flow = site.queuety.workflow("crash")
    runs = [add_fan(flow, kind).then(basic.look).dispatch(PAYLOAD) for kind in ("parallel", "for_each")]
    for run in runs:
        site.effects.wait_for(run, "ship")
        wait_for_recorded_branches(site, run, 2)
    doomed.kill()
    site.start_worker()

    for run in runs:
        assert branches_shown(site.finish(run).state) == BRANCHES
        assert Counter(site.effects.names(run)) == {"reserve": 1, "charge": 1, "ship": 2, "look": 1}
        first, second = site.effects.of(run, "ship")
        assert (second.attempt, second.idempotency_key) == (2, first.idempotency_key)


def test_every_run_finishes_when_redis_is_wiped(lab, database):
    site = lab.site(database, broker=lab.server("redis"))
    site.start_worker()
    site.gates.hold("slow")
    half_counted = gathering(site).dispatch({"items": ["a", "b", "slow"]})
    # Nobody consumes "reports" yet, so this join and this compensation are in Redis when it is wiped.
    joining = gathering(site, fanning.gather_in_report).dispatch({"items": ["a", "b"]})
    site.faults.inject("charge", permanent=True)
    saga = site.queuety.workflow("saga").for_each("items", fanning.echo).compensate_with(basic.write_report)
    undoing = saga.then(order.charge).compensate_on_failure().dispatch(PAYLOAD)
    wait_for_recorded_branches(site, half_counted, 2)
    wait_for(lambda: site.queue_length("reports") >= 2)
    site.broker.flushall()
    site.gates.release("slow")
    site.start_worker("--queues=reports")

    assert site.finish(half_counted).state["outputs"] == ["A", "B", "SLOW"]
    assert site.finish(joining).state["outputs"] == ["A", "B"]
    assert site.finish(undoing).compensation == "completed"
    assert sorted(site.effects.names(half_counted)) == ["a", "b", "gather", "slow"]
    assert sorted(site.effects.names(joining)) == ["a", "b", "gather"]
    assert site.effects.names(undoing) == ["charge", "write_report"]
