import pytest

from queuety_celery import InvalidPayload
from tests.app import basic, looping, order


def routed(queuety):
    flow = queuety.workflow("routed").then(order.reserve, "reserve").compensate_with(order.release)
    flow = flow.then(looping.route, "route").then(order.charge, "charge").compensate_with(order.refund)
    return flow.then(order.ship, "ship")


def test_next_step_skips_ahead_and_stays_out_of_the_state(site):
    status = site.finish(routed(site.queuety).dispatch({"route": ["ship"]}))

    assert status.state == {"route": [], "reservation": "R-1", "parcel": "S-1", "stage": "shipped"}
    assert site.effects.names(status.workflow_id) == ["reserve", "route", "ship"]


def test_end_completes_the_run_with_the_steps_output(site):
    status = site.finish(routed(site.queuety).dispatch({"route": [None]}))

    assert (status.status, status.current_step) == ("completed", 4)
    assert status.state == {"route": [], **order.RESERVED}
    assert site.effects.names(status.workflow_id) == ["reserve", "route"]


def test_a_step_can_go_back_or_to_itself_with_a_new_idempotency_key(site):
    run = site.finish(routed(site.queuety).dispatch({"route": ["route", "reserve", None]})).workflow_id

    assert site.effects.names(run) == ["reserve", "route", "route", "reserve", "route"]
    assert len({effect.idempotency_key for effect in site.effects.of(run)}) == 5


def test_an_unknown_step_name_fails_the_run_at_once_and_lists_the_known_ones(site):
    status = site.finish(routed(site.queuety).dispatch({"route": ["shipp"]}))

    assert status.status == "failed"
    assert "'shipp'" in status.error
    assert "reserve, route, charge, ship" in status.error
    assert site.effects.names(status.workflow_id) == ["reserve", "route"]


def test_a_skipped_step_is_not_compensated(site):
    site.faults.inject("ship", permanent=True)
    run = routed(site.queuety).compensate_on_failure().dispatch({"route": ["ship"]})

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["reserve", "route", "ship", "release"]


def test_a_jump_made_during_a_pause_is_taken_on_resume(site):
    site.gates.hold("route")
    run = routed(site.queuety).dispatch({"route": ["ship"]})
    site.effects.wait_for(run, "route")
    site.queuety.pause_workflow(run)
    site.gates.release("route")
    assert site.wait_for_status(run, current_step_name="ship").status == "paused"
    site.queuety.resume_workflow(run)

    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["reserve", "route", "ship"]


def test_end_from_a_step_in_flight_does_not_complete_a_cancelled_run(site):
    site.gates.hold("route")
    run = routed(site.queuety).dispatch({"route": [None]})
    site.effects.wait_for(run, "route")
    site.queuety.cancel_workflow(run)
    site.gates.release("route")

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["reserve", "route", "release"]


def test_a_payload_cannot_choose_the_next_step(site):
    flow = site.queuety.workflow("straight").then(basic.do_nothing).then(basic.increment)
    with pytest.raises(InvalidPayload, match="_next_step"):
        flow.then(basic.look, "last").dispatch({"_next_step": "last"})
