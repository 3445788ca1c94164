import time

import pytest

from queuety_celery.values.clock import micros
from tests.app import basic, failing, order
from tests.app.order import RESERVED, SHIPPED, order_saga
from tests.support.config import LEASE_SECONDS
from tests.support.waiting import wait_for


def test_another_worker_resumes_the_step_of_a_killed_worker(private_site):
    site = private_site
    doomed = site.start_worker()
    site.gates.hold("charge", attempt=1)
    run = order_saga(site.queuety).dispatch({"order": 7})
    first = site.effects.wait_for(run, "charge")
    site.start_worker()
    doomed.kill()
    killed_at = time.time()
    second = site.effects.wait_for(run, "charge", count=2)

    assert second.time - killed_at <= LEASE_SECONDS + 5
    assert (second.attempt, second.idempotency_key) == (2, first.idempotency_key)
    assert second.details["state"] == {"order": 7, **RESERVED}
    assert site.finish(run).state == {"order": 7, **SHIPPED}
    assert site.effects.names(run) == ["reserve", "charge", "charge", "ship"]


def test_another_worker_resumes_the_compensation_of_a_killed_worker(private_site):
    site = private_site
    doomed = site.start_worker()
    site.faults.inject("ship", permanent=True)
    site.gates.hold("release", attempt=1)
    run = order_saga(site.queuety).compensate_on_failure().dispatch()
    first = site.effects.wait_for(run, "release")
    site.start_worker()
    doomed.kill()
    killed_at = time.time()
    second = site.effects.wait_for(run, "release", count=2)

    assert second.time - killed_at <= LEASE_SECONDS + 5
    assert (second.idempotency_key, second.details["state"]) == (first.idempotency_key, RESERVED)
    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["reserve", "charge", "ship", "refund", "release", "release"]


@pytest.mark.databases("mariadb")
def test_compensation_goes_ahead_once_the_lease_of_a_lost_step_ends(private_site):
    site = private_site
    doomed = site.start_worker()
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    site.queuety.cancel_workflow(run)
    doomed.kill()
    site.start_worker()

    assert site.finish(run).error.startswith("InDoubt: step 'charge'")
    assert site.effects.names(run) == ["reserve", "charge", "release", "apologise"]
    site.queuety.retry_compensation(run, held=True)
    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run)[4:] == ["refund"]


def test_a_step_that_kills_its_process_starts_three_times_and_is_then_compensated(private_site):
    site = private_site
    site.start_worker()
    flow = site.queuety.workflow("crash").then(order.reserve).compensate_with(order.release)
    run = flow.then(failing.kill_own_process).compensate_on_failure().dispatch()
    status = site.finish(run, timeout=60)

    assert (status.status, status.compensation) == ("failed", "completed")
    assert "worker0@test" in status.error
    assert "lost" in status.error
    assert site.effects.names(run) == ["reserve", *["kill_own_process"] * 3, "release"]


def test_a_step_that_outlives_its_lease_several_times_runs_once(site):
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    [first] = site.jobs(run)

    wait_for(lambda: site.jobs(run)[0].check_at >= first.check_at + micros(3 * LEASE_SECONDS), interval=0.2)
    assert len(site.effects.of(run, "charge")) == 1
    site.gates.release("charge")
    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_a_worker_that_lost_its_lease_commits_nothing(private_site):
    site = private_site
    # Without a relay, the frozen worker holds no database lock, which on SQLite would stop everyone.
    stale = site.start_worker(settings={"queuety_embedded_relay": False, "queuety_lease_seconds": 3})
    site.gates.hold("report_pid", attempt=1)
    site.gates.hold("report_pid", attempt=2)
    flow = site.queuety.workflow("fenced").then(basic.report_pid).compensate_with(order.release)
    run = flow.then(basic.look).dispatch()
    site.effects.wait_for(run, "report_pid")
    stale.freeze()
    site.start_worker()
    successor = site.effects.wait_for(run, "report_pid", count=2)
    timeline = site.queuety.workflow_timeline(run)

    site.gates.release("report_pid", attempt=1)
    stale.thaw()
    site.effects.wait_for(run, "report_pid", phase="finished")
    stale.stop()
    assert (site.status(run).current_step, site.status(run).state) == (0, {})
    assert site.queuety.workflow_timeline(run) == timeline

    site.gates.release("report_pid", attempt=2)
    assert site.finish(run).state == {"pid": successor.pid, "attempt": 2}
    assert site.effects.names(run) == ["report_pid", "report_pid", "look"]


@pytest.mark.databases("mysql")
def test_a_warm_shutdown_keeps_the_lease_until_the_step_is_recorded(private_site):
    site = private_site
    leaving = site.start_worker()
    run = site.queuety.workflow("deploy").then(basic.work_slowly).then(basic.look).dispatch({"seconds": 6})
    site.effects.wait_for(run, "work_slowly")
    site.start_worker(wait=False)

    assert leaving.stop() == 0
    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["work_slowly", "look"]


@pytest.mark.databases("mariadb")
def test_a_worker_without_the_handler_puts_the_step_back_for_one_that_has_it(private_site):
    site = private_site
    outdated = site.start_worker(without_handlers=[basic.look])
    run = site.queuety.workflow("rollout").then(basic.look).max_attempts(1).dispatch()
    error = wait_for(lambda: site.status(run).error)

    assert "tests.app.basic.look" in error
    assert "@queuety.handler" in error
    assert site.status(run).status == "running"
    outdated.stop()
    site.start_worker()
    status = site.finish(run)
    assert (status.status, status.error) == ("completed", None)
    assert [effect.attempt for effect in site.effects.of(run)] == [1]
