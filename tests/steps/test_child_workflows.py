import pytest

from queuety_celery import DefinitionError, InvalidTransition
from tests.app import basic, order
from tests.app.order import CHARGED, RESERVED, SHIPPED


def payment(queuety):
    return queuety.workflow("payment").then(order.charge).compensate_with(order.refund)


def gated_payment(queuety):
    return payment(queuety).wait_for_signal("go")


def parent_of(queuety, child):
    flow = queuety.workflow("parent").then(order.reserve).compensate_with(order.release)
    return flow.run_workflow("child", child)


def children_of(site, run):
    newest_first = site.queuety.list_workflows()
    return [one.workflow_id for one in reversed(newest_first) if one.parent_workflow_id == run]


def child_of(site, run, **expected):
    [child] = map(int, site.wait_for_status(run, status="waiting_for_workflows").waiting_for)
    site.wait_for_status(child, **expected)
    return child


def history(site, *runs):
    return [e.name for e in site.effects.all() if e.workflow_id in runs and e.phase == "started"]


def test_a_child_starts_with_the_parents_state_and_gives_its_own_back(site):
    payload = {"order": 7, "notes": "long " * 500}
    run = parent_of(site.queuety, gated_payment(site.queuety)).then(order.ship).dispatch(payload)
    child = child_of(site, run, status="waiting_for_signal", parent_workflow_id=run, name="payment")
    waiting = site.status(run)
    site.queuety.signal(child, "go", {"receipt": "longer " * 500})

    assert (waiting.wait_type, waiting.current_step_name) == ("workflow", "child")
    assert site.finish(run).state == {**payload, **SHIPPED, "receipt": "longer " * 500}
    assert site.effects.of(child, "charge")[0].details["state"] == {**payload, **RESERVED}
    assert history(site, run, child) == ["reserve", "charge", "ship"]


def test_a_child_keeps_its_own_options(site):
    site.faults.inject("charge")
    child = payment(site.queuety).max_attempts(2).version("child-1")
    run = parent_of(site.queuety, child).max_attempts(5).version("parent-1").dispatch()

    assert site.finish(run).status == "failed"
    [child] = children_of(site, run)
    assert site.status(child).definition_version == "child-1"
    assert site.effects.names(child) == ["charge", "charge"]


def nest(queuety, flow, levels):
    for level in range(levels):
        flow = queuety.workflow(f"level{level}").run_workflow("inner", flow).then(basic.increment)
    return flow


def test_children_nest_ten_deep(site):
    flow = nest(site.queuety, site.queuety.workflow("leaf").then(basic.increment), 10)

    assert site.finish(flow.dispatch()).state == {"count": 11}


def test_nesting_past_ten_is_refused(offline_queuety):
    with pytest.raises(DefinitionError, match="at most 10 deep"):
        nest(offline_queuety, payment(offline_queuety), 11)


def test_a_child_must_be_a_builder_without_an_idempotency_key(offline_queuety):
    with pytest.raises(DefinitionError, match="'payment' has an idempotency key"):
        parent_of(offline_queuety, payment(offline_queuety).idempotency_key("once"))
    with pytest.raises(DefinitionError, match="a builder"):
        parent_of(offline_queuety, "payment")


@pytest.mark.all_databases
def test_a_failure_rises_to_the_top_and_a_retry_goes_down_to_the_failed_step(site):
    site.faults.inject("ship", permanent=True)
    middle = site.queuety.workflow("middle").run_workflow("inner", payment(site.queuety).then(order.ship))
    run = parent_of(site.queuety, middle).dispatch()
    failed = site.finish(run)
    [child] = children_of(site, run)
    [grandchild] = children_of(site, child)

    assert failed.status == "failed"
    assert f"workflow {child} failed" in failed.error
    assert "ship was refused" in failed.error
    site.faults.mend()
    site.queuety.retry_workflow(run)
    assert site.finish(run).state == SHIPPED
    assert history(site, run, child, grandchild) == ["reserve", "charge", "ship", "ship"]


