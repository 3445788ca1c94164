import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from queuety_celery import DefinitionError, WaitMode
from tests.app import basic, nesting

RACES = 30


def targets(site, count):
    """Runs that complete when approved, with the approval's data in their state, and fail when rejected."""
    flow = site.queuety.workflow("target").wait_for_approval(result_key=None)
    return [flow.dispatch() for _ in range(count)]


def waiter(site):
    return site.queuety.workflow("waiter")


def assert_keeps_waiting(site, run, awaited):
    site.wait_until_idle(run, *awaited)
    assert site.status(run).status == "waiting_for_workflows"


def test_one_run_is_awaited_by_its_id_or_by_a_state_key(site):
    [target] = targets(site, 1)
    by_id = waiter(site).wait_for_workflow(target, "result").dispatch()
    by_key = waiter(site).wait_for_workflow("other").dispatch({"other": target})
    site.queuety.approve_workflow(target, {"answer": "long " * 500})

    assert site.finish(by_id).state == {"result": {"answer": "long " * 500}}
    assert site.finish(by_key).state == {"other": target, "answer": "long " * 500}


def test_a_completed_run_counts_and_the_plural_form_always_stores_by_id(site):
    [target] = targets(site, 1)
    site.queuety.approve_workflow(target, {"answer": 42})
    site.finish(target)
    run = waiter(site).wait_for_workflows([target, target], result_key="results").dispatch()

    assert site.finish(run).state == {"results": {str(target): {"answer": 42}}}


@pytest.mark.all_databases
def test_all_shows_what_remains_and_merges_in_the_order_given(site):
    older, newer = targets(site, 2)
    run = waiter(site).wait_for_workflows([newer, older], overwrite=True).dispatch()
    site.queuety.approve_workflow(older, {"winner": "older", "a": 1})
    site.finish(older)
    assert_keeps_waiting(site, run, [older, newer])
    status = site.status(run)
    site.queuety.approve_workflow(newer, {"winner": "newer", "b": 2})

    assert (status.wait_type, status.wait_mode) == ("workflow", "all")
    assert status.waiting_for == [str(newer), str(older)]
    assert (status.wait_details["matched"], status.wait_details["remaining"]) == ([str(older)], [str(newer)])
    assert site.finish(run).state == {"winner": "older", "a": 1, "b": 2}


@pytest.mark.parametrize(("mode", "quorum"), [(WaitMode.ANY, None), ("quorum", 2)])
def test_any_and_quorum_outlast_a_failure_and_leave_the_rest_running(site, mode, quorum):
    failing, spare, *winners = ids = targets(site, 2 + (quorum or 1))
    run = waiter(site).wait_for_workflows("ids", mode, "results", quorum=quorum).dispatch({"ids": ids})
    site.queuety.reject_workflow(failing)
    for winner in winners:
        assert_keeps_waiting(site, run, ids)
        site.queuety.approve_workflow(winner, {"id": winner})

    assert site.finish(run).state["results"] == {str(winner): {"id": winner} for winner in winners}
    assert site.status(spare).status == "waiting_for_signal"


@pytest.mark.parametrize(("mode", "quorum", "losses"), [("all", None, 1), ("quorum", 2, 2), ("any", None, 3)])
def test_a_wait_fails_as_soon_as_its_mode_is_out_of_reach(site, mode, quorum, losses):
    ids = targets(site, 3)
    run = waiter(site).wait_for_workflows(ids, mode, quorum=quorum).dispatch()
    for target in ids[:losses]:
        assert site.status(run).status == "waiting_for_workflows"
        site.queuety.cancel_workflow(target)
    status = site.finish(run)

    assert status.status == "failed"
    assert f"workflow {ids[0]} was cancelled" in status.error


def test_a_quorum_larger_than_the_list_fails_at_the_start(site):
    run = waiter(site).wait_for_workflows("ids", "quorum", quorum=2).dispatch({"ids": targets(site, 1)})

    assert "needs 2 of 1" in site.finish(run).error


