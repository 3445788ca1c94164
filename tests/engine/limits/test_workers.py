"""Limits on several real workers, judged by the handlers' own log."""

from itertools import accumulate

import pytest

from tests.support import limited
from tests.support.waiting import wait_for
from tests.support.workbench import Workbench


def start_worker(site):
    return site.start_worker("--concurrency=3", "--include=tests.support.limited_worker")


def most_at_once(effects):
    return max(accumulate(1 if effect.phase == "started" else -1 for effect in effects))


def require_no_slot_in_use(site):
    assert Workbench(site).leaks() == []
    assert {(limit.running, limit.waiting) for limit in site.queuety.list_limits()} == {(0, 0)}


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow_on_mysql
def test_two_workers_share_a_concurrency_and_a_rate(private_site):
    site = private_site
    limited.register(site.queuety)
    start_worker(site), start_worker(site)
    site.gates.hold("ship")
    flow = site.queuety.workflow("busy")

    runs = [flow.for_each("items", "ship").dispatch({"items": [0] * 20}) for _ in range(2)]
    runs += [flow.then("pay").then("ship").dispatch() for _ in range(10)]
    runs.append(flow.for_each("items", "call").dispatch({"items": [0] * 12}))
    site.effects.wait_for(runs[0], "ship", count=2)
    assert site.queuety.explain_workflow(runs[1]).cause == "limit"
    site.gates.release("ship")

    assert {site.finish(run).status for run in runs} == {"completed"}
    assert most_at_once(effect for effect in site.effects.all() if effect.name != "call") == 2
    # A claim comes before its handler's start, and the first after the dispatch.
    dispatched = site.status(runs[-1]).created_at.timestamp()
    starts = sorted(effect.time - dispatched for effect in site.effects.of(runs[-1]))
    assert [start >= number // 5 for number, start in enumerate(starts)] == [True] * 12
    require_no_slot_in_use(site)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_slots_of_a_lost_worker_are_free_once_its_leases_end(private_site, fault):
    site = private_site
    limited.register(site.queuety)
    doomed = start_worker(site)
    site.gates.hold("ship")
    runs = [site.queuety.workflow("ship").then("ship").dispatch() for _ in range(5)]
    for run in runs[:2]:
        site.effects.wait_for(run, "ship")
    start_worker(site)

    getattr(doomed, fault)()
    site.gates.release("ship")

    assert {site.finish(run).status for run in runs} == {"completed"}
    timelines = [site.queuety.workflow_timeline(run) for run in runs[:2]]
    lost = min(event.created_at for events in timelines for event in events if event.kind == "attempt_failed")
    assert min(site.effects.of(run)[0].time for run in runs[2:]) >= lost.timestamp()
    require_no_slot_in_use(site)


def test_slots_and_their_queue_outlive_a_database_restart(lab):
    server = lab.server("mariadb", durable=True)
    site = lab.site(server)
    limited.register(site.queuety)
    start_worker(site)
    site.gates.hold("ship")
    runs = [site.queuety.workflow("ship").then("ship").dispatch() for _ in range(6)]
    for run in runs[:2]:
        site.effects.wait_for(run, "ship")

    server.kill()
    site.gates.release("ship")
    wait_for(lambda: len(site.effects.all()) == 4)
    server.start()

    assert {site.finish(run).status for run in runs} == {"completed"}
    assert (most_at_once(site.effects.all()), len(site.effects.all())) == (2, 12)
    require_no_slot_in_use(site)


def test_set_limit_holds_and_releases_work_on_running_workers(private_site):
    site = private_site
    limited.register(site.queuety)
    start_worker(site)
    site.queuety.set_limit("two", concurrency=0)
    site.queuety._registry._by_name.clear()  # a web process that knows the handler only by its name

    run = site.queuety.workflow("ship").then("ship").dispatch()
    site.wait_for_status(run, wait_type="limit")
    assert site.effects.all() == []
    site.queuety.set_limit("two")

    assert site.finish(run).status == "completed"
    assert [effect.attempt for effect in site.effects.of(run)] == [1]
