import os
import signal

import psutil
import pytest
import sqlalchemy

from tests.app import basic, failing, fanning, hosted, order, overrunning
from tests.support import tours
from tests.support.config import LEASE_SECONDS
from tests.support.lab import Lab
from tests.support.waiting import wait_for


@pytest.fixture(scope="module", params=["prefork", "threads", "solo", "gevent"])
def pool(request):
    return request.param


@pytest.fixture(scope="module")
def pool_site(session_lab, pool):
    with Lab(parent=session_lab) as lab:
        yield lab.site("mariadb", settings=tours.NO_SECOND_CHANCE)


@pytest.fixture
def worker(pool_site, pool):
    """Serves test after test, until one stops it."""
    if not (pool_site.processes and pool_site.processes[-1].alive):
        pool_site.start_worker(f"--pool={pool}", "--concurrency=3")
    worker = pool_site.processes[-1]
    yield worker
    pool_site.gates.release_all()
    print(worker.log()[-6000:])  # shown if the test failed


def wait_for_renewal(site, run, seconds):
    """Returns once the running step's lease ends this much later than it does now."""

    def lease_end():
        with site.engine.connect() as connection:
            query = sqlalchemy.text("SELECT MAX(check_at) FROM queuety_jobs WHERE run_id = :run")
            return connection.scalar(query, {"run": run}) / 1e6

    first_end = lease_end()
    wait_for(lambda: lease_end() > first_end + seconds, what="the lease to be renewed", interval=0.1)


def test_sagas_run(pool_site, worker):
    tours.check_sequence_fan_out_and_timers(pool_site)
    tours.check_compensation(pool_site)


def test_a_step_outlives_its_lease(pool_site, worker):
    site = pool_site
    site.gates.hold("report_pid")
    run = site.queuety.workflow("long").then(basic.report_pid).dispatch()
    site.effects.wait_for(run, "report_pid")
    wait_for_renewal(site, run, seconds=LEASE_SECONDS)
    site.gates.release("report_pid")
    assert site.finish(run).state["attempt"] == 1


def test_a_timeout_holds(pool_site, worker, pool):
    # A thread cannot be interrupted, so there the handler returns, and its result counts.
    payload = {"seconds": 1 if pool == "threads" else 600}
    run = pool_site.queuety.workflow("slow").then(hosted.sleep_past_timeout).dispatch(payload)
    pool_site.effects.wait_for(run, "sleep_past_timeout", phase="left", timeout=15)
    status = pool_site.finish(run)

    if pool == "threads":
        assert (status.status, status.state) == ("completed", {**payload, "late": True})
    else:
        assert (status.status, status.state) == ("failed", payload)
        assert "StepTimeout" in status.error


def test_async_handlers_run_side_by_side_and_time_out(pool_site, worker):
    flow = pool_site.queuety.workflow("async").for_each("items", hosted.double_item, "doubled")
    run = flow.then(hosted.hang_once).dispatch({"items": [1, 2, 3]})
    status = pool_site.finish(run)

    assert (status.error, status.state["attempt"]) == (None, 2)
    outputs = [result["output"] for result in status.state["doubled"]["results"]]
    assert outputs == [[2, run], [4, run], [6, run]]
    errors = [event.error for event in pool_site.queuety.workflow_timeline(run) if event.error]
    assert ["StepTimeout" in error for error in errors] == [True]


def test_a_warm_shutdown_finishes_and_records_the_step_in_flight(pool_site, worker):
    site = pool_site
    site.gates.hold("reserve")
    # The next step is on another queue, because a stopping worker may still take a last message.
    run = site.queuety.workflow("deploy").then(order.reserve).then(basic.write_report).dispatch()
    site.effects.wait_for(run, "reserve")
    os.kill(worker.pid, signal.SIGTERM)
    wait_for(lambda: "Warm shutdown" in worker.log())
    wait_for_renewal(site, run, seconds=LEASE_SECONDS / 2)
    site.gates.release("reserve")
    wait_for(lambda: not worker.alive, what="the worker to exit")

    assert worker.exit_code == 0
    assert site.status(run).state == order.RESERVED
    assert site.effects.names(run) == ["reserve"]
    assert site.queue_length("reports") == 1


@pytest.mark.databases("sqlite", "mariadb")
@pytest.mark.slow
def test_a_new_process_for_every_task(lab, database):
    site = lab.site(database, settings=tours.NO_SECOND_CHANCE)
    site.start_worker("--max-tasks-per-child=1")
    flow = site.queuety.workflow("churn").then(basic.increment).delay(seconds=0.1)
    flow = flow.for_each("items", fanning.shout).then(failing.succeed_third_time)
    runs = [flow.dispatch({"items": ["a", "b"]}) for _ in range(2)]

    def finished():
        site.app.control.broadcast("ping")  # an idle Celery worker takes seconds to replace a process
        return all(site.status(run).status != "running" for run in runs)

    wait_for(finished, timeout=120, interval=0.1)
    assert [site.status(run).status for run in runs] == ["completed"] * 2
    pids = [effect.pid for run in runs for effect in site.effects.of(run)]
    assert len(set(pids)) == len(pids) == 12


@pytest.mark.databases("sqlite", "mariadb")
@pytest.mark.slow
def test_forks_dispatch_after_their_parent_has_used_its_connections(site):
    tours.check_dispatch_from_forks(site)


def overrun(site, handler, payload=None):
    flow = site.queuety.workflow("overrun").then(handler).compensate_with(overrunning.refund, partial=True)
    return site.finish(flow.compensate_on_failure().dispatch(payload))


def test_no_attempt_and_no_refund_starts_while_a_thread_of_the_last_is_alive(pool_site, worker):
    run = overrun(pool_site, overrunning.in_a_thread)

    story = [(one.name, one.phase) for one in pool_site.effects.all() if one.workflow_id == run.workflow_id]
    assert story == [*[("charge", "started"), ("charge", "left")] * 2, ("refund", "started")]


@pytest.mark.parametrize("handler", [overrunning.in_a_shell, overrunning.in_an_async_shell])
def test_a_pipeline_does_not_outlive_its_attempt(pool_site, worker, pool, handler, tmp_path):
    if (pool, handler) == ("gevent", overrunning.in_an_async_shell):
        pytest.skip("gevent starts child processes only from its own thread")
    file = tmp_path / "charges"

    run = overrun(pool_site, handler, {"file": str(file)})

    assert not [
        one for one in psutil.process_iter(["cmdline"]) if str(file) in " ".join(one.info["cmdline"] or ())
    ]
    is_uninterrupted = (pool, handler) == ("threads", overrunning.in_a_shell)
    assert (run.status, file.read_text()) == (
        ("completed", "charge\n") if is_uninterrupted else ("failed", "")
    )