def test_a_retried_parent_takes_the_result_of_a_child_that_was_retried_by_hand(site):
    site.faults.inject("charge", permanent=True)
    run = parent_of(site.queuety, payment(site.queuety)).dispatch()
    site.finish(run)
    [child] = children_of(site, run)
    site.faults.mend()
    site.queuety.retry_workflow(child)

    assert (site.finish(child).status, site.status(run).status) == ("completed", "failed")
    site.queuety.retry_workflow(run)
    assert site.finish(run).state == CHARGED
    assert history(site, run, *children_of(site, run)) == ["reserve", "charge", "charge"]


def test_a_cancelled_child_fails_its_parent_whose_retry_starts_a_new_one(site):
    run = parent_of(site.queuety, gated_payment(site.queuety)).dispatch()
    first = child_of(site, run, status="waiting_for_signal")
    site.queuety.cancel_workflow(first)
    site.finish(first)

    assert f"workflow {first} was cancelled" in site.finish(run).error
    site.queuety.retry_workflow(run)
    second = child_of(site, run, status="waiting_for_signal")
    site.queuety.signal(second, "go")
    assert site.finish(run).state == CHARGED
    assert (site.effects.names(first), site.effects.names(second)) == (["charge", "refund"], ["charge"])


def test_a_new_child_starts_only_once_the_last_one_is_undone(site):
    site.faults.inject("ship", permanent=True)
    site.gates.hold("refund")
    run = parent_of(site.queuety, payment(site.queuety).then(order.ship).compensate_on_failure()).dispatch()
    site.finish(run)
    [first] = children_of(site, run)
    site.faults.mend()

    with pytest.raises(InvalidTransition, match=f"child {first} is running"):
        site.queuety.retry_workflow(run)
    site.gates.release("refund")
    site.finish(first)
    site.queuety.retry_workflow(run)
    assert site.finish(run).state == SHIPPED
    assert history(site, *children_of(site, run)) == ["charge", "ship", "refund", "charge", "ship"]


def test_retrying_a_parent_does_not_count_its_failed_child_twice(site):
    site.faults.inject("charge", permanent=True)
    run = parent_of(site.queuety, payment(site.queuety)).max_started_workflows(1).dispatch()
    site.finish(run)
    site.faults.mend()
    site.queuety.retry_workflow(run)
    status = site.finish(run)

    assert (status.status, status.budget["started_workflows"]) == ("completed", 1)


def test_the_child_that_replaces_an_undone_one_counts_against_the_budget(site):
    run = parent_of(site.queuety, gated_payment(site.queuety)).max_started_workflows(1).dispatch()
    child = child_of(site, run, status="waiting_for_signal")
    site.queuety.cancel_workflow(child)
    site.finish(child)
    site.finish(run)
    site.queuety.retry_workflow(run)

    assert children_of(site, run) == [child]
    assert "max_started_workflows is 1" in site.finish(run).error


@pytest.mark.all_databases
def test_cancelling_undoes_the_innermost_run_first(site):
    inner = site.queuety.workflow("inner").then(order.ship).compensate_with(order.recall)
    middle = payment(site.queuety).run_workflow("inner", inner.wait_for_signal("never").on_cancel(basic.look))
    run = parent_of(site.queuety, middle).on_cancel(order.apologise).dispatch()
    child = child_of(site, run)
    grandchild = child_of(site, child, status="waiting_for_signal")
    site.gates.hold("recall")
    site.queuety.cancel_workflow(run)
    site.effects.wait_for(grandchild, "recall")
    site.wait_until_idle(run, child, grandchild, held=1)
    assert history(site, run, child) == ["reserve", "charge"]
    site.gates.release("recall")

    assert site.finish(run).compensation == "completed"
    assert history(site, run, child, grandchild)[3:] == ["recall", "look", "refund", "release", "apologise"]
    assert {site.status(one).status for one in (run, child, grandchild)} == {"cancelled"}


