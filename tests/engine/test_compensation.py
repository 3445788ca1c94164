import pytest

from queuety_celery import InvalidTransition
from tests.app import basic, failing, order
from tests.app.order import CHARGED, RESERVED, order_saga


def fail_at_shipping(site, flow=None):
    site.faults.inject("ship", permanent=True)
    return (flow or order_saga(site.queuety)).dispatch()


def undone(site, run):
    return [name for name in site.effects.names(run) if name not in ("reserve", "charge", "ship")]


def state_seen_by(site, run, name):
    return site.effects.of(run, name)[-1].details["state"]


@pytest.mark.all_databases
def test_failure_undoes_completed_steps_newest_first_each_with_its_snapshot(site):
    run = fail_at_shipping(site, order_saga(site.queuety).compensate_on_failure())
    status = site.finish(run)

    assert (status.status, status.compensation, status.state) == ("failed", "completed", CHARGED)
    assert "ship was refused" in status.error
    assert site.effects.names(run) == ["reserve", "charge", "ship", "refund", "release"]
    assert state_seen_by(site, run, "refund") == CHARGED
    assert state_seen_by(site, run, "release") == RESERVED
    assert len({effect.idempotency_key for effect in site.effects.of(run)}) == 5


def test_compensations_run_one_at_a_time_after_the_run_is_marked_failed(site):
    site.gates.hold("refund")
    run = fail_at_shipping(site, order_saga(site.queuety).compensate_on_failure())
    site.effects.wait_for(run, "refund")

    assert (site.status(run).status, site.status(run).compensation) == ("failed", "running")
    with pytest.raises(TimeoutError):
        site.finish(run, timeout=0.3)
    with pytest.raises(InvalidTransition):
        site.queuety.retry_workflow(run)
    assert undone(site, run) == ["refund"]
    site.gates.release("refund")
    assert site.finish(run).compensation == "completed"


def test_a_compensated_run_is_neither_retried_nor_compensated_again(site):
    run = fail_at_shipping(site, order_saga(site.queuety).compensate_on_failure())
    site.finish(run)

    with pytest.raises(InvalidTransition):
        site.queuety.retry_workflow(run)
    site.queuety.cancel_workflow(run)
    assert site.finish(run).status == "cancelled"
    assert undone(site, run) == ["refund", "release", "apologise"]


def test_failure_alone_undoes_nothing_until_the_run_is_cancelled(site):
    run = fail_at_shipping(site)

    assert site.finish(run).compensation is None
    assert undone(site, run) == []
    site.queuety.cancel_workflow(run)
    status = site.finish(run)
    assert (status.status, status.compensation) == ("cancelled", "completed")
    assert undone(site, run) == ["refund", "release", "apologise"]
    assert state_seen_by(site, run, "apologise") == CHARGED


@pytest.mark.all_databases
def test_cancelling_waits_for_the_step_in_flight_and_undoes_it_first(site):
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    site.queuety.cancel_workflow(run)

    assert site.status(run).status == "cancelled"
    site.wait_until_idle(run, held=1)
    assert undone(site, run) == []
    site.gates.release("charge")
    assert site.finish(run).current_step == 1
    assert site.effects.names(run) == ["reserve", "charge", "refund", "release", "apologise"]
    assert state_seen_by(site, run, "refund") == CHARGED


def test_a_step_in_flight_that_fails_after_a_cancel_is_neither_retried_nor_undone(site):
    site.gates.hold("charge")
    site.faults.inject("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    site.queuety.cancel_workflow(run)
    site.gates.release("charge")

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["reserve", "charge", "release", "apologise"]


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_a_failed_compensation_stops_nothing_and_is_the_only_one_retried(site):
    site.faults.inject("refund")
    run = site.finish(fail_at_shipping(site)).workflow_id
    site.queuety.cancel_workflow(run)
    status = site.finish(run)

    assert (status.status, status.compensation) == ("cancelled", "failed")
    assert "refund is down" in status.error
    assert undone(site, run) == ["refund", "refund", "refund", "release", "apologise"]

    site.faults.mend("refund")
    site.queuety.retry_compensation(run)
    assert site.finish(run).compensation == "completed"
    assert undone(site, run)[5:] == ["refund"]
    assert state_seen_by(site, run, "refund") == CHARGED
    assert len({effect.idempotency_key for effect in site.effects.of(run, "refund")}) == 1
    with pytest.raises(InvalidTransition):
        site.queuety.retry_compensation(run)


def test_the_cancel_hook_has_attempts_and_counts_as_compensation(site):
    site.faults.inject("apologise")
    run = site.finish(fail_at_shipping(site)).workflow_id
    site.queuety.cancel_workflow(run)

    assert site.finish(run).compensation == "failed"
    site.faults.mend("apologise")
    site.queuety.retry_compensation(run)
    assert site.finish(run).compensation == "completed"
    assert undone(site, run) == ["refund", "release", *["apologise"] * 4]


def test_a_gateway_that_charges_and_then_times_out_is_refunded_once(site):
    site.gates.hold("overrun")
    flow = (
        site.queuety.workflow("gateway")
        .then(order.reserve)
        .compensate_with(order.release)
        .then(failing.overrun)
        .compensate_with(order.refund, partial=True)
        .then(order.ship)
        .compensate_with(order.recall, partial=True)
        .compensate_on_failure()
    )
    run = flow.dispatch()

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["reserve", "overrun", "overrun", "refund", "release"]
    assert state_seen_by(site, run, "refund") == RESERVED


def test_a_partial_step_that_failed_and_then_completed_is_undone_once(site):
    flow = site.queuety.workflow("partial").then(order.charge).compensate_with(order.refund, partial=True)
    site.faults.inject("charge", permanent=True)
    run = site.finish(fail_at_shipping(site, flow.then(order.ship))).workflow_id
    site.faults.mend("charge")
    site.queuety.retry_workflow(run)
    site.finish(run)
    site.queuety.cancel_workflow(run)
    site.finish(run)

    assert site.effects.names(run) == ["charge", "charge", "ship", "refund"]
    assert state_seen_by(site, run, "refund")["payment"] == "P-1"


def test_a_partial_step_that_never_started_is_not_undone(site):
    flow = site.queuety.workflow("unstarted").then(order.reserve).compensate_with(order.release)
    run = flow.then(basic.write_report).compensate_with(order.refund, partial=True).dispatch()
    site.wait_for_status(run, current_step=1)
    site.queuety.cancel_workflow(run)

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["reserve", "release"]
