import pytest
from sqlalchemy import func, select, text

from queuety_celery import DefinitionError
from queuety_celery.store.tables import schema
from tests.app import basic, order
from tests.support.waiting import wait_for


def idle(queuety):
    return queuety.workflow("idle").wait_for_signal("go")


def children_of(site, run):
    return [one for one in site.queuety.list_workflows() if one.parent_workflow_id == run]


def test_each_item_gets_an_independent_run_with_the_parents_state(site):
    flow = site.queuety.workflow("starter").start_workflows("items", idle(site.queuety))
    items = [{"sku": "a", "shop": "own", "_hidden": 1}, "b", [1, 2]]
    status = site.finish(flow.dispatch({"items": items, "shop": "x" * 900, "started_workflow_ids": "old"}))
    children = [site.status(child) for child in status.state["started_workflow_ids"]]

    assert status.status == "completed"
    assert [child.state for child in children] == [
        {"sku": "a", "shop": "own", "_hidden": 1},
        {"item": "b", "shop": "x" * 900},
        {"item": [1, 2], "shop": "x" * 900},
    ]
    assert {child.parent_workflow_id for child in children} == {status.workflow_id}
    assert {child.status for child in children} == {"waiting_for_signal"}


def test_the_keys_can_be_chosen_and_the_state_withheld(site):
    flow = site.queuety.workflow("starter").start_workflows(
        "items", idle(site.queuety), "ids", payload_key="sku", inherit_state=False
    )
    [child] = site.finish(flow.dispatch({"items": ["a"], "secret": 1})).state["ids"]

    assert site.status(child).state == {"sku": "a"}


@pytest.mark.parametrize("wait", ["wait_for_agents", "wait_for_agent_group"])
def test_agents_need_no_options(site, wait):
    agent = site.queuety.workflow("agent").then(basic.increment)
    flow = getattr(site.queuety.workflow("planner").start_agents("tasks", agent), wait)()
    state = site.finish(flow.dispatch({"tasks": ["read", "write"]})).state
    first, second = state["agent_workflow_ids"]

    assert state["agent_results"] == {
        str(first): {"agent_task": "read", "count": 1},
        str(second): {"agent_task": "write", "count": 1},
    }


def test_an_empty_list_starts_nothing_and_its_wait_ends_at_once(site):
    flow = site.queuety.workflow("planner").start_agents("tasks", idle(site.queuety)).wait_for_agent_group()

    state = site.finish(flow.dispatch({"tasks": []})).state
    assert state == {"tasks": [], "agent_workflow_ids": [], "agent_results": {}}


@pytest.mark.parametrize(("payload", "problem"), [({}, "missing"), ({"items": "ab"}, "the str 'ab'")])
def test_items_that_are_not_a_list_fail_the_run(site, payload, problem):
    flow = site.queuety.workflow("starter").start_workflows("items", idle(site.queuety))
    status = site.finish(flow.dispatch(payload))

    assert status.status == "failed"
    assert "state['items']" in status.error
    assert problem in status.error


def test_one_oversized_item_starts_no_child(site):
    flow = site.queuety.workflow("starter").start_workflows("items", idle(site.queuety).max_state_bytes(100))
    run = flow.dispatch({"items": ["small", "large" * 100]})

    assert "child 1" in site.finish(run).error
    assert children_of(site, run) == []


def test_a_started_workflow_cannot_have_an_idempotency_key(offline_queuety):
    with pytest.raises(DefinitionError, match="idempotency key"):
        offline_queuety.workflow("planner").start_agents("tasks", idle(offline_queuety).idempotency_key("k"))


@pytest.mark.parametrize(("limit", "outcome", "started"), [(3, "completed", 3), (2, "failed", 1)])
def test_the_budget_counts_both_kinds_of_children_before_any_starts(site, limit, outcome, started):
    child = site.queuety.workflow("child").then(basic.do_nothing)
    flow = site.queuety.workflow("starter").run_workflow("inline", child).start_workflows("items", child)
    status = site.finish(flow.max_started_workflows(limit).dispatch({"items": [1, 2]}))

    assert (status.status, status.budget["started_workflows"]) == (outcome, started)
    assert ("max_started_workflows is 2" in (status.error or "")) == (outcome == "failed")
    assert len(children_of(site, status.workflow_id)) == started