@pytest.mark.parametrize("child_compensates", [False, True])
def test_a_compensating_parent_undoes_its_failed_child_first_and_once(site, child_compensates):
    site.faults.inject("ship", permanent=True)
    child = payment(site.queuety).then(order.ship)
    flow = parent_of(site.queuety, child.compensate_on_failure() if child_compensates else child)
    run = flow.compensate_with(order.recall).compensate_on_failure().dispatch()
    status = site.finish(run)

    assert (status.status, status.compensation) == ("failed", "completed")
    assert history(site, run, *children_of(site, run)) == ["reserve", "charge", "ship", "refund", "release"]


def test_a_failed_compensation_of_the_child_does_not_stop_the_parents(site):
    site.faults.inject("refund", permanent=True)
    run = parent_of(site.queuety, gated_payment(site.queuety)).dispatch()
    child = child_of(site, run, status="waiting_for_signal")
    site.queuety.cancel_workflow(run)
    site.finish(run)

    assert site.status(child).compensation == "failed"
    assert site.status(run).compensation == "failed"
    assert f"child workflow {child}" in site.status(run).error

    site.faults.mend()
    site.queuety.retry_compensation(run)

    assert site.finish(run).compensation == site.status(child).compensation == "completed"
    assert history(site, run, child) == ["reserve", "charge", "refund", "release", "refund"]


def test_a_completed_child_is_undone_only_by_the_parents_compensation(site):
    flow = parent_of(site.queuety, payment(site.queuety)).compensate_with(order.recall)
    run = flow.wait_for_signal("never").dispatch()
    site.wait_for_status(run, status="waiting_for_signal")
    site.queuety.cancel_workflow(run)
    site.finish(run)
    [child] = children_of(site, run)

    assert site.status(child).status == "completed"
    assert history(site, run, child) == ["reserve", "charge", "recall", "release"]
    assert site.effects.of(run, "recall")[0].details["state"] == CHARGED


def test_a_child_that_completes_under_a_paused_parent_runs_once(site):
    run = parent_of(site.queuety, gated_payment(site.queuety)).then(order.ship).dispatch()
    child = child_of(site, run, status="waiting_for_signal")
    site.queuety.pause_workflow(run)
    site.queuety.signal(child, "go")

    assert site.finish(child).status == "completed"
    site.wait_until_idle(run, child)
    assert site.status(run).status == "paused"
    assert not site.effects.of(run, "ship")
    site.queuety.resume_workflow(run)
    assert site.finish(run).state == SHIPPED
    assert history(site, run, *children_of(site, run)) == ["reserve", "charge", "ship"]


def test_a_child_that_completed_unnoticed_is_still_compensated_by_the_parent(site):
    flow = parent_of(site.queuety, gated_payment(site.queuety)).compensate_with(order.recall)
    run = flow.then(order.ship).dispatch()
    child = child_of(site, run, status="waiting_for_signal")
    site.queuety.pause_workflow(run)
    site.queuety.signal(child, "go")
    site.finish(child)
    site.queuety.cancel_workflow(run)

    assert site.finish(run).status == "cancelled"
    assert history(site, run, child) == ["reserve", "charge", "recall", "release"]
    assert site.effects.of(run, "recall")[0].details["state"] == CHARGED


def test_a_parent_stays_cancelled_when_its_childs_last_step_finishes_afterwards(site):
    site.gates.hold("charge")
    run = parent_of(site.queuety, payment(site.queuety)).then(order.ship).dispatch()
    child = child_of(site, run)
    site.effects.wait_for(child, "charge")
    site.queuety.cancel_workflow(run)
    site.gates.release("charge")
    status = site.finish(run)

    assert (status.status, status.state, site.status(child).status) == ("cancelled", RESERVED, "cancelled")
    assert history(site, run, child) == ["reserve", "charge", "refund", "release"]


def test_each_pass_of_a_loop_runs_a_child_of_its_own(site):
    child = site.queuety.workflow("counter").then(basic.increment)
    run = site.queuety.workflow("laps").run_workflow("lap", child).repeat_until("lap", "count", 3).dispatch()

    assert site.finish(run).state == {"count": 3}
    assert len(children_of(site, run)) == 3
