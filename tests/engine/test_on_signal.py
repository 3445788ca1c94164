"""Signals that a run takes at any time, and reminders."""

from datetime import timedelta

import pytest

from queuety_celery import CANCEL, END, NEXT, RetryAfter


def listening(desk, flow):
    """The handler returns the signal's data, with ``jump`` as its ``_next_step``."""
    return flow.on_signal(
        "note", desk.step("note", lambda state, data: {**data, "_next_step": data.get("jump")})
    )


def test_signals_are_handled_in_order_between_steps_and_before_the_end(desk):
    flow = listening(desk, desk.flow("a", "b")).on_signal("merged").on_signal("kept", result_key="key")

    def send(run):
        for name, data in [("note", {"n": 1}), ("merged", {"n": 2}), ("note", {}), ("kept", 7)]:
            desk.queuety.signal(run, name, data)
        desk.drain()

    desk.during("a", send)
    desk.during("b", lambda run: desk.queuety.signal(run, "note", {"n": 3}))
    run = desk.run(flow)

    assert [(call.name, call.state.get("n")) for call in desk.calls] == [
        ("a", None),
        ("note", None),
        ("note", 2),
        ("b", 2),
        ("note", 2),
    ]
    assert (run.status, run.state["n"], run.state["key"]) == ("completed", 3, 7)
    assert {signal.consumed for signal in desk.queuety.workflow_signals(run.workflow_id)} == {True}
    assert desk.queuety.workflow_state_at(run.workflow_id, "b")["n"] == 2


HOLDS = {
    "wait": lambda flow, inner: flow.wait_for_signal("go", timeout=86400, on_timeout="after"),
    "delay": lambda flow, inner: flow.delay(days=1),
    "child": lambda flow, inner: flow.run_workflow("child", inner),
    "legs": lambda flow, inner: flow.parallel([inner]),
    "mixed": lambda flow, inner: flow.parallel([inner, "x"]),
}


def held(desk, hold):
    inner = desk.flow("x", undoable=True).delay(days=1)
    flow = desk.flow("after", "last", after=HOLDS[hold](desk.flow(), inner))
    return desk.settled(listening(desk, flow), {"address": "old"})


@pytest.mark.parametrize("hold", HOLDS)
def test_a_signal_is_handled_at_once_and_the_wait_goes_on(desk, hold):
    run = held(desk, hold)
    desk.skip(hours=12)
    desk.queuety.signal(run, "note", {"address": "new"})
    desk.drain()
    assert (desk.status(run).state["address"], desk.status(run).current_step) == ("new", 0)

    desk.skip(hours=13)

    assert (desk.status(run).status, desk.status(run).state["address"]) == ("completed", "new")


@pytest.mark.parametrize("hold", HOLDS)
def test_a_jump_ends_the_wait_and_undoes_its_child_or_legs_first(desk, hold):
    run = held(desk, hold)
    del desk.calls[:]

    desk.queuety.signal(run, "note", {"jump": "last"})
    desk.drain()

    assert [call.name for call in desk.calls] == [
        "note",
        *["undo_x"] * (hold not in ("wait", "delay")),
        "last",
    ]
    assert desk.status(run).status == "completed"
    assert desk.skip(days=2) == 0


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize(("jump", "status"), [(None, "completed"), (CANCEL, "cancelled")])
def test_a_wait_that_ends_while_the_handler_runs_waits_for_it(desk, hold, jump, status):
    run = held(desk, hold)

    def let_the_wait_end(_):
        desk.skip(days=2)
        assert desk.status(run).current_step == 0

    desk.during("note", let_the_wait_end)
    desk.queuety.signal(run, "note", {"jump": jump})

    assert desk.finish(run).status == status


@pytest.mark.parametrize("days", [1, 9])
def test_a_delay_reads_its_key_again(desk, days):
    start = desk.now
    run = desk.settled(
        desk.flow().delay(until_key="at").on_signal("moved"), {"at": start + timedelta(days=5)}
    )
    desk.queuety.signal(run, "moved", {"at": start + timedelta(days=days)})

    assert (desk.finish(run).finished_at - start).days == days


