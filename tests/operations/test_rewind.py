"""``workflow_state_at`` and ``rewind_workflow``."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from queuety_celery import END, DefinitionError, InvalidTransition, WorkflowNotFound, step_context
from queuety_celery.operations import rewinding
from tests.app import order
from tests.support.fans import let_queue_drain
from tests.support.waiting import wait_for


def counting_to(desk, total):
    count = desk.step("count", lambda state: {"n": state.get("n", 0) + 1})
    return desk.flow("a").then(count, "count").repeat_until("count", "n", total, name="again")


def test_state_at_takes_an_index_or_a_name_and_gives_values_back_exactly(desk):
    payload = {"price": Decimal("9.90"), "text": "é" * 5000}
    run = desk.settled(desk.flow("a", "b", "c"), payload)

    state_at = desk.queuety.workflow_state_at
    assert state_at(run, 0) == state_at(run, "a") == {**payload, "a": True, "last": "a"}
    assert state_at(run, "c") == desk.status(run).state


def test_state_at_follows_pruning_and_gives_a_loops_last_pass(desk):
    pruned = desk.settled(desk.flow("a", "b", "c").prune_state_after(1), {"order": 1})
    looped = desk.settled(counting_to(desk, 3))

    assert desk.queuety.workflow_state_at(pruned, "b") == {"order": 1, "b": True, "last": "b"}
    assert desk.queuety.workflow_state_at(looped, "count")["n"] == 3


@pytest.mark.parametrize("call", ["workflow_state_at", "rewind_workflow"])
def test_a_step_that_is_unknown_or_has_not_completed_is_refused(desk, call):
    run = desk.settled(desk.flow("a").wait_for_signal("go", name="gate"))
    before, ask = desk.status(run), getattr(desk.queuety, call)

    for unknown in ("z", 2, -1, True, None):
        with pytest.raises(DefinitionError, match="Its steps are a, gate"):
            ask(run, unknown)
    with pytest.raises(InvalidTransition, match="never completed step 'gate'"):
        ask(run, "gate")
    with pytest.raises(WorkflowNotFound):
        ask(run + 1, 0)
    assert desk.status(run) == before


@pytest.mark.parametrize("to_step", [0, "a"])
@pytest.mark.parametrize(
    "status", ["running", "completed", "failed", "waiting_for_signal", "waiting_for_workflows"]
)
def test_a_rewind_restores_the_state_and_goes_on_from_the_next_step(desk, status, to_step):
    other, flow = desk.settled(desk.flow().wait_for_signal("never")), desk.flow("a", "b")
    flow = {
        "running": flow.delay(days=1),
        "completed": flow,
        "failed": flow.for_each("missing", "b"),
        "waiting_for_signal": flow.wait_for_signal("go", timeout=3600),
        "waiting_for_workflows": flow.wait_for_workflow(other),
    }[status]
    run = desk.settled(flow)
    assert desk.status(run).status == status

    desk.queuety.rewind_workflow(run, to_step)

    now = desk.status(run)
    assert (now.status, now.current_step_name, now.state) == ("running", "b", {"a": True, "last": "a"})
    assert (now.error, now.finished_at, now.wait_type, now.budget["transitions"]) == (None, None, None, 1)
    desk.drain()
    assert (desk.names(run), desk.status(run).status) == (["a", "b", "b"], status)
    assert len(set(desk.keys("b"))) == 2


def test_a_paused_run_stays_paused(desk):
    desk.during("c", desk.queuety.pause_workflow)
    run = desk.settled(desk.flow("a", "b", "c", "d"))

    desk.queuety.rewind_workflow(run, "a")
    assert (desk.drain(), desk.status(run).status) == (0, "paused")

    desk.queuety.resume_workflow(run)
    assert (desk.finish(run).status, desk.names(run)) == ("completed", [*"abcbcd"])


def test_state_at_and_pruning_go_on_from_a_rewind(desk):
    run = desk.settled(desk.flow("a", "b", "c", "d").prune_state_after(2))
    before = [desk.queuety.workflow_state_at(run, step) for step in range(4)]

    for to_step in "bca":
        desk.queuety.rewind_workflow(run, to_step)
        assert desk.finish(run).state == before[-1]
        assert [desk.queuety.workflow_state_at(run, step) for step in range(4)] == before


def test_a_rewind_goes_to_a_loops_last_pass_or_before_the_loop(desk):
    run = desk.settled(desk.flow("z", after=counting_to(desk, 3)))

    desk.queuety.rewind_workflow(run, "count")
    assert (desk.finish(run).state["n"], desk.names(run)[5:]) == (3, ["z"])
    desk.queuety.rewind_workflow(run, "a")
    assert (desk.finish(run).state["n"], desk.names(run)[6:]) == (3, ["count"] * 3 + ["z"])


@pytest.mark.parametrize(("goto", "steps"), [("c", ["c"]), (END, [])])
def test_a_rewind_goes_where_the_step_went(desk, goto, steps):
    choose = desk.flow().then(desk.step("choose", {"_next_step": goto}))
    run = desk.settled(desk.flow("b", "c", after=choose))

    desk.queuety.rewind_workflow(run, 0)

    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["choose", *steps, *steps])


def test_a_rewind_to_a_gate_that_timed_out_does_not_approve_it(desk):
    gate = desk.flow().wait_for_approval(name="gate", timeout=60, on_timeout="escalate")
    run = desk.run(desk.flow("pay", "escalate", after=gate)).workflow_id

    desk.queuety.rewind_workflow(run, "gate")

    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["escalate", "escalate"])


def test_a_consumed_signal_is_asked_for_again(desk):
    run = desk.flow("a").wait_for_approval().dispatch()
    desk.queuety.approve_workflow(run)
    assert desk.finish(run).status == "completed"

    desk.queuety.rewind_workflow(run, "a")

    assert desk.finish(run).status == "waiting_for_signal"


def test_timers_from_before_a_rewind_never_fire(desk):
    sleeper = desk.settled(desk.flow("a").delay(hours=2))
    waiter = desk.settled(desk.flow("a").wait_for_signal("go", timeout=7200))
    desk.skip(hours=1)
    for run in (sleeper, waiter):
        desk.queuety.rewind_workflow(run, "a")

    desk.skip(minutes=90)
    assert [desk.status(run).status for run in (sleeper, waiter)] == ["running", "waiting_for_signal"]
    desk.skip(minutes=31)
    assert [desk.status(run).status for run in (sleeper, waiter)] == ["completed", "failed"]


def test_a_group_is_as_it_was_after_the_step(desk):
    child = desk.flow("work")
    flow = desk.flow().start_agents("first", child, name="first").start_agents("second", child)
    run = desk.settled(flow.wait_for_agent_group(), {"first": [1], "second": [2]})
    kept, replaced = desk.status(run).state["agent_results"]

    desk.queuety.rewind_workflow(run, "first")

    results = list(desk.finish(run).state["agent_results"])
    assert (len(results), results[0], replaced in results) == (2, kept, False)


def test_a_rewind_undoes_nothing_and_a_later_cancel_undoes_every_pass(desk):
    run = desk.settled(desk.flow("a", "b", undoable=True).wait_for_signal("go"))
    desk.queuety.rewind_workflow(run, "a")
    desk.drain()
    assert desk.names(run) == [*"abb"]

    desk.cancel(run)

    assert desk.names(run)[3:] == ["undo_b", "undo_b", "undo_a"]
    assert len(set(desk.keys("undo_b"))) == 2


def test_a_half_done_step_that_is_left_stays_undoable(desk):
    flow = desk.flow("a").for_each("items", desk.step("divide", lambda _, item, index: 1 / item), "results")
    run = desk.settled(flow.compensate_with(desk.step("undo"), partial=True), {"items": [1, 0]})

    desk.queuety.rewind_workflow(run, "a")
    desk.cancel(run)

    (undo,) = [call for call in desk.calls if call.name == "undo"]
    assert undo.state["results"]["succeeded"] == 1


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_compensated_run_is_refused(desk, ending):
    flow = desk.flow("a", undoable=True).wait_for_signal("go", timeout=60).compensate_on_failure()
    run = desk.settled(flow)
    (desk.cancel if ending == "cancelled" else desk.finish)(run)

    with pytest.raises(InvalidTransition, match=f"it is {ending} and its steps are compensated"):
        desk.queuety.rewind_workflow(run, "a")


def test_a_parent_is_refused_until_its_child_has_ended_and_been_undone(desk):
    child_flow = desk.flow("work", undoable=True).wait_for_signal("go", timeout=60)
    parent = desk.settled(desk.flow("a").run_workflow("child", child_flow))
    child = parent + 1

    def refused(reason):
        with pytest.raises(InvalidTransition, match=reason):
            desk.queuety.rewind_workflow(parent, "a")

    refused(f"child {child} has not ended")
    desk.finish(parent)
    refused(f"failed child {child} may have steps to undo")
    desk.fail("undo_work", times=1)
    desk.cancel(child)
    refused(f"compensation of its child {child} has failed")
    desk.queuety.retry_compensation(child)
    desk.drain()

    desk.queuety.rewind_workflow(parent, "a")
    desk.drain()
    assert desk.status(parent).waiting_for == [str(child + 1)]


def test_a_child_that_completed_unseen_stays_undoable(desk):
    flow = desk.flow("a").run_workflow("child", desk.flow("work")).compensate_with(desk.step("undo"))
    desk.during("work", lambda child: desk.queuety.pause_workflow(child - 1))
    parent = desk.settled(flow)

    desk.queuety.rewind_workflow(parent, "a")
    desk.cancel(parent)

    assert [call.state["last"] for call in desk.calls if call.name == "undo"] == ["work"]


def test_a_child_is_rewound_only_while_its_parent_waits_for_it(desk):
    parent = desk.settled(desk.flow().run_workflow("child", desk.flow("a", "b").wait_for_signal("go")))
    child = parent + 1

    desk.queuety.rewind_workflow(child, "a")
    desk.queuety.signal(child, "go")
    assert (desk.finish(parent).status, desk.names(child)) == ("completed", [*"abb"])
    with pytest.raises(InvalidTransition, match=f"parent {parent} no longer waits"):
        desk.queuety.rewind_workflow(child, "a")


def test_a_failed_child_that_its_parent_has_left_is_not_retried(desk):
    desk.fail(desk.step("work"), times=1)
    parent = desk.settled(desk.flow("a").run_workflow("child", desk.flow("work")))
    desk.queuety.rewind_workflow(parent, "a")
    assert desk.finish(parent).status == "completed"

    with pytest.raises(InvalidTransition, match=f"parent {parent} has been rewound"):
        desk.queuety.retry_workflow(parent + 1)

    assert (desk.cancel(parent + 1).status, len(desk.keys("work"))) == ("cancelled", 1)


def test_an_attempt_that_was_left_behind_overwrites_no_artifact(desk):
    def report(state):
        step_context().put_artifact("report", "stale" if step_context().cancelled else "fresh")

    desk.during("report", lambda run: (desk.queuety.rewind_workflow(run, "a"), desk.drain()))
    run = desk.settled(desk.flow("a").then(desk.step("report", report)))

    assert desk.names(run) == ["a", "report", "report"]
    assert desk.queuety.workflow_artifact(run, "report").content == "fresh"


@pytest.mark.parametrize("fans_out", [False, True])
@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_attempts_in_flight_at_a_rewind_commit_nothing(site, fans_out):
    flow = site.queuety.workflow("order").then(order.reserve, "reserve")
    site.gates.hold("charge")
    run = (flow.parallel([order.charge]) if fans_out else flow.then(order.charge)).dispatch()
    site.effects.wait_for(run, "charge")

    site.queuety.pause_workflow(run)
    site.queuety.rewind_workflow(run, "reserve")
    site.gates.release("charge")
    wait_for(lambda: site.queuety.workflow_timeline(run)[-1].kind == "result_dropped")
    assert (site.status(run).state, site.status(run).current_step) == (order.RESERVED, 1)

    site.queuety.resume_workflow(run)
    assert (site.finish(run).state, site.effects.names(run)) == (order.CHARGED, ["reserve", *["charge"] * 2])


@pytest.mark.all_databases
def test_a_step_with_a_compensation_must_finish_first(site):
    site.gates.hold("charge")
    run = order.order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")

    with pytest.raises(InvalidTransition, match="'charge', which has a compensation, is in flight"):
        site.queuety.rewind_workflow(run, "reserve")
    site.queuety.pause_workflow(run)
    site.gates.release("charge")
    site.wait_for_status(run, current_step_name="ship")
    site.queuety.rewind_workflow(run, "reserve")

    site.queuety.cancel_workflow(run)
    site.finish(run)
    assert site.effects.names(run) == ["reserve", "charge", "refund", "release", "apologise"]


@pytest.mark.databases("mariadb")
def test_a_message_from_before_a_rewind_starts_nothing(site):
    queue = "rewinding"
    flow = site.queuety.workflow("stale").on_queue(queue).wait_for_signal("go", name="gate")
    run = flow.then(order.charge).dispatch()
    site.queuety.signal(run, "go")
    site.queuety.rewind_workflow(run, "gate")
    wait_for(lambda: site.queue_length(queue) >= 2)

    site.broker.lpush("celery", *site.queued_messages(queue))
    site.finish(run)
    let_queue_drain(site)

    assert site.effects.names(run) == ["charge"]


@pytest.mark.databases("mariadb")
def test_a_wait_takes_no_result_from_a_run_that_is_being_rewound(site):
    queuety, flow = site.queuety, site.queuety.workflow("awaited")
    target = flow.wait_for_signal("first", name="first").wait_for_signal("second").dispatch()
    waiter = queuety.workflow("waiter").wait_for_workflow(target).dispatch()
    queuety.pause_workflow(waiter)
    queuety.signal(target, "first")
    queuety.signal(target, "second")
    wait_for(lambda: not site.count_rows(f"queuety_jobs WHERE run_id = {waiter}"))
    locking = (
        "information_schema.processlist WHERE db = DATABASE() AND LOCATE('SELECT queuety_runs.id', info) = 1"
    )

    def rewind_while_the_waiter_looks(change):
        rewinding.rewind(change, "first")
        resumed = pool.submit(queuety.resume_workflow, waiter)
        wait_for(lambda: resumed.done() or site.count_rows(f"{locking} AND LOCATE('SHARE', info)"))
        return resumed

    with ThreadPoolExecutor(1) as pool:
        queuety._change(target, rewind_while_the_waiter_looks).result()

    assert site.status(waiter).status == "waiting_for_workflows"
    queuety.signal(target, "second", {"pass": 2})
    assert site.finish(waiter).state == {"pass": 2}
