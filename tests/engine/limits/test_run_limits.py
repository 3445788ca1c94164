"""``with_limit``: a run waits for its slot, and holds it while any of its work goes on."""

import pytest

from queuety_celery import Limit
from queuety_celery.maintenance import stalled_slots
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

SHOP = Limit("shop", concurrency=1, per="shop")
A, B = {"shop": "a"}, {"shop": "b"}


def test_a_run_holds_its_slot_through_waits_and_compensations(bench, sync):
    first, second, other = (sync.with_limit(SHOP).dispatch(payload) for payload in (A, A, B))
    bench.drain()

    waiting = bench.status(second)
    assert (waiting.status, waiting.wait_type, waiting.waiting_for) == ("running", "limit", ["shop"])
    assert f"for this key, and is held by run {first}" in bench.explain(second).message
    bench.queuety.cancel_workflow(first)
    assert bench.released_runs() == [first]
    bench.drain()
    assert bench.story() == [(first, "pull"), (other, "pull"), (first, "undo"), (second, "pull")]


def test_a_cancelled_run_keeps_its_slot_while_its_step_is_in_flight(bench):
    def cancel_itself(state):
        if len(bench.calls) == 1:
            bench.queuety.cancel_workflow(first)
            seen.append(bench.status(second).wait_type)

    flow, seen = bench.flow(bench.handler("pull", does=cancel_itself)).with_limit(SHOP), []
    first, second = flow.dispatch(A), flow.dispatch(A)
    bench.drain()

    assert (seen, bench.status(second).status) == (["limit"], "completed")


@pytest.mark.parametrize("again", ["retry", "rewind"])
def test_a_failed_run_frees_its_slot_and_waits_for_it_again(bench, sync, broken, again):
    broken.add("push")
    first, second = (sync.with_limit(SHOP).dispatch(A) for _ in range(2))
    bench.go(first)
    broken.clear()

    if again == "retry":
        bench.queuety.retry_workflow(first)
    else:
        bench.queuety.rewind_workflow(first, 1)
    bench.drain()

    assert bench.status(first).wait_type == "limit"
    bench.go(second)
    assert bench.story()[2:] == [(second, "pull"), (second, "push"), (first, "push")]


def test_forks_and_replays_wait_their_turn(bench, sync):
    run = sync.with_limit(SHOP, "replace").dispatch(A)
    bench.work()

    copy, fork = (
        bench.queuety.replay_workflow(bench.queuety.export_workflow(run)),
        bench.queuety.fork_workflow(run),
    )
    bench.drain()

    assert (bench.story(), bench.counts("shop")) == ([(run, "pull")], (1, 2))
    for one in (run, copy, fork):
        bench.go(one)
    assert bench.story() == [(one, name) for one in (run, copy, fork) for name in ("pull", "push")]


def test_a_run_that_is_paused_or_cancelled_while_it_waits_takes_no_slot(bench, sync):
    first, paused, cancelled, last = (sync.with_limit(SHOP).dispatch(A) for _ in range(4))
    bench.queuety.pause_workflow(paused)
    bench.queuety.cancel_workflow(cancelled)

    bench.go(first)
    bench.queuety.resume_workflow(paused)
    bench.go(last)

    assert [run for run, name in bench.story() if name == "pull"] == [first, last, paused]


def test_a_missing_key_fails_the_run(bench, sync):
    for when_full in ("wait", "skip", "replace"):
        status = bench.status(sync.with_limit(SHOP, when_full).dispatch())
        assert (status.status, status.error[:30]) == ("failed", "InvalidState: the limit 'shop'")


def test_otherwise_a_failed_undo_frees_the_slot(bench, sync, broken):
    first, second = (sync.with_limit(SHOP).dispatch(A) for _ in range(2))
    bench.drain()
    broken.add("undo")

    bench.queuety.cancel_workflow(first)
    bench.drain()

    assert bench.story()[-1] == (second, "pull")


def test_legs_take_turns_and_one_that_needs_its_parents_slot_fails(bench):
    leg = bench.flow(bench.handler("pull")).with_limit(SHOP)
    parent = bench.queuety.workflow("all").for_each("shops", leg, item_key="shop").with_limit(SHOP)

    fine = parent.dispatch({"shop": "hq", "shops": ["a", "a", "b"]})
    bench.work()
    assert (bench.counts("shop"), bench.explain(fine).cause) == ((3, 1), "limit")
    nested = parent.dispatch({"shop": "c", "shops": ["c"]})
    bench.drain()

    assert bench.status(fine).status == "completed"
    assert "a run holds a slot of the limit 'shop' while" in bench.status(nested).error


def assert_one_fails_for_the_circle(bench, *runs):
    def errors():
        stalled_slots.look(bench.engine)
        bench.drain()
        return [error for run in runs if (error := bench.status(run).error or "").startswith("InvalidState")]

    (error,) = wait_for(errors)
    assert error.startswith(f"InvalidState: the workflows {runs[0]}, {runs[1]} ")


