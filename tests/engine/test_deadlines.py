import time
from contextlib import suppress

import pytest

from queuety_celery import DefinitionError, InvalidTransition
from tests.app import basic, looping, order
from tests.support.waiting import wait_for


def expire_when(site, flow, is_in_position, payload=None):
    """Return a run that got into position before its deadline failed it.

    On a busy machine the deadline can come first, and then a new run is given a longer one.
    """

    def position_or_failure(run):
        if is_in_position(run):
            return "in position"
        return site.status(run).status == "failed" and "too late"

    for seconds in (0.4, 1.5, 6, 24):
        run = flow.must_complete_within(seconds).dispatch(payload)
        if wait_for(lambda run=run: position_or_failure(run)) == "in position":
            assert "must_complete_within" in site.wait_for_status(run, status="failed").error
            return run
    raise AssertionError("no run got into position before its deadline")


def expire_during_charge(site, flow):
    site.gates.hold("charge")
    return expire_when(site, flow, lambda run: site.effects.of(run, "charge"))


def retry_until_completed(site, run):
    """The new deadline is as short as the first, so a busy machine may miss it too."""

    def has_completed():
        status = site.finish(run)
        if status.status == "failed":
            assert "must_complete_within" in status.error
            site.queuety.retry_workflow(run)
        return status.status == "completed" and status

    return wait_for(has_completed)


def ending_in_charge(queuety):
    return queuety.workflow("payment").then(order.reserve).then(order.charge)


def test_a_run_that_ends_in_time_does_not_call_on_deadline(site):
    flow = site.queuety.workflow("prompt").then(basic.look).on_deadline(order.apologise)
    status = site.finish(flow.must_complete_within(hours=1).dispatch())

    assert (status.status, status.compensation) == ("completed", None)
    assert site.effects.names(status.workflow_id) == ["look"]


@pytest.mark.all_databases
def test_a_sleeping_run_fails_at_its_deadline_and_calls_on_deadline_with_its_state(site):
    flow = site.queuety.workflow("asleep").delay(days=1).then(basic.look).on_deadline(order.apologise)
    earliest = time.time() + 0.2
    status = site.finish(flow.must_complete_within(0.2).dispatch({"order": 7}))

    assert (status.status, status.compensation) == ("failed", "completed")
    assert "must_complete_within" in status.error
    [hook] = site.effects.of(status.workflow_id)
    assert (hook.name, hook.details["state"]) == ("apologise", {"order": 7})
    assert hook.time >= earliest


def test_a_paused_run_fails_at_its_deadline(site):
    def pause(run):
        with suppress(InvalidTransition):
            site.queuety.pause_workflow(run)
            return True
        return False

    run = expire_when(site, site.queuety.workflow("paused").delay(days=1).on_deadline(order.apologise), pause)

    assert site.finish(run).status == "failed"
    assert site.effects.names(run) == ["apologise"]


def test_on_deadline_has_attempts_and_can_be_retried(site):
    site.faults.inject("apologise")
    flow = site.queuety.workflow("asleep").delay(days=1).on_deadline(order.apologise)
    run = flow.must_complete_within(0.05).dispatch()
    assert site.finish(run).compensation == "failed"
    site.faults.mend()
    site.queuety.retry_compensation(run)

    assert site.finish(run).compensation == "completed"
    assert [effect.attempt for effect in site.effects.of(run, "apologise")] == [1, 2, 3, 1]


def test_compensation_waits_for_the_step_in_flight_but_on_deadline_does_not(site):
    flow = order.order_saga(site.queuety).compensate_on_failure().on_deadline(basic.look)
    run = expire_during_charge(site, flow)
    site.effects.wait_for(run, "look", phase="finished")
    site.wait_until_idle(run, held=1)
    assert not site.effects.of(run, "release")
    site.gates.release("charge")
    status = site.finish(run)

    assert (status.status, status.compensation, status.state) == ("failed", "completed", order.RESERVED)
    assert [name for name in site.effects.names(run) if name != "look"] == [
        "reserve",
        "charge",
        "refund",
        "release",
    ]
    assert len(site.effects.of(run, "look")) == 1
    assert site.effects.wait_for(run, "refund").details["state"] == order.CHARGED
    with pytest.raises(InvalidTransition):
        site.queuety.retry_workflow(run)


def test_a_retry_does_not_rerun_a_step_that_finished_after_the_deadline(site):
    run = expire_during_charge(site, ending_in_charge(site.queuety))
    site.gates.release("charge")
    wait_for(lambda: any("payment" in (event.output or {}) for event in site.queuety.workflow_timeline(run)))
    assert site.status(run).state == order.RESERVED

    assert retry_until_completed(site, run).state == order.CHARGED
    assert site.effects.names(run) == ["reserve", "charge"]


def test_a_retry_does_not_rerun_a_step_that_is_still_in_flight(site):
    run = expire_during_charge(site, ending_in_charge(site.queuety))
    site.queuety.retry_workflow(run)
    site.gates.release("charge")

    assert retry_until_completed(site, run).state == order.CHARGED
    assert site.effects.names(run) == ["reserve", "charge"]


@pytest.mark.all_databases
def test_a_retry_starts_the_deadline_afresh(site):
    flow = site.queuety.workflow("asleep").delay(days=1).on_deadline(order.apologise)
    run = site.finish(flow.must_complete_within(0.2).dispatch()).workflow_id
    earliest = time.time() + 0.2
    site.queuety.retry_workflow(run)

    assert "must_complete_within" in site.finish(run).error
    _, second_hook = site.effects.of(run, "apologise")
    assert second_hook.time >= earliest


def test_a_delay_cut_short_by_the_deadline_is_not_early_after_retries(site):
    earliest = time.time() + 0.7
    run = site.queuety.workflow("asleep").delay(0.7).then(basic.look).must_complete_within(0.5).dispatch()
    assert site.finish(run).status == "failed"
    retry_until_completed(site, run)

    [woken] = site.effects.of(run, "look")
    assert woken.time >= earliest


def test_cancelling_after_a_deadline_inside_a_loop_undoes_every_pass(site):
    site.gates.hold("poll2")
    flow = site.queuety.workflow("polling").then(looping.poll, "poll").compensate_with(order.release)
    flow = flow.repeat_until("poll", "ready").on_cancel(order.apologise)
    run = expire_when(site, flow, lambda run: site.effects.of(run, "poll2"), {"needed": 9})
    site.queuety.cancel_workflow(run)
    site.gates.release("poll2")

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["poll1", "poll2", "release", "release", "apologise"]
    assert [effect.details["state"]["polls"] for effect in site.effects.of(run, "release")] == [2, 1]


@pytest.mark.parametrize("seconds", [0, -1, "5"])
def test_a_deadline_must_be_a_positive_length_of_time(offline_queuety, seconds):
    with pytest.raises(DefinitionError, match="must_complete_within"):
        offline_queuety.workflow("wrong").must_complete_within(seconds)
