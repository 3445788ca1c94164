import pytest

from queuety_celery import InvalidTransition, WorkflowNotFound
from tests.app import basic, order, streaming

WAITING = "waiting_for_signal"


@pytest.fixture
def flow(site):
    return site.queuety.workflow("gated")


@pytest.mark.parametrize(
    ("gate", "answer", "mode", "signals"),
    [
        ("approval", "approve_workflow", "all", ["approval"]),
        ("input", "submit_workflow_input", "all", ["input"]),
        ("decision", "approve_workflow", "any", ["approved", "rejected"]),
    ],
)
def test_a_gate_shows_what_it_waits_for_and_takes_its_answer(site, flow, gate, answer, mode, signals):
    run = getattr(flow, f"wait_for_{gate}")().dispatch()
    status = site.status(run)
    assert (status.status, status.wait_type, status.wait_mode) == (WAITING, "signal", mode)
    assert status.waiting_for == signals
    assert (status.wait_details["gate"], status.wait_details["result_key"]) == (gate, gate)
    data = {"by": "editor"}
    getattr(site.queuety, answer)(run, data)

    decision = {"outcome": "approved", "signal": "approved", "data": data}
    assert site.finish(run).state == {gate: decision if gate == "decision" else data}


def test_rejecting_an_approval_fails_the_run_and_compensates(site, flow):
    flow = flow.then(order.reserve).compensate_with(order.release).wait_for_approval(name="review")
    run = flow.then(order.ship).compensate_on_failure().dispatch()
    site.queuety.reject_workflow(run, {"reason": "too dear"})
    status = site.finish(run)

    assert (status.status, status.compensation) == ("failed", "completed")
    assert "'review' was rejected" in status.error
    assert "too dear" in status.error
    assert site.effects.names(run) == ["reserve", "release"]


def test_a_rejected_run_that_is_retried_asks_again(site, flow):
    run = flow.wait_for_approval().dispatch()
    site.queuety.reject_workflow(run)
    site.queuety.retry_workflow(run)
    assert site.status(run).status == WAITING
    site.queuety.approve_workflow(run)

    assert site.finish(run).state == {"approval": {}}


@pytest.mark.parametrize(
    ("answer", "outcome", "signal"),
    [("approve_workflow", "approved", "yes"), ("reject_workflow", "rejected", "no")],
)
def test_a_decision_goes_on_with_either_outcome(site, flow, answer, outcome, signal):
    flow = flow.wait_for_decision("yes", "no", "verdict")
    answered, signalled = flow.dispatch(), flow.dispatch()
    getattr(site.queuety, answer)(answered, "why")
    site.queuety.signal(signalled, signal, "why")

    for run in (answered, signalled):
        assert site.finish(run).state == {"verdict": {"outcome": outcome, "signal": signal, "data": "why"}}


def test_early_answers_go_to_the_gate_that_they_name(site, flow):
    flow = flow.wait_for_signal("start").wait_for_input("address").wait_for_approval("manager", "manager")
    run = flow.wait_for_approval("director", "director").dispatch()
    site.queuety.approve_workflow(run, 2, signal_name="director")
    site.queuety.approve_workflow(run, 1, gate="2")
    site.queuety.submit_workflow_input(run, "Main Street")
    site.queuety.signal(run, "start")

    assert site.finish(run).state == {"input": "Main Street", "manager": 1, "director": 2}


def test_an_answer_is_refused_by_a_gate_already_passed(site, flow):
    run = flow.wait_for_approval("manager", "manager").wait_for_approval("director", "director").dispatch()
    site.queuety.approve_workflow(run, 1, gate="0")
    with pytest.raises(InvalidTransition, match="past it"):
        site.queuety.approve_workflow(run, 2, gate="0")
    site.queuety.approve_workflow(run, 2, gate="1")

    assert site.finish(run).state == {"manager": 1, "director": 2}


def test_an_answer_without_data_carries_what_the_gate_expects(site, flow):
    options = {"match_payload": {"role": "cfo"}, "correlation_key": "order"}
    flow = flow.wait_for_approval(**options).wait_for_input(**options).wait_for_decision(**options)
    run = flow.dispatch({"order": 7})
    with pytest.raises(InvalidTransition, match="must match"):
        site.queuety.approve_workflow(run, {"role": "intern", "order": 7}, gate="0")
    assert site.status(run).current_step == 0
    site.queuety.approve_workflow(run, gate="0")
    site.queuety.submit_workflow_input(run)
    site.queuety.reject_workflow(run, gate="2")
    state = site.finish(run).state

    assert state["approval"] == state["input"] == state["decision"]["data"] == {"role": "cfo", "order": 7}


def test_an_early_answer_that_cannot_be_correlated_yet_is_refused(site, flow):
    run = flow.wait_for_signal("placed").wait_for_approval(correlation_key="order").dispatch()
    with pytest.raises(InvalidTransition, match="'order'"):
        site.queuety.approve_workflow(run)
    site.queuety.approve_workflow(run, {"order": 7})
    site.queuety.signal(run, "placed", {"order": 7})

    assert site.finish(run).state == {"order": 7, "approval": {"order": 7}}


@pytest.mark.parametrize("gate", ["approval", "input", "decision"])
def test_an_unanswered_gate_times_out(site, flow, gate):
    flow = getattr(flow, f"wait_for_{gate}")(timeout=0.05, on_timeout="escalate")
    run = flow.then(order.ship).then(basic.increment, "escalate").dispatch()

    assert site.finish(run).state == {"count": 1}


@pytest.mark.parametrize("method", ["approve_workflow", "reject_workflow", "submit_workflow_input"])
def test_an_answer_needs_a_live_run_with_such_a_gate(site, flow, method):
    answer = getattr(site.queuety, method)
    run = flow.wait_for_signal("paid").dispatch()

    with pytest.raises(WorkflowNotFound):
        answer(987654321)
    with pytest.raises(InvalidTransition, match="no gate"):
        answer(run)
    site.queuety.cancel_workflow(run)
    with pytest.raises(InvalidTransition, match="cancelled"):
        answer(run)


def test_a_parked_run_finishes_the_version_it_was_dispatched_with(site, flow):
    gate = flow.then(order.reserve).wait_for_approval()
    site.queuety.register_workflow(gate.then(order.ship).version("1"))
    old = site.queuety.run_workflow("gated")
    site.wait_for_status(old, status=WAITING)
    site.queuety.register_workflow(gate.then(order.charge).then(order.ship).version("2"))
    new = site.queuety.run_workflow("gated")
    for run in (old, new):
        site.queuety.approve_workflow(run)

    assert [site.finish(run).definition_version for run in (old, new)] == ["1", "2"]
    assert site.effects.names(old) == ["reserve", "ship"]
    assert site.effects.names(new) == ["reserve", "charge", "ship"]


def test_a_review_loop_rejected_once_and_then_approved_makes_two_drafts(site, flow):
    flow = flow.then(streaming.draft, "draft").wait_for_decision()
    run = flow.repeat_until("draft", condition=streaming.is_approved, max_iterations=5).dispatch()
    gate = site.wait_for_status(run, status=WAITING).wait_details["gate_id"]
    site.queuety.reject_workflow(run, {"note": "shorter"}, gate=gate)
    site.effects.wait_for(run, "draft", count=2)
    assert site.wait_for_status(run, status=WAITING).state["drafts"] == 2
    site.queuety.approve_workflow(run, gate=site.status(run).wait_details["gate_id"])

    assert site.finish(run).status == "completed"
    _, second = site.effects.of(run, "draft")
    assert second.details["state"]["decision"]["data"] == {"note": "shorter"}
