"""Whose fault an error is, and what follows from that."""

import logging

import pytest

from tests.app import basic, unruly
from tests.support.config import LEASE_SECONDS
from tests.support.refusals import failed_attempts
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("how", "error"), [("exit", "SystemExit"), ("cancel", "CancelledError")])
@pytest.mark.parametrize("kind", ["step", "branch"])
def test_an_error_that_is_no_exception_is_recorded_as_itself(site, how, error, kind):
    flow = site.queuety.workflow("leaving")
    flow = flow.then(unruly.leave) if kind == "step" else flow.for_each("items", unruly.leave)
    ended = site.finish(flow.dispatch({"how": how, "items": [1]}))

    assert ended.error.startswith(f"{error}: no licence")
    (failure,) = [event for event in site.queuety.workflow_timeline(ended.workflow_id) if event.traceback]
    assert "in leave" in failure.traceback


def test_a_condition_whose_result_has_no_truth_value_fails_with_that_error(site):
    flow = site.queuety.workflow("unsure").then(basic.increment, "count")
    ended = site.finish(flow.repeat_until("count", condition=unruly.be_ambiguous).dispatch())

    assert ended.error == "ValueError: no licence"


@pytest.mark.parametrize("how", ["exit", "return"])
def test_the_lease_outlives_a_child_that_the_handler_forked(site, how):
    site.gates.hold("after_the_child")
    run = site.queuety.workflow("forking").then(unruly.fork_a_child).dispatch({"how": how})
    site.effects.wait_for(run, "after_the_child")
    (claimed,) = site.jobs(run)
    wait_for(
        lambda: site.jobs(run)[0].check_at > claimed.check_at + LEASE_SECONDS * 250_000, what="a renewal"
    )
    site.gates.release("after_the_child")

    assert site.finish(run).state["from"] == "parent"
    assert failed_attempts(site, run) == []


def half_deployed(desk, fault):
    flow = desk.flow("charge", undoable=True).compensate_on_failure()
    if fault == "unknown step":
        return flow.then(desk.step("route", {"_next_step": "added_later"}))
    return flow.then("absent") if fault == "missing handler" else flow.parallel(["absent"])


@pytest.mark.parametrize("fault", ["unknown step", "missing handler", "missing branch"])
@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("remedy", ["retry", "cancel"])
def test_a_fault_of_the_deployed_code_undoes_nothing(desk, fault, in_child, remedy):
    flow = half_deployed(desk, fault)
    if in_child:
        flow = desk.flow("reserve", undoable=True).run_workflow("child", flow).compensate_on_failure()
    ended = desk.run(flow)
    run = ended.workflow_id

    assert (ended.status, ended.compensation) == ("failed", None)
    assert not [call for call in desk.calls if call.name.startswith("undo")]
    if remedy == "cancel":
        assert desk.cancel(run).compensation == "completed"
        undone = [call.name for call in desk.calls if call.name.startswith("undo")]
        assert undone == ["undo_charge", "undo_reserve"][: 1 + in_child]
    else:
        desk.replace("route", lambda state: None) if fault == "unknown step" else desk.step("absent")
        desk.queuety.retry_workflow(run)
        assert desk.finish(run).status == "completed"


def rejected(desk, flow):
    run = flow.wait_for_approval().dispatch()
    desk.queuety.reject_workflow(run)
    return run


FAILURES = {
    "WaitTimeout": lambda desk, flow: flow.wait_for_signal("never", timeout=5).dispatch(),
    "DeadlineExceeded": lambda desk, flow: flow.delay(60).must_complete_within(5).dispatch(),
    "BudgetExceeded": lambda desk, flow: desk.flow("a", "b", after=flow).max_transitions(1).dispatch(),
    "ChildFailed": lambda desk, flow: flow.run_workflow("child", flow.delay(until_key="absent")).dispatch(),
    "Rejected": rejected,
    "InvalidState": lambda desk, flow: flow.for_each("absent", desk.step("a")).dispatch(),
    "ZeroDivisionError": lambda desk, flow: flow.then(desk.step("a", lambda state: 1 / 0)).dispatch(),
}


def errors_about(caplog, run):
    return [line for line in caplog.records if line.levelno == logging.ERROR and line.workflow_id == run]


@pytest.mark.parametrize("error", FAILURES)
def test_every_failed_run_gets_one_error_line(desk, caplog, error):
    run = FAILURES[error](desk, desk.queuety.workflow("shop"))
    ended = desk.finish(run)

    (line,) = errors_about(caplog, run)
    assert error in line.getMessage()
    assert line.step_name == ended.current_step_name


def test_a_failed_compensation_gets_one_error_line(desk, caplog):
    run = desk.settled(desk.flow("charge", undoable=True).delay(60))
    desk.fail("undo_charge")
    desk.cancel(run)

    (line,) = errors_about(caplog, run)
    assert "undo_charge" in line.getMessage()
