"""What ``explain_workflow`` says of the run itself. The test kit plays the relay and the worker."""

from dataclasses import FrozenInstanceError

import pytest

from queuety_celery import Explanation, InvalidTransition, PermanentError, WorkflowNotFound
from tests.support.desk import overrun


@pytest.fixture
def explain(desk):
    return desk.queuety.explain_workflow


@pytest.fixture
def flow(desk):
    return desk.queuety.workflow("explained")


def test_a_run_from_its_dispatch_to_its_end(desk, explain):
    seen = []
    run = desk.flow("a").delay(hours=1, name="rest").dispatch()
    desk.during("a", lambda run: seen.append(explain(run)))
    assert explain(run).cause == "queued"
    desk.drain()
    assert (seen[0].cause, "test-kit" in seen[0].message) == ("running", True)
    assert explain(run).cause == "sleeping"
    assert f"{desk.status(run).wait_details['until']:%Y-%m-%d %H:%M:%S} UTC" in explain(run).message
    desk.queuety.pause_workflow(run)
    assert explain(run).cause == "paused"
    desk.queuety.resume_workflow(run)
    desk.finish(run)

    assert explain(run) == Explanation("completed", "The run has completed.", ())
    with pytest.raises(FrozenInstanceError):
        explain(run).cause = "failed"
    for unknown in (run + 1, "1", None):
        with pytest.raises(WorkflowNotFound):
            explain(unknown)


def test_a_back_off_and_a_missing_handler(desk, explain, flow):
    desk.queuety.handler(name="flaky", backoff=[60])(lambda state: 1 / 0)
    flaky, missing = desk.settled(flow.then("flaky")), desk.settled(flow.then("shop.new"))

    assert explain(flaky).cause == "backing_off"
    assert "ZeroDivisionError: division by zero. Attempt 2 is due at" in explain(flaky).message
    assert (explain(missing).cause, "“shop.new”" in explain(missing).message) == ("handler_missing", True)


def test_a_misspelt_signal_is_named_beside_the_right_one(desk, explain, flow):
    run = desk.settled(flow.wait_for_signal("paid", correlation_key="order", timeout=60), {"order": 7})
    assert "was sent" not in explain(run).message
    desk.queuety.signal(run, "payed", {"order": 7})

    assert explain(run).cause == "signal"
    assert "waits for the signal “paid”" in explain(run).message
    assert "It was sent “payed”, which this step does not wait for." in explain(run).message
    desk.queuety.signal(run, "paid", {"order": 8})
    assert 'must contain {"order": 7}' in explain(run).message
    assert "It was sent “paid” with other data." in explain(run).message
    desk.finish(run)
    assert (explain(run).cause, "“payed”" in explain(run).message) == ("failed", True)


def test_a_message_stays_short_whatever_the_run_holds(desk, explain, flow):
    run = desk.settled(flow.wait_for_signal("paid", correlation_key="order"), {"order": "x" * 100_000})
    for number in range(60):
        desk.queuety.signal(run, f"other{number}")
    failing = desk.flow("a")
    desk.fail("a", ValueError("long\n" * 5000))

    assert len(explain(run).message) < 500
    assert len(explain(desk.settled(failing)).message) < 500


@pytest.mark.parametrize("in_child", [False, True])
def test_a_failed_compensation_is_what_failed(desk, explain, flow, in_child):
    saga = flow.then(desk.step("charge"), "charge").compensate_with(desk.step("refund")).wait_for_approval()
    desk.fail("refund", PermanentError("the card is closed"))
    run = desk.settled(flow.run_workflow("pay", saga) if in_child else saga)
    desk.queuety.cancel_workflow(run)
    assert (explain(run).cause, "“refund”" in explain(run).message) == ("compensating", True)
    desk.finish(run)

    assert (explain(run).cause, explain(run).actions) == (
        "compensation_failed",
        ("retry_compensation", "dismiss_compensation"),
    )
    assert "The compensation “refund” failed: PermanentError: the card is closed." in explain(run).message
    assert "charge" not in explain(run).message


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("partial", [False, True])
def test_a_step_that_timed_out_may_have_had_its_effect(desk, explain, flow, partial, in_child):
    desk.queuety.handler(name="charge", timeout=0.01, max_attempts=1)(lambda state: overrun(0.02))
    saga = flow.then("charge", "charge").compensate_with(desk.step("refund"), partial=partial)
    run = desk.settled(flow.run_workflow("pay", saga) if in_child else saga)
    warning = "Step “charge” timed out, so its effect may have happened and was not undone."

    assert explain(run).cause == "failed"
    assert "may have happened" in explain(run).message
    assert (warning in explain(run).message) is not partial
    desk.cancel(run)
    assert explain(run).cause == "cancelled"
    assert (warning in explain(run).message) is not partial
    assert bool(desk.keys("refund")) is partial