def test_a_run_that_waits_for_a_started_run_that_needs_its_slot_is_failed(bench):
    agent = bench.flow(bench.handler("pull")).with_limit(SHOP)
    flow = bench.queuety.workflow("all").start_agents("tasks", agent).wait_for_agents().with_limit(SHOP)

    run = flow.dispatch({**A, "tasks": [1]})
    bench.drain()

    assert bench.explain(run).cause == "limit"
    assert_one_fails_for_the_circle(bench, run, run + 1)


@pytest.mark.parametrize("how", ["cancel", "retry_compensation"])
def test_a_run_that_has_given_up_its_slot_waits_for_it_to_be_undone(bench, sync, broken, how):
    first, second = (sync.with_limit(SHOP).dispatch(A) for _ in range(2))
    broken.update(["push", "undo"])
    bench.go(first)
    if how == "retry_compensation":
        bench.queuety.cancel_workflow(first)
        second, holder = sync.with_limit(SHOP).dispatch(A), second
        bench.go(holder)
    broken.clear()
    before = len(bench.calls)

    (bench.queuety.cancel_workflow if how == "cancel" else bench.queuety.retry_compensation)(first)
    bench.drain()

    assert (bench.status(first).wait_type, bench.explain(first).cause) == ("limit", "limit")
    bench.go(second)
    assert bench.story()[before:] == [(second, "push"), (first, "undo")]
    assert bench.status(first).compensation == "completed"


def test_a_completed_leg_waits_for_its_slot_to_be_undone(bench, sync):
    parent = (
        bench.queuety.workflow("all").parallel([sync.with_limit(SHOP)]).wait_for_signal("end").dispatch(A)
    )
    bench.drain()
    bench.go(parent + 1)
    holder = sync.with_limit(SHOP).dispatch(A)
    bench.queuety.cancel_workflow(parent)
    bench.drain()

    assert bench.explain(parent).cause == "limit"
    bench.go(holder)
    assert bench.story()[-2:] == [(holder, "push"), (parent + 1, "undo")]
    assert bench.status(parent).compensation == "completed"


def test_a_run_that_never_started_is_cancelled_without_a_slot(bench, sync):
    _, waiting = (sync.on_cancel(bench.handler(f"hook {n}")).with_limit(SHOP).dispatch(A) for n in range(2))

    bench.queuety.cancel_workflow(waiting)
    bench.drain()

    assert (waiting, "hook 1") in bench.story()


def test_a_failed_run_keeps_its_slot_while_its_legs_go_on(bench, sync, broken):
    broken.add("push")
    flow = bench.queuety.workflow("all").for_each("items", sync).with_limit(SHOP)
    first, second = (flow.dispatch({**A, "items": [1, 2]}) for _ in range(2))
    bench.drain()
    one, other = (run for run, _ in bench.story())

    bench.go(one)

    assert (bench.status(first).status, bench.status(second).wait_type) == ("failed", "limit")
    bench.go(other)
    assert [name for _, name in bench.story()] == ["pull", "pull", "push", "push", "pull", "pull"]


def test_a_retry_takes_the_slot_of_the_key_that_a_signal_gave_the_run(bench, sync, broken):
    broken.add("push")
    flow = sync.with_limit(SHOP).on_signal("rename", bench.handler("rename", does=lambda state: B))
    first, _ = flow.dispatch(A), flow.dispatch(A)
    bench.queuety.signal(first, "rename")
    bench.go(first)

    bench.queuety.retry_workflow(first)

    assert (bench.status(first).state["shop"], bench.counts("shop")) == ("b", (2, 0))


def test_the_replay_of_a_run_that_was_cancelled_in_mid_step_is_undone(bench, sync):
    def cancel_and_export(state):
        bench.queuety.cancel_workflow(run)
        exports.append(bench.queuety.export_workflow(run))

    exports = []
    run = sync.then(bench.handler("last", does=cancel_and_export)).with_limit(SHOP).dispatch(A)
    bench.go(run)

    copy = bench.queuety.replay_workflow(exports[0])
    bench.drain()

    assert (bench.story()[-1], bench.status(copy).compensation) == ((copy, "undo"), "completed")


def test_runs_whose_steps_need_each_others_slots_lose_one(bench):
    x, y = Limit("x", concurrency=1), Limit("y", concurrency=1)
    one = bench.flow(bench.handler("needs_y", y)).with_limit(x).dispatch()
    other = bench.flow(bench.handler("needs_x", x)).with_limit(y).dispatch()
    bench.drain()

    assert_one_fails_for_the_circle(bench, one, other)


def test_a_run_keeps_its_slot_while_its_reminder_is_in_flight(bench):
    def end_the_run(state):
        bench.queuety.cancel_workflow(first)
        seen.append(bench.status(second).wait_type)

    flow = bench.flow().wait_for_signal("go", reminders={0: bench.handler("remind", does=end_the_run)})
    seen, (first, second) = [], (flow.with_limit(SHOP).dispatch(A) for _ in range(2))
    wait_for(lambda: bench.drain(first) or seen)

    assert (seen, bench.released_runs()) == (["limit"], [second])