def test_a_started_run_outlives_its_cancelled_parent_which_stays_cancelled(site):
    flow = site.queuety.workflow("planner").start_agents("tasks", idle(site.queuety)).wait_for_agents()
    run = flow.then(order.ship).dispatch({"tasks": ["read"]})
    [child] = site.wait_for_status(run, status="waiting_for_workflows").state["agent_workflow_ids"]
    site.queuety.cancel_workflow(run)
    site.queuety.signal(child, "go")

    assert site.finish(child).status == "completed"
    site.wait_until_idle(run, child)
    assert site.status(run).status == "cancelled"
    assert not site.effects.of(run)


def test_a_group_grows_until_it_is_awaited_and_each_pass_begins_it_afresh(site):
    child = site.queuety.workflow("child").then(basic.do_nothing)
    flow = (
        site.queuety.workflow("rounds")
        .then(basic.increment, "round")
        .start_workflows("items", child, "first", group_key="crew")
        .start_workflows("items", child, "other", group_key="others")
        .start_workflows("items", child, "second", group_key="crew")
        .wait_for_workflow_group("crew", result_key="results")
        .repeat_until("round", "count", 2)
    )
    state = site.finish(flow.dispatch({"items": ["a"]})).state

    assert list(state["results"]) == [str(child) for child in state["first"] + state["second"]]
    assert [result["count"] for result in state["results"].values()] == [2, 2]


def test_a_group_gathers_every_pass_of_a_loop_that_does_not_wait(site):
    agent = site.queuety.workflow("agent").then(basic.do_nothing)
    flow = site.queuety.workflow("rounds").then(basic.increment, "round").start_agents("tasks", agent)
    run = flow.repeat_until("round", "count", 3).wait_for_agent_group().dispatch({"tasks": ["a"]})

    assert [result["count"] for result in site.finish(run).state["agent_results"].values()] == [1, 2, 3]


def test_a_group_that_no_step_starts_is_refused_at_dispatch(offline_queuety):
    flow = offline_queuety.workflow("planner").start_agents("tasks", idle(offline_queuety))
    flow = flow.wait_for_workflow_group("agnets")

    with pytest.raises(DefinitionError, match="'agnets', which no step starts"):
        flow.dispatch()


@pytest.mark.all_databases
def test_children_of_a_dispatch_in_the_callers_transaction_start_after_its_commit(site):
    agent = site.queuety.workflow("agent").then(basic.increment)
    flow = site.queuety.workflow("planner").start_agents("tasks", agent).wait_for_agents()
    with site.engine.begin() as connection:
        run = flow.dispatch({"tasks": ["a", "b"]}, connection=connection)

    assert len(site.finish(run).state["agent_results"]) == len(children_of(site, run)) == 2


@pytest.mark.databases("mariadb")
def test_a_crash_while_starting_children_starts_each_exactly_once(private_site):
    site, tasks = private_site, list(range(10))
    agent = site.queuety.workflow("agent").then(basic.look)
    flow = site.queuety.workflow("planner").then(order.reserve).start_agents("tasks", agent).wait_for_agents()
    doomed = site.start_worker()
    count_runs = select(func.count()).select_from(schema.runs)
    with site.engine.connect() as blocker, site.engine.connect() as spy:
        # The wait that follows writes this table, so the transaction stops with its children uncommitted.
        blocker.execute(text(f"LOCK TABLES {schema.links.name} WRITE"))
        spy.execution_options(isolation_level="READ UNCOMMITTED")
        run = flow.dispatch({"tasks": tasks})
        wait_for(lambda: spy.scalar(count_runs) == 1 + len(tasks))
        doomed.kill()
    assert children_of(site, run) == []
    site.start_worker()

    assert site.finish(run).status == "completed"
    assert len(children_of(site, run)) == len(tasks)
    looks = [e for e in site.effects.all() if (e.name, e.phase) == ("look", "started")]
    assert sorted(look.details["state"]["agent_task"] for look in looks) == tasks