def test_an_earlier_attempts_time_out_counts_but_not_an_earlier_visits(desk, explain, flow):
    outcomes = []

    @desk.queuety.handler(name="charge", timeout=0.2, max_attempts=2, backoff=[0])
    def charge(state):
        return outcomes.pop(0)()

    def hang():
        overrun(0.25)

    def refuse():
        raise PermanentError("declined")

    outcomes[:] = [hang, refuse]
    assert "may have happened" in explain(desk.settled(flow.then("charge", "charge"))).message
    outcomes[:] = [hang, lambda: {"_next_step": "charge"}, refuse]
    message = explain(desk.settled(flow.then("charge", "charge"))).message
    assert message == "The run failed at step “charge”: PermanentError: declined."


def test_a_parent_has_its_childs_cause_and_its_own_actions(desk, explain, flow):
    run = desk.settled(flow.run_workflow("outer", flow.run_workflow("inner", flow.wait_for_approval())))
    innermost = desk.queuety.list_workflows()[0].workflow_id
    waiter = desk.settled(flow.wait_for_workflows([run]))

    assert (explain(run).cause, explain(run).actions) == ("signal", ("pause_workflow", "cancel_workflow"))
    assert explain(run).message == f"This comes from its child, run {innermost}. {explain(innermost).message}"
    assert (explain(waiter).cause, f"run {run} is" in explain(waiter).message) == ("workflows", True)
    desk.queuety.approve_workflow(innermost)
    assert explain(run).cause == "queued"


def test_a_fan_out_is_explained_by_its_branches(desk, explain, flow):
    desk.queuety.handler(name="divide", backoff=[60])(lambda state, item, index: 1 / item)
    run = desk.settled(flow.for_each("items", "divide", name="each"), {"items": [1] * 5 + [0] * 20})

    assert explain(run).cause == "backing_off"
    assert "of step “each” failed: ZeroDivisionError" in explain(run).message


def failed(desk, flow):
    desk.fail(desk.step("broken"))
    return desk.settled(flow.then("broken"))


def parent_of_a_child_that_is_not_undone(desk, flow):
    desk.fail(desk.step("broken"))
    child = flow.then(desk.step("a")).compensate_with("broken").then("broken").compensate_on_failure()
    return desk.settled(flow.run_workflow("child", child))


def child_that_its_parent_has_left(desk, flow):
    desk.fail(desk.step("broken"))
    parent = desk.settled(desk.flow("a").run_workflow("child", flow.then("broken")))
    desk.queuety.rewind_workflow(parent, "a")
    return parent + 1


STOP = {"pause_workflow", "cancel_workflow"}


@pytest.mark.parametrize(
    ("make", "actions"),
    [
        (lambda desk, flow: desk.settled(flow.wait_for_signal("paid")), {"signal", *STOP}),
        (lambda desk, flow: desk.settled(flow.wait_for_input()), {"submit_workflow_input", "signal", *STOP}),
        (
            lambda desk, flow: desk.settled(flow.wait_for_approval()),
            {"approve_workflow", "reject_workflow", "signal", *STOP},
        ),
        (failed, {"retry_workflow", "cancel_workflow"}),
        (lambda desk, flow: failed(desk, flow.compensate_on_failure()), set()),
        (parent_of_a_child_that_is_not_undone, {"cancel_workflow"}),
        (child_that_its_parent_has_left, {"cancel_workflow"}),
    ],
)
def test_every_action_is_accepted_and_a_retry_is_left_out_only_if_refused(desk, explain, flow, make, actions):
    run = make(desk, flow)
    assert set(explain(run).actions) == actions
    if "retry_workflow" not in actions:
        with pytest.raises(InvalidTransition):
            desk.queuety.retry_workflow(run)
    for action in actions:
        getattr(desk.queuety, action)(make(desk, flow), *["paid"] * (action == "signal"))
