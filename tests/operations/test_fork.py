import pytest

from tests.app import order
from tests.support.fans import BRANCHES, PAYLOAD, add_fan, branches_shown, wait_for_recorded_branches


def test_a_fork_is_independent_of_its_source(desk):
    flow = desk.flow("b", after=desk.flow("a").wait_for_signal("go")).idempotency_key("order 1")
    source = desk.settled(flow, {"text": "long " * 5000})
    desk.queuety.put_artifact(source, "note", "ours")
    before = desk.status(source)

    fork = desk.queuety.fork_workflow(source)

    copy = desk.status(fork)
    assert (copy.status, copy.current_step, copy.state) == ("waiting_for_signal", 1, before.state)
    assert (copy.idempotency_key, copy.parent_workflow_id, copy.artifact_keys) == (None, None, ["note"])
    desk.queuety.put_artifact(fork, "note", "theirs")
    desk.queuety.signal(fork, "go")
    assert (desk.finish(fork).status, desk.names(fork)) == ("completed", ["b"])
    assert desk.queuety.workflow_state_at(fork, "b") == desk.status(fork).state
    assert (desk.status(source), desk.queuety.workflow_artifact(source, "note").content) == (before, "ours")


def test_a_fork_undoes_its_own_steps_and_never_those_of_its_source(desk):
    flow = desk.flow("b", undoable=True, after=desk.flow("a", undoable=True).wait_for_signal("go"))
    source = desk.settled(flow.wait_for_signal("never"))
    fork = desk.queuety.fork_workflow(source)
    desk.queuety.signal(fork, "go")
    desk.drain()

    desk.cancel(fork)
    desk.cancel(source)

    assert (desk.names(fork), desk.names(source)) == (["b", "undo_b"], ["a", "undo_a"])


@pytest.mark.parametrize("status", ["paused", "failed", "cancelled", "completed"])
def test_a_run_of_any_status_can_be_forked(desk, status):
    flow = desk.flow("a", "b")
    if status == "failed":
        desk.fail("b", times=1)
    elif status != "completed":
        desk.during("a", desk.queuety.pause_workflow)
    source = desk.settled(flow)
    if status == "cancelled":
        desk.cancel(source)

    fork = desk.finish(desk.queuety.fork_workflow(source))

    assert (fork.status, fork.state) == ("completed", {"a": True, "b": True, "last": "b"})
    assert desk.names(fork.workflow_id) == ([] if status == "completed" else ["b"])
    assert desk.status(source).status == status


def test_a_fork_of_a_sleeping_run_wakes_when_its_source_does(desk):
    source = desk.settled(desk.flow("b", after=desk.flow().delay(hours=2)))
    desk.skip(hours=1)
    fork = desk.queuety.fork_workflow(source)

    assert desk.status(fork).wait_details == desk.status(source).wait_details
    assert (desk.skip(minutes=59), desk.calls) == (0, [])
    desk.skip(minutes=2)
    assert (desk.names(fork), len(set(desk.keys("b")))) == (["b"], 2)


def test_a_fork_keeps_what_its_source_has_used_of_its_budgets(desk):
    flow = desk.flow("a").wait_for_signal("go").repeat_until("a", "done", max_iterations=1)
    source = desk.settled(flow)
    desk.queuety.signal(source, "go")
    desk.drain()

    fork = desk.queuety.fork_workflow(source)

    assert desk.status(fork).budget == desk.status(source).budget
    desk.queuety.signal(fork, "go")
    assert "max_iterations" in desk.finish(fork).error


def test_a_fork_waits_for_the_same_group_but_runs_a_child_of_its_own(desk):
    gate = desk.flow().wait_for_signal("go")
    grouped = desk.settled(desk.flow().start_agents("items", gate).wait_for_agent_group(), {"items": [1]})
    nested = desk.settled(desk.flow().run_workflow("child", gate))
    forks = [desk.queuety.fork_workflow(source) for source in (grouped, nested)]

    for child in (grouped + 1, nested + 1):
        desk.queuety.signal(child, "go")
    desk.drain()

    assert desk.status(forks[0]).state == desk.status(grouped).state
    assert [desk.status(run).status for run in (grouped, nested, *forks)] == [
        *["completed"] * 3,
        "waiting_for_workflows",
    ]


@pytest.mark.all_databases
def test_a_fork_of_a_fanned_out_run_runs_every_branch_itself(site):
    site.gates.hold("ship")
    flow = add_fan(site.queuety.workflow("fanned").then(order.apologise), "for_each")
    source = flow.dispatch(PAYLOAD)
    wait_for_recorded_branches(site, source, 2)

    fork = site.queuety.fork_workflow(source)
    site.gates.release("ship")

    assert [branches_shown(site.finish(run).state) for run in (source, fork)] == [BRANCHES, BRANCHES]
    assert sorted(site.effects.names(fork)) == sorted(BRANCHES)
    keys = [effect.idempotency_key for run in (source, fork) for effect in site.effects.of(run)]
    assert len(set(keys)) == 7
