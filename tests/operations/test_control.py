from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import InvalidTransition, WorkflowNotFound
from tests.app import basic, failing
from tests.app.order import CHARGED, SHIPPED, order_saga
from tests.support.waiting import wait_for


def held_at_charge(site):
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    return run


def test_pausing_records_the_step_in_flight_and_starts_no_other(site):
    run = held_at_charge(site)
    site.queuety.pause_workflow(run)
    site.gates.release("charge")

    assert site.wait_for_status(run, state=CHARGED).status == "paused"
    site.wait_until_idle(run)
    assert not site.effects.of(run, "ship")
    site.queuety.resume_workflow(run)
    assert site.finish(run).state == SHIPPED
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


def test_pausing_and_resuming_during_a_step_duplicates_nothing(site):
    run = held_at_charge(site)
    for _ in range(3):
        site.queuety.pause_workflow(run)
        site.queuety.resume_workflow(run)
    site.gates.release("charge")

    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


@pytest.mark.all_databases
def test_a_retry_that_falls_due_during_a_pause_waits_for_the_resume(site):
    site.gates.hold("charge")
    site.faults.inject("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    site.queuety.pause_workflow(run)
    site.gates.release("charge")
    wait_for(lambda: any(event.error for event in site.queuety.workflow_timeline(run)))
    site.faults.mend()

    site.wait_until_idle(run)
    assert len(site.effects.of(run, "charge")) == 1
    site.queuety.resume_workflow(run)
    assert site.finish(run).status == "completed"
    assert [effect.attempt for effect in site.effects.of(run, "charge")] == [1, 2]


def test_a_paused_run_can_be_cancelled(site):
    run = held_at_charge(site)
    site.queuety.pause_workflow(run)
    site.gates.release("charge")
    site.wait_for_status(run, state=CHARGED)
    site.queuety.cancel_workflow(run)

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["reserve", "charge", "refund", "release", "apologise"]


@pytest.mark.all_databases
def test_retry_goes_on_from_the_failed_step_with_fresh_attempts_and_the_same_key(site):
    site.faults.inject("charge")
    run = site.finish(order_saga(site.queuety).dispatch()).workflow_id
    site.queuety.retry_workflow(run)
    assert site.finish(run).status == "failed"
    site.faults.mend()
    site.queuety.retry_workflow(run)
    status = site.finish(run)

    assert (status.status, status.error, status.state) == ("completed", None, SHIPPED)
    assert len(site.effects.of(run, "reserve")) == 1
    assert [effect.attempt for effect in site.effects.of(run, "charge")] == [1, 2, 3, 1, 2, 3, 1]
    assert len({effect.idempotency_key for effect in site.effects.of(run, "charge")}) == 1


@pytest.mark.all_databases
def test_a_running_handler_learns_that_it_was_cancelled(site):
    run = site.queuety.workflow("long").then(basic.run_until_cancelled).then(basic.look).dispatch()
    site.effects.wait_for(run, "run_until_cancelled")
    site.queuety.cancel_workflow(run)
    site.effects.wait_for(run, "run_until_cancelled", phase="finished")

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["run_until_cancelled"]


@pytest.mark.all_databases
def test_cancelling_does_not_wait_out_a_backoff(site):
    run = site.queuety.workflow("wait").then(failing.ask_to_wait).dispatch({"refusals": 1, "seconds": 3600})
    wait_for(lambda: any(event.error for event in site.queuety.workflow_timeline(run)))
    site.queuety.cancel_workflow(run)

    assert site.finish(run).status == "cancelled"


def test_queued_work_starts_neither_when_cancelled_nor_while_paused(private_site):
    site = private_site
    flow = site.queuety.workflow("queued").then(basic.look)
    cancelled, paused, resumed, untouched = (flow.dispatch() for _ in range(4))
    site.queuety.cancel_workflow(cancelled)
    site.queuety.pause_workflow(paused)
    site.queuety.pause_workflow(resumed)
    site.queuety.resume_workflow(resumed)
    site.start_worker("--concurrency=1")
    site.finish(resumed)
    site.finish(untouched)

    assert sorted(effect.workflow_id for effect in site.effects.all() if effect.phase == "started") == [
        resumed,
        untouched,
    ]
    site.queuety.resume_workflow(paused)
    assert site.finish(paused).status == "completed"
    assert [effect.attempt for effect in site.effects.of(paused)] == [1]


@pytest.mark.all_databases
def test_of_racing_cancels_one_wins(site):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order_saga(site.queuety).dispatch()).workflow_id
    with ThreadPoolExecutor(6) as pool:
        errors = [
            call.exception() for call in [pool.submit(site.queuety.cancel_workflow, run) for _ in range(6)]
        ]

    assert errors.count(None) == 1
    assert sum(isinstance(error, InvalidTransition) for error in errors) == 5
    site.finish(run)
    assert site.effects.names(run)[3:] == ["refund", "release", "apologise"]


def test_a_refused_operation_names_itself_and_the_status(site):
    queuety = site.queuety
    unserved = queuety.workflow("unserved").then(basic.look).on_queue("unserved")
    running, paused, cancelled = (unserved.dispatch() for _ in range(3))
    queuety.pause_workflow(paused)
    queuety.cancel_workflow(cancelled)
    completed = site.finish(queuety.workflow("done").then(basic.look).dispatch()).workflow_id
    site.faults.inject("reserve", permanent=True)
    failed = site.finish(order_saga(queuety).dispatch()).workflow_id

    for run, status, operations in [
        (running, "running", ["resume", "retry"]),
        (paused, "paused", ["pause", "retry"]),
        (failed, "failed", ["pause", "resume"]),
        (completed, "completed", ["pause", "resume", "retry", "cancel"]),
        (cancelled, "cancelled", ["pause", "resume", "retry", "cancel"]),
    ]:
        for operation in operations:
            with pytest.raises(InvalidTransition, match=f"{operation}.*{status}"):
                getattr(queuety, f"{operation}_workflow")(run)
        assert site.status(run).status == status


def test_every_call_names_an_unknown_id(site):
    queuety = site.queuety
    for call in (
        queuety.workflow_status,
        queuety.wait_until_finished,
        queuety.workflow_timeline,
        queuety.pause_workflow,
        queuety.resume_workflow,
        queuety.retry_workflow,
        queuety.cancel_workflow,
        queuety.retry_compensation,
    ):
        with pytest.raises(WorkflowNotFound, match="987654321"):
            call(987654321)
