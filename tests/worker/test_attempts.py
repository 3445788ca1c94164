from itertools import pairwise

import pytest

from tests.app import basic, failing
from tests.app.order import RESERVED, order_saga


def gaps(effects):
    return [later.time - earlier.time for earlier, later in pairwise(effects)]


def test_attempts_count_from_one_and_share_an_idempotency_key(site):
    run = site.queuety.workflow("flaky").then(failing.succeed_third_time).dispatch()
    status = site.finish(run)

    assert (status.status, status.error, status.state) == ("completed", None, {"succeeded_on": 3})
    assert [effect.attempt for effect in site.effects.of(run)] == [1, 2, 3]
    assert len({effect.idempotency_key for effect in site.effects.of(run)}) == 1


def test_a_step_fails_the_run_after_three_attempts(site):
    site.faults.inject("charge")
    run = order_saga(site.queuety).dispatch()
    status = site.finish(run)

    assert (status.status, status.current_step_name, status.state) == ("failed", "charge", RESERVED)
    assert "ServiceDown: charge is down" in status.error
    assert status.compensation is None
    assert site.effects.names(run) == ["reserve", "charge", "charge", "charge"]


@pytest.mark.parametrize("attempts", [1, 5])
def test_the_workflow_sets_the_number_of_attempts(site, attempts):
    flow = site.queuety.workflow("limited").then(failing.fail_on_request).max_attempts(attempts)
    run = flow.dispatch({"succeeding_attempt": 99})

    assert site.finish(run).status == "failed"
    assert len(site.effects.of(run)) == attempts


def test_a_handlers_attempts_outrank_the_workflows_and_its_last_backoff_repeats(site):
    run = site.queuety.workflow("patient").max_attempts(1).then(failing.succeed_fourth_time).dispatch()

    assert site.finish(run).status == "completed"
    for gap, backoff in zip(gaps(site.effects.of(run)), [0.2, 0.7, 0.7], strict=True):
        assert gap >= backoff


@pytest.mark.databases("mariadb")
def test_the_default_backoff_starts_at_five_seconds_less_jitter(site):
    run = site.queuety.workflow("default").then(failing.fail_with_default_backoff).dispatch()

    assert site.finish(run).status == "completed"
    assert gaps(site.effects.of(run))[0] >= 4


@pytest.mark.parametrize(("backoff", "waits"), [("linear", [5, 10, 15]), ("fixed", [5, 5, 5])])
def test_a_named_backoff_sets_each_wait(desk, backoff, waits):
    @desk.queuety.handler(name="refused", max_attempts=4, backoff=backoff)
    def refused(state):
        raise ConnectionError("down")

    run = desk.queuety.workflow("patient").then(refused).dispatch()
    assert desk.finish(run).status == "failed"

    failures = [event for event in desk.queuety.workflow_timeline(run) if event.kind == "attempt_failed"]
    for (earlier, later), wait in zip(pairwise(failures), waits, strict=True):
        assert wait <= (later.created_at - earlier.created_at).total_seconds() < wait + 5


def test_a_step_waits_an_hour_for_its_handler_to_be_deployed(desk):
    deployed, forgotten = (desk.settled(desk.queuety.workflow("new").then(name)) for name in ("a", "b"))
    desk.skip(minutes=55)
    assert [desk.status(run).status for run in (deployed, forgotten)] == ["running", "running"]

    desk.step("a")
    desk.skip(minutes=6)
    assert [desk.status(run).status for run in (deployed, forgotten)] == ["completed", "failed"]
    assert "has the handler 'b'. Register it" in desk.status(forgotten).error


def test_a_permanent_error_ends_the_attempts(site):
    site.faults.inject("charge", permanent=True)
    status = site.finish(order_saga(site.queuety).dispatch())

    assert status.status == "failed"
    assert "PermanentError: charge was refused" in status.error
    assert site.effects.names(status.workflow_id) == ["reserve", "charge"]


def test_retry_after_replaces_the_backoff(site):
    run = site.queuety.workflow("wait").then(failing.ask_to_wait).dispatch({"refusals": 1, "seconds": 0.6})

    assert site.finish(run).status == "completed"
    assert gaps(site.effects.of(run))[0] >= 0.6


def test_retry_after_uses_an_attempt(site):
    run = site.queuety.workflow("wait").then(failing.ask_to_wait).dispatch({"refusals": 9, "seconds": 0})

    assert site.finish(run).status == "failed"
    assert len(site.effects.of(run)) == 2


def test_a_timeout_uses_an_attempt(site):
    site.gates.hold("overrun", attempt=1)
    run = site.queuety.workflow("slow").then(failing.overrun).dispatch()

    assert site.finish(run).state == {"attempt": 2}


def test_a_step_that_always_times_out_fails_the_run(site):
    site.gates.hold("overrun")
    run = site.queuety.workflow("slow").then(failing.overrun).then(basic.look).dispatch()
    status = site.finish(run)

    assert status.status == "failed"
    assert "timeout" in status.error.lower()
    assert site.effects.names(run) == ["overrun", "overrun"]


@pytest.mark.databases("mariadb")
def test_a_handler_that_cannot_be_interrupted_is_waited_for(private_site):
    site = private_site
    site.start_worker("--pool=threads")
    site.gates.hold("overrun", attempt=1)
    run = site.queuety.workflow("slow").then(failing.overrun).dispatch()

    site.effects.wait_for(run, "overrun")
    site.finish(site.queuety.workflow("past the timeout").delay(2).dispatch())
    site.gates.release_all()
    assert site.finish(run).state == {"attempt": 1}
    assert site.effects.names(run) == ["overrun"]


@pytest.mark.databases("mysql")
def test_a_backoff_beyond_the_horizon_waits_in_the_database_and_outlives_the_worker(lab, database):
    site = lab.site(database, settings={"queuety_countdown_horizon_seconds": 0.5})
    worker = site.start_worker()
    run = site.queuety.workflow("wait").then(failing.ask_to_wait).dispatch({"refusals": 1, "seconds": 5})
    worker.wait_until(lambda: any(event.error for event in site.queuety.workflow_timeline(run)))
    worker.stop()

    assert site.queue_length() == 0
    site.start_worker()
    assert site.finish(run).status == "completed"
    assert gaps(site.effects.of(run))[0] >= 5
