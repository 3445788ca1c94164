import json
import time
from base64 import b64decode

import pytest

from queuety_celery.values.clock import micros
from tests.app import basic
from tests.app.order import SHIPPED, order_saga
from tests.support.fans import let_queue_drain
from tests.support.site import CELERY_QUEUETY, QUEUETY
from tests.support.waiting import wait_for


@pytest.mark.all_databases
def test_a_purged_message_is_published_again(private_site):
    site = private_site
    run = order_saga(site.queuety).dispatch()
    wait_for(site.queue_length)
    site.purge_queue()
    site.start_worker()

    assert site.finish(run).state == SHIPPED
    assert site.effects.names(run) == ["reserve", "charge", "ship"]
    assert site.count_rows("queuety_jobs") == 0


@pytest.mark.all_databases
def test_a_message_delivered_many_times_runs_its_step_once(private_site):
    site = private_site
    run = order_saga(site.queuety).dispatch()
    wait_for(site.queue_length)
    for _ in range(3):
        site.duplicate_messages()
    assert site.queue_length() == 8
    site.start_worker("--concurrency=4")

    assert site.finish(run).state == SHIPPED
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


@pytest.mark.databases("sqlite")
def test_messages_are_json_without_state_whatever_the_host_uses(lab, database):
    site = lab.site(database, settings={"task_serializer": "pickle"})
    order_saga(site.queuety).dispatch({"card": "4111-secret"})
    [raw] = wait_for(site.queued_messages)
    message = json.loads(raw)

    assert message["content-type"] == "application/json"
    assert b"4111-secret" not in raw + b64decode(message["body"])


def test_slow_consumers_never_make_the_queue_more_than_twice_the_work(lab, database):
    site = lab.site(database, settings={"queuety_republish_seconds": 0.5})
    site.start_worker("--concurrency=1")
    site.start_relay()
    flow = site.queuety.workflow("backlog").then(basic.work_slowly)
    runs = [flow.dispatch({"seconds": 0.15}) for _ in range(30)]
    lengths = []

    def drained():
        lengths.append(site.queue_length())
        return len(site.effects.all()) >= len(runs)

    wait_for(drained, timeout=90)
    assert 0 < max(lengths) <= 2 * len(runs)
    assert [site.finish(run).status for run in runs] == ["completed"] * len(runs)
    assert len(site.effects.all()) == len(runs)


@pytest.mark.databases("mariadb")
def test_relays_do_not_multiply_a_backlog_that_nobody_consumes(lab, database):
    site = lab.site(database, settings={"queuety_republish_seconds": 0.2})
    relays = [site.start_relay(), site.start_relay()]
    flow = site.queuety.workflow("backlog").then(basic.look)
    runs = [flow.dispatch() for _ in range(3)]
    wait_for(lambda: site.queue_length() >= len(runs) + 2)
    # A longer backlog may have a fourth probe. It starts later, so a fourth for the first would precede it.
    longer = [flow.on_queue("longer").dispatch() for _ in range(4)]
    wait_for(lambda: site.queue_length("longer") >= 2 * len(longer))

    assert site.queue_length() <= 2 * len(runs)
    assert all(relay.alive for relay in relays)


@pytest.mark.databases("mysql")
def test_steps_follow_each_other_with_no_relay_loop_at_all(lab, database):
    site = lab.site(database, settings={"queuety_embedded_relay": False})
    site.start_worker()

    assert site.finish(order_saga(site.queuety).dispatch()).state == SHIPPED


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("command", [CELERY_QUEUETY, QUEUETY], ids=["celery", "queuety"])
@pytest.mark.slow
def test_a_standalone_relay_stands_in_for_the_embedded_one(lab, database, command):
    site = lab.site(database, settings={"queuety_embedded_relay": False})
    run = order_saga(site.queuety).dispatch()
    wait_for(site.queue_length)
    site.purge_queue()
    site.start_worker()
    [lost] = site.jobs(run)
    wait_for(lambda: micros(time.time()) > lost.check_at, what="the message to be overdue")
    let_queue_drain(site)

    assert not site.effects.of(run)
    assert site.count_rows("queuety_relays") == 0  # a relay signs in on its first pass
    relay = site.start_relay(command=command)
    assert site.finish(run).state == SHIPPED
    assert relay.stop() == 0


@pytest.mark.databases("mysql")
def test_pool_processes_that_are_replaced_after_every_task_share_nothing_with_the_relay(private_site):
    site = private_site
    site.start_worker("--max-tasks-per-child=1")
    flow = site.queuety.workflow("forks").then(basic.increment).then(basic.increment)
    runs = [flow.dispatch() for _ in range(3)]

    assert [site.finish(run, timeout=90).state for run in runs] == [{"count": 2}] * 3
    assert [effect.attempt for effect in site.effects.all()] == [1] * 6


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_other_pools_run_sagas_without_a_result_backend(lab, database, pool):
    site = lab.site(database, settings={"result_backend": None})
    site.start_worker(f"--pool={pool}")
    site.faults.inject("ship")
    run = order_saga(site.queuety).compensate_on_failure().dispatch()

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["reserve", "charge", "ship", "ship", "ship", "refund", "release"]


def test_a_message_that_went_with_the_last_worker_does_not_wait_for_the_republish_interval(lab, database):
    site = lab.site(database, settings={"queuety_republish_seconds": 3600})
    worker = site.start_worker()
    wait_for(lambda: site.count_rows("queuety_relays"))
    worker.kill()
    run = order_saga(site.queuety).dispatch()
    wait_for(site.queue_length)
    site.purge_queue()
    site.start_worker()

    assert site.finish(run).state == SHIPPED