def test_a_wait_follows_a_changed_correlation_value(desk):
    run = desk.settled(
        desk.flow().wait_for_signal("paid", correlation_key="id").on_signal("changed"), {"id": 1}
    )
    desk.queuety.signal(run, "paid", {"id": 2})
    desk.queuety.signal(run, "changed", {"id": 2})

    assert desk.finish(run).status == "completed"


def test_a_handler_that_fails_fails_the_run_and_a_retry_handles_the_signal_again(desk):
    run = desk.settled(listening(desk, desk.flow().wait_for_signal("go").on_error(Exception, END)))
    desk.fail("note", times=1)
    desk.queuety.signal(run, "note", {"n": 1})
    assert desk.finish(run).error.endswith("(in the signal 'note')")

    desk.queuety.retry_workflow(run)

    assert ((found := desk.finish(run)).status, found.state["n"]) == ("waiting_for_signal", 1)


def test_next_never_skips_a_step_that_is_retried(desk):
    def fail_after_a_signal(run):
        desk.queuety.signal(run, "note", {"jump": NEXT})
        raise ConnectionError

    desk.during("charge", fail_after_a_signal)
    run = desk.settled(listening(desk, desk.flow("charge", "ship")))
    desk.queuety.retry_workflow(run)
    desk.drain()

    assert desk.names(run) == ["charge", "note", "charge", "ship"]


def test_a_cancel_sees_the_legs_that_were_undone_while_a_signal_waited(desk):
    leg = desk.flow("x", "broken", undoable=True)
    flow = desk.flow("a", undoable=True).for_each("items", leg, mode="all_settled").wait_for_signal("go")
    desk.fail("broken")
    desk.fail(desk.step("note"), RetryAfter(3600, use_attempt=False))
    run = listening(desk, flow).dispatch({"items": [1]})
    desk.during("undo_x", lambda leg: desk.queuety.signal(run, "note"))
    desk.drain()

    assert desk.cancel(run).compensation == "completed"
    assert desk.names(run)[-1] == "undo_a"


def test_data_that_cannot_merge_fails_the_run_once(desk):
    run = desk.settled(desk.flow().delay(days=1).on_signal("merged"))
    desk.queuety.signal(run, "merged", "text")
    assert "must be a dict" in desk.status(run).error

    desk.queuety.retry_workflow(run)

    assert desk.finish(run).status == "completed"


def test_a_paused_run_keeps_its_signals_and_pruning_keeps_what_they_wrote(desk):
    run = desk.settled(
        listening(desk, desk.flow("a", "b", after=desk.flow().delay(days=1))).prune_state_after(1)
    )
    desk.queuety.pause_workflow(run)
    desk.queuety.signal(run, "note", {"n": 1})
    desk.drain()
    assert desk.names(run) == []

    desk.queuety.resume_workflow(run)

    assert desk.finish(run).state["n"] == 1


def test_reminders_run_once_while_the_wait_is_on(desk):
    reminders = {
        3600: desk.step("broken"),
        timedelta(days=1): desk.step("nudge", {"n": 1}),
        timedelta(days=3): desk.step("late"),
    }
    desk.fail("broken")
    run = desk.settled(desk.flow().wait_for_approval(reminders=reminders).delay(days=9))
    desk.skip(hours=23)
    desk.queuety.pause_workflow(run)
    desk.skip(days=1)
    assert desk.names(run) == []

    desk.queuety.resume_workflow(run)
    desk.drain()
    assert desk.queuety.explain_workflow(run).cause == "signal"
    desk.queuety.approve_workflow(run)

    assert (desk.finish(run).state, desk.names(run)) == ({"approval": {}}, ["nudge"])
    kinds = [event.kind for event in desk.queuety.workflow_timeline(run)]
    assert (kinds.count("reminder_failed"), kinds.count("reminder_completed")) == (1, 1)
