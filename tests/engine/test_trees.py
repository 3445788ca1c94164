"""Links and wake-ups, and questions that must look at a whole tree of legs and children."""

import pytest

from queuety_celery import END, InvalidTransition, Limit

ONE = Limit("one", concurrency=1)
NESTINGS = {
    "child": lambda flow, inner: flow.run_workflow("inner", inner),
    "leg": lambda flow, inner: flow.parallel([inner], "inner"),
}
for_children_and_legs = pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)


def refuse(*arguments):
    raise ValueError("refused")


@pytest.fixture
def failed_above_a_live_leg(desk):
    """A root whose leg has failed, while a leg of that leg still waits."""
    waiting = desk.flow("work", undoable=True).wait_for_signal("go")
    middle = desk.flow().parallel([waiting, desk.flow().then(desk.step("refuse", refuse))])
    return desk.flow("first").parallel([middle])


def test_purge_keeps_a_root_while_a_leg_of_a_leg_is_live(desk, failed_above_a_live_leg):
    root = desk.settled(failed_above_a_live_leg)
    assert [desk.status(run).status for run in range(root, root + 3)] == [
        *["failed"] * 2,
        "waiting_for_signal",
    ]

    assert desk.queuety.purge(0) == 0
    assert desk.cancel(root).compensation == "completed"
    assert desk.names(root + 2) == ["work", "undo_work"]
    assert desk.queuety.purge(0) == 4


def test_a_slot_is_held_while_a_leg_of_a_leg_is_live(desk, failed_above_a_live_leg):
    root = desk.settled(failed_above_a_live_leg.with_limit(ONE))
    second = desk.settled(desk.flow("second").with_limit(ONE))
    assert (desk.status(root).status, desk.status(second).wait_type) == ("failed", "limit")

    desk.queuety.signal(root + 2, "go")
    assert desk.finish(second).status == "completed"


def test_a_rewind_is_refused_while_a_leg_of_a_leg_is_live(desk, failed_above_a_live_leg):
    root = desk.settled(failed_above_a_live_leg)

    with pytest.raises(InvalidTransition, match=f"its leg {root + 2} has not ended"):
        desk.queuety.rewind_workflow(root, "first")


@for_children_and_legs
def test_a_failed_compensation_below_a_limited_run_comes_to_rest(desk, nest):
    inner = desk.flow("work").compensate_with(desk.step("refuse", refuse)).wait_for_signal("never")
    run = desk.settled(nest(desk.flow().with_limit(ONE), inner))
    desk.queuety.cancel_workflow(run)

    assert desk.drain() <= 4
    assert desk.status(run).compensation == "failed"


@for_children_and_legs
def test_a_wait_sees_a_run_that_ended_in_its_own_transaction(desk, nest):
    started = desk.flow().choose("item", {"skip": END}, otherwise="work").then(desk.step("work"), "work")
    waiter = desk.flow().wait_for_workflows("started_workflow_ids", result_key="ended")
    flow = nest(desk.flow("first").start_workflows("items", started), waiter)

    assert desk.run(flow, {"items": ["skip", "do"]}).status == "completed"


def test_a_slot_is_freed_when_a_child_ends_during_a_signal_that_fails_the_run(desk):
    flow = desk.flow().with_limit(ONE).on_signal("note", desk.step("refuse", refuse))
    run = desk.settled(flow.run_workflow("child", desk.flow().wait_for_signal("go")))
    desk.during("refuse", lambda _: (desk.queuety.signal(run + 1, "go"), desk.drain()))
    desk.queuety.signal(run, "note")

    assert desk.finish(run).status == "failed"
    assert desk.run(desk.flow("second").with_limit(ONE)).status == "completed"


@for_children_and_legs
def test_a_paused_run_leaves_a_skipped_step_once_that_is_undone(desk, nest):
    inner = desk.flow("work", undoable=True).wait_for_signal("never")
    run = desk.settled(desk.flow("last", after=nest(desk.flow(), inner)))
    desk.queuety.pause_workflow(run)
    desk.queuety.skip_step(run)
    desk.drain()

    status = desk.status(run)
    assert (status.status, status.current_step_name) == ("paused", "last")
    assert (desk.names(run), desk.names(run + 1)) == ([], ["work", "undo_work"])
