import time

import pytest

from queuety_celery import QueuetyError
from tests.app import basic
from tests.app.order import SHIPPED, order_saga
from tests.support.config import LEASE_SECONDS
from tests.support.waiting import wait_for


def seconds_to_dispatch(flow, runs):
    started = time.monotonic()
    runs.append(flow.dispatch())
    return time.monotonic() - started


@pytest.mark.parametrize(("fail", "recover"), [("stop", "start"), ("freeze", "thaw")])
@pytest.mark.slow
def test_dispatch_returns_while_the_broker_is_away(lab, database, fail, recover):
    broker = lab.server("redis")
    site = lab.site(database, broker=broker)
    flow = site.queuety.workflow("outage").then(basic.increment).then(basic.increment)
    runs = [flow.dispatch()]
    wait_for(site.queue_length)
    getattr(broker, fail)()

    assert seconds_to_dispatch(flow, runs) < 3
    assert sum(seconds_to_dispatch(flow, runs) for _ in range(3)) < 1.5

    getattr(broker, recover)()
    site.start_worker()
    assert [site.finish(run).state for run in runs] == [{"count": 2}] * 5
    assert len(site.effects.all()) == 10


@pytest.mark.databases("mariadb")
def test_a_run_goes_on_after_the_broker_dies_under_a_worker(lab, database):
    broker = lab.server("redis")
    site = lab.site(database, broker=broker)
    site.start_worker()
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    broker.kill()
    site.gates.release("charge")
    site.wait_for_status(run, current_step_name="ship")
    broker.start()

    assert site.finish(run, timeout=60).state == SHIPPED
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow_on_mysql
def test_a_database_crash_stops_neither_the_worker_nor_the_hosts_tasks(lab, database):
    server = lab.server(database, durable=True)
    site = lab.site(server)
    worker = site.start_worker("--concurrency=1")
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    queued = site.queuety.workflow("queued").then(basic.look).max_attempts(1).dispatch()
    server.kill()
    lease_ends = time.time() + LEASE_SECONDS
    site.gates.release("charge")

    def outage_has_taken_full_effect():
        happened = "relay is waiting" in worker.log() and time.time() > lease_ends
        # The worker has one process, so this task is answered after both workflows' messages.
        assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
        return happened

    wait_for(outage_has_taken_full_effect, interval=0.2)
    with pytest.raises(QueuetyError, match=str(server.port)):
        site.status(run)

    server.start()
    assert site.finish(run).state == SHIPPED
    assert site.finish(queued).status == "completed"
    assert len(site.effects.of(run, "reserve")) == 1
    assert worker.alive


@pytest.mark.databases("mariadb")
def test_a_worker_starts_and_serves_the_host_while_the_database_is_down(lab, database):
    server = lab.server(database)
    site = lab.site(server)
    run = order_saga(site.queuety).dispatch()
    server.stop()
    worker = site.start_worker("--concurrency=1")

    assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
    wait_for(lambda: "queuety_url" in worker.log())
    assert "Traceback" not in worker.log()
    server.start()
    assert site.finish(run).state == SHIPPED


@pytest.mark.databases("mariadb")
def test_a_frozen_database_does_not_hold_up_the_hosts_tasks(lab, database):
    server = lab.server(database)
    site = lab.site(server)
    site.start_worker("--concurrency=1")
    server.freeze()
    wait_for(server.has_unread_requests, what="the worker's relay to hang on the database")

    assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
    server.thaw()
    assert site.finish(order_saga(site.queuety).dispatch()).state == SHIPPED