def test_a_run_that_failed_and_was_retried_still_counts(site):
    site.faults.inject("flaky", permanent=True)
    flaky = site.queuety.workflow("target").then(nesting.work_on_item).dispatch({"item": "flaky"})
    site.finish(flaky)
    run = waiter(site).wait_for_workflows([flaky, *targets(site, 1)], "any").dispatch()
    site.faults.mend()
    site.queuety.retry_workflow(flaky)

    assert site.finish(run).state == {"item": "flaky", "last": "flaky", "flaky": "done"}


@pytest.mark.all_databases
def test_an_unknown_id_fails_the_wait_even_if_another_would_do(site):
    run = waiter(site).wait_for_workflows([*targets(site, 1), 987_654_321], "any").dispatch()

    assert "workflow 987654321, which does not exist" in site.finish(run).error


def test_a_run_cannot_wait_for_itself(site):
    run = waiter(site).wait_for_signal("id").wait_for_workflow("id").dispatch()
    site.queuety.signal(run, "id", {"id": run})

    assert f"workflow {run}, which is this run itself" in site.finish(run).error


def test_a_child_cannot_wait_for_the_parent_that_waits_for_it(site):
    child = waiter(site).wait_for_workflow("id")
    run = site.queuety.workflow("parent").wait_for_signal("id").run_workflow("child", child).dispatch()
    site.queuety.signal(run, "id", {"id": run})

    assert "neither could ever end" in site.finish(run).error


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    "payload", [{}, {"id": None}, {"id": True}, {"id": "seven"}, {"id": [1]}, {"id": 2**70}]
)
def test_a_state_key_without_an_id_fails_the_run(site, payload):
    error = site.finish(waiter(site).wait_for_workflow("id").dispatch(payload)).error

    assert "state['id']" in error
    assert "a workflow id" in error


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"workflows": [0]}, "ids"),
        ({"workflows": [1], "mode": "most"}, "mode"),
        ({"workflows": [1], "mode": "quorum"}, "quorum"),
        ({"workflows": [1], "quorum": 1}, "no effect"),
        ({"workflows": [1], "on_timeout": "late"}, "no timeout"),
    ],
)
def test_a_wrong_wait_is_refused(offline_queuety, arguments, problem):
    with pytest.raises(DefinitionError, match=problem):
        offline_queuety.workflow("waiter").wait_for_workflows(**arguments)


def test_a_timeout_goes_to_its_step_or_fails_the_run(site):
    [target] = targets(site, 1)
    failing = waiter(site).wait_for_workflow(target, timeout=0.05).dispatch()
    flow = waiter(site).wait_for_workflow(target, timeout=0.05, on_timeout="late")
    jumping = flow.then(basic.increment).then(basic.look, "late").dispatch()

    assert "timed out" in site.finish(failing).error
    assert site.finish(jumping).status == "completed"
    assert site.effects.names(jumping) == ["look"]


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("approve_workflow", "completed"), ("reject_workflow", "failed"), ("cancel_workflow", "failed")],
)
@pytest.mark.slow_on_mysql
def test_a_run_that_ends_while_its_waiter_arrives_wakes_it(site, ending, outcome):
    flow, start, runs = waiter(site).wait_for_workflow("id"), Barrier(2), []

    def after(lag, call, argument):
        start.wait()
        time.sleep(max(lag, 0))
        return call(argument)

    with ThreadPoolExecutor(2) as pool:
        for race, target in enumerate(targets(site, RACES)):
            # Sweeps the ending across the waiter's transaction.
            lag = (race - RACES / 2) * 0.0004
            ended = pool.submit(after, lag, getattr(site.queuety, ending), target)
            runs.append(pool.submit(after, -lag, flow.dispatch, {"id": target}).result())
            ended.result()

    assert {site.finish(run).status for run in runs} == {outcome}


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow_on_mysql
def test_a_run_that_passes_its_deadline_while_waiters_arrive_wakes_them_all(site):
    doomed = site.queuety.workflow("target").wait_for_signal("never").must_complete_within(0.02)
    flow = waiter(site).wait_for_workflow("id")
    for _ in range(8):
        target = doomed.dispatch()
        runs = [flow.dispatch({"id": target})]
        while len(runs) < 20 and site.status(target).status != "failed":
            runs.append(flow.dispatch({"id": target}))

        assert all("DeadlineExceeded" in site.finish(run).error for run in runs)
