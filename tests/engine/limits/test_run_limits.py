"""``with_limit``: waiting, skipping and replacing."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from queuety_celery import Limit, PermanentError

pytestmark = pytest.mark.all_databases

SHOP = Limit("shop", concurrency=1, per="shop")
A, B = {"shop": "a"}, {"shop": "b"}


@pytest.fixture
def broken():
    """The names of the handlers that fail."""
    return set()


@pytest.fixture
def sync(bench, broken):
    def step(name):
        def fail_if_broken(state):
            if name in broken:
                raise PermanentError(name)

        return bench.handler(name, does=fail_if_broken)

    return bench.flow(step("pull")).compensate_with(step("undo")).wait_for_signal("go").then(step("push"))


def story(bench):
    return [(call.run, call.name) for call in bench.calls]


def go(bench, run):
    bench.queuety.signal(run, "go")
    bench.drain()


def test_a_run_holds_its_slot_through_waits_and_compensations(bench, sync):
    first, second, other = (sync.with_limit(SHOP).dispatch(payload) for payload in (A, A, B))
    bench.drain()

    waiting = bench.status(second)
    assert (waiting.status, waiting.wait_type, waiting.waiting_for) == ("running", "limit", ["shop"])
    assert f"for this key, and is held by run {first}" in bench.explain(second).message
    bench.queuety.cancel_workflow(first)
    assert bench.released_runs() == [first]
    bench.drain()
    assert story(bench) == [(first, "pull"), (other, "pull"), (first, "undo"), (second, "pull")]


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
    go(bench, first)
    broken.clear()

    if again == "retry":
        bench.queuety.retry_workflow(first)
    else:
        bench.queuety.rewind_workflow(first, 1)
    bench.drain()

    assert bench.status(first).wait_type == "limit"
    go(bench, second)
    assert story(bench)[2:] == [(second, "pull"), (second, "push"), (first, "push")]


def test_forks_and_replays_wait_their_turn(bench, sync):
    run = sync.with_limit(SHOP, "replace").dispatch(A)
    bench.work()

    copy, fork = (
        bench.queuety.replay_workflow(bench.queuety.export_workflow(run)),
        bench.queuety.fork_workflow(run),
    )
    bench.drain()

    assert (story(bench), bench.counts("shop")) == ([(run, "pull")], (1, 2))
    for one in (run, copy, fork):
        go(bench, one)
    assert story(bench) == [(one, name) for one in (run, copy, fork) for name in ("pull", "push")]


def test_a_run_that_is_paused_or_cancelled_while_it_waits_takes_no_slot(bench, sync):
    first, paused, cancelled, last = (sync.with_limit(SHOP).dispatch(A) for _ in range(4))
    bench.queuety.pause_workflow(paused)
    bench.queuety.cancel_workflow(cancelled)

    go(bench, first)
    bench.queuety.resume_workflow(paused)
    go(bench, last)

    assert [run for run, name in story(bench) if name == "pull"] == [first, last, paused]


def test_a_missing_key_fails_the_run(bench, sync):
    for when_full in ("wait", "skip", "replace"):
        status = bench.status(sync.with_limit(SHOP, when_full).dispatch())
        assert (status.status, status.error[:30]) == ("failed", "InvalidState: the limit 'shop'")


def test_skip_returns_the_oldest_holder_and_makes_no_run(bench, sync):
    flow = sync.with_limit(Limit("two", concurrency=2), "skip")
    first, second = flow.dispatch(), flow.idempotency_key("second").dispatch()

    assert (flow.dispatch(), flow.idempotency_key("second").dispatch()) == (first, second)
    go(bench, first)
    third = flow.dispatch()
    assert (flow.dispatch(), len(bench.queuety.list_workflows())) == (second, 3)
    assert third > second


def test_skip_is_exact_in_a_callers_transaction(bench, sync):
    flow = sync.with_limit(SHOP, "skip")
    with bench.site.engine.connect() as db:
        flow.dispatch(A, connection=db)
        db.rollback()
        first = flow.dispatch(A, connection=db)
        assert flow.dispatch(A, connection=db) == first
        db.commit()
        assert (flow.dispatch(A, connection=db), bench.counts("shop")) == (first, (1, 0))
        db.commit()

    go(bench, first)
    assert bench.status(first).status == "completed"


@pytest.mark.parametrize("when_full", ["skip", "replace"])
def test_where_no_run_holds_a_slot_they_wait(bench, sync, when_full):
    flow = sync.with_limit(SHOP, when_full)
    bench.queuety.set_limit("shop", concurrency=0)

    runs = {flow.dispatch(A), flow.dispatch(A)}

    assert [bench.status(run).wait_type for run in runs] == ["limit", "limit"]


@pytest.mark.parametrize("in_transaction", [False, True])
def test_replace_starts_the_latest_once_the_holder_is_undone(bench, sync, in_transaction):
    flow = sync.with_limit(SHOP, "replace")
    first = flow.dispatch(A)
    bench.drain()

    if in_transaction:
        with bench.site.engine.begin() as db:
            second, third = flow.dispatch(A, connection=db), flow.dispatch(A, connection=db)
        bench.work(third)  # out of order
        bench.work(second)
    else:
        second, third = flow.dispatch(A), flow.dispatch(A)
    bench.drain()

    assert story(bench) == [(first, "pull"), (first, "undo"), (third, "pull")]
    for run in (first, second):
        assert bench.status(run).status == "cancelled"
        assert "replaced" in [event.kind for event in bench.queuety.workflow_timeline(run)]


def test_a_replacement_waits_for_an_operator_if_the_undo_fails(bench, sync, broken):
    flow = sync.with_limit(SHOP, "replace")
    first = flow.dispatch(A)
    bench.drain()
    broken.add("undo")

    second = flow.dispatch(A)
    bench.drain()

    explanation = bench.explain(second)
    assert explanation.cause == "limit"
    assert f"Run {first} is being replaced, and could not be undone" in explanation.message
    broken.clear()
    bench.queuety.retry_compensation(first)
    bench.drain()
    assert story(bench)[-2:] == [(first, "undo"), (second, "pull")]


def test_otherwise_a_failed_undo_frees_the_slot(bench, sync, broken):
    first, second = (sync.with_limit(SHOP).dispatch(A) for _ in range(2))
    bench.drain()
    broken.add("undo")

    bench.queuety.cancel_workflow(first)
    bench.drain()

    assert story(bench)[-1] == (second, "pull")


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


def test_a_run_that_waits_for_a_started_run_that_needs_its_slot_is_reported(bench):
    agent = bench.flow(bench.handler("pull")).with_limit(SHOP)
    flow = bench.queuety.workflow("all").start_agents("tasks", agent).wait_for_agents().with_limit(SHOP)

    run = flow.dispatch({**A, "tasks": [1]})
    bench.drain()

    explanation = bench.explain(run)
    assert explanation.cause == "limit"
    assert f"Run {run} in turn waits for run {run + 1}" in explanation.message


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("how", ["skip", "replace", "debounce"])
def test_of_dispatches_at_the_same_moment_one_run_is_left(bench, sync, how, in_transaction):
    barrier = Barrier(4)

    def dispatch(shop):
        flow = sync.debounce(shop, 600) if how == "debounce" else sync.with_limit(SHOP, how)
        barrier.wait()
        if not in_transaction:
            return flow.dispatch({"shop": shop})
        with bench.site.engine.begin() as db:
            return flow.dispatch({"shop": shop}, connection=db)

    sync.with_limit(SHOP).dispatch({"shop": "the limit is in use"})
    with ThreadPoolExecutor(4) as pool:
        rounds = [set(pool.map(dispatch, [shop] * 4)) for shop in "abcde"]
    bench.drain()

    for runs in rounds:
        assert len(runs) == (4 if how == "replace" else 1)
        assert [run for run in runs if bench.status(run).status != "cancelled"] == [max(runs)]
