"""An answer belongs to one visit to one gate."""

import pytest

from queuety_celery import DefinitionError, InvalidTransition


def two_gates(desk):
    return (
        desk.flow("draft")
        .wait_for_approval(name="manager")
        .wait_for_approval(name="director")
        .then(desk.step("pay"))
    )


def test_with_two_gates_an_answer_must_say_which(desk):
    run = desk.settled(two_gates(desk))

    with pytest.raises(InvalidTransition, match=r"several gates.*'manager', 'director'.*gate="):
        desk.queuety.approve_workflow(run)
    desk.queuety.approve_workflow(run, gate="manager")
    with pytest.raises(InvalidTransition, match="the run is past it"):
        desk.queuety.approve_workflow(run, gate="manager")

    assert desk.finish(run).current_step_name == "director"


def test_an_early_answer_waits_for_its_own_gate(desk):
    run = two_gates(desk).dispatch()
    desk.queuety.approve_workflow(run, {"by": "director"}, gate="director")
    with pytest.raises(InvalidTransition, match="answered already"):
        desk.queuety.reject_workflow(run, gate="director")
    assert desk.finish(run).current_step_name == "manager"

    desk.queuety.approve_workflow(run, gate="manager")

    assert desk.finish(run).state["approval"] == {"by": "director"}


@pytest.mark.parametrize("gate", ["wait_for_approval", "wait_for_decision"])
def test_a_rejection_after_the_gate_is_refused(desk, gate):
    run = desk.settled(getattr(desk.flow(), gate)().delay(60).then(desk.step("pay")))
    desk.queuety.approve_workflow(run, signal_id="click")
    desk.queuety.approve_workflow(run, signal_id="click")

    with pytest.raises(InvalidTransition, match="the run is past it"):
        desk.queuety.reject_workflow(run)

    assert len(desk.queuety.workflow_signals(run)) == 1


def test_a_gate_in_a_loop_takes_only_its_id(desk):
    run = desk.settled(desk.flow().wait_for_approval(name="review").repeat_until("review", "done"))
    for gate in (None, "review"):
        with pytest.raises(InvalidTransition, match=r"in a loop.*gate_id"):
            desk.queuety.approve_workflow(run, gate=gate)

    desk.queuety.approve_workflow(run, gate=desk.status(run).wait_details["gate_id"])

    assert desk.finish(run).budget["transitions"] == 2


def test_a_loop_that_only_a_handler_makes_is_one_too(desk):
    run = desk.settled(
        desk.flow().wait_for_approval(name="review").then(desk.step("again", {"_next_step": "review"}))
    )
    desk.queuety.approve_workflow(run)
    desk.drain()

    with pytest.raises(InvalidTransition, match="in a loop"):
        desk.queuety.approve_workflow(run)


def test_a_rewind_opens_the_gates_again_and_drops_their_answers(desk):
    run = desk.settled(two_gates(desk))
    desk.queuety.approve_workflow(run, gate="manager")
    desk.queuety.pause_workflow(run)
    desk.queuety.approve_workflow(run, gate="director")

    desk.queuety.rewind_workflow(run, "draft")
    desk.queuety.resume_workflow(run)
    desk.queuety.approve_workflow(run, gate="manager")

    assert desk.finish(run).current_step_name == "director"
    assert "signal_discarded" in [event.kind for event in desk.queuety.workflow_timeline(run)]


def test_a_rejected_run_takes_no_approval_until_it_is_retried(desk):
    run = desk.settled(desk.flow().wait_for_approval())
    desk.queuety.reject_workflow(run)
    with pytest.raises(InvalidTransition, match="answered already"):
        desk.queuety.approve_workflow(run)

    desk.queuety.retry_workflow(run)
    desk.queuety.approve_workflow(run)

    assert desk.finish(run).status == "completed"


def test_an_early_rejection_outlasts_a_change_of_the_state_and_an_upgrade(desk):
    def flow(gate):
        start = desk.flow().wait_for_signal("go", name="go").then(desk.step("renumber", {"order": 2}))
        return start.wait_for_approval(name=gate, correlation_key="order")

    run = desk.settled(flow("manager"), {"order": 1})
    desk.queuety.reject_workflow(run)

    with pytest.raises(DefinitionError, match="has been rejected"):
        desk.queuety.upgrade_workflow(run, flow("boss"))
    desk.queuety.signal(run, "go")
    assert desk.finish(run).error.startswith("Rejected")
