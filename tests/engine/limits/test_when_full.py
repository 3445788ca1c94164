"""``with_limit``: skipping and replacing."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from queuety_celery import Limit
from queuety_celery.store.tables import schema
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

SHOP = Limit("shop", concurrency=1, per="shop")
A, B = {"shop": "a"}, {"shop": "b"}


def test_skip_returns_the_oldest_holder_and_makes_no_run(bench, sync):
    flow = sync.with_limit(Limit("two", concurrency=2), "skip")
    first, second = flow.dispatch(), flow.idempotency_key("second").dispatch()

    assert (flow.dispatch(), flow.idempotency_key("second").dispatch()) == (first, second)
    bench.go(first)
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

    bench.go(first)
    assert bench.status(first).status == "completed"


@pytest.mark.parametrize("when_full", ["skip", "replace"])
def test_where_no_run_holds_a_slot_they_wait(bench, sync, when_full):
    flow = sync.with_limit(SHOP, when_full)
    bench.queuety.set_limit("shop", concurrency=0)

    runs = {flow.dispatch(A), flow.dispatch(A)}

    assert [bench.status(run).wait_type for run in runs] == ["limit"] * (1 if when_full == "skip" else 2)


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.slow_on_mysql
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

    assert bench.story() == [(first, "pull"), (first, "undo"), (third, "pull")]
    for run in (first, second):
        assert bench.status(run).status == "cancelled"
        assert "replaced" in [event.kind for event in bench.queuety.workflow_timeline(run)]


@pytest.mark.slow_on_mysql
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
    assert bench.story()[-2:] == [(first, "undo"), (second, "pull")]


@pytest.mark.databases("mariadb", "mysql")
def test_a_callers_skipped_dispatch_holds_nothing_up(bench, sync):
    flow = sync.with_limit(SHOP, "skip")
    holder = flow.dispatch(A)

    with bench.site.engine.begin() as db:
        assert flow.dispatch(A, connection=db) == holder
        bench.go(holder)
        assert (bench.status(holder).status, bench.counts("shop")) == ("completed", (0, 0))


def test_replace_leaves_the_latest_whatever_the_priorities(bench, sync):
    flow = sync.with_limit(SHOP, "replace")
    first = flow.dispatch(A)
    bench.drain()

    flow.dispatch(A)
    latest = flow.with_priority("high").dispatch(A)
    bench.drain()
    bench.go(latest)

    assert bench.story() == [(first, "pull"), (first, "undo"), (latest, "pull"), (latest, "push")]


def test_replace_undoes_a_failed_run_that_still_has_its_slot(bench, sync, broken):
    flow = sync.on_failure(bench.handler("page")).with_limit(SHOP, "replace")
    first = flow.dispatch(A)
    broken.add("push")
    bench.queuety.signal(first, "go")
    while bench.status(first).status != "failed":
        bench.work()

    second = flow.dispatch(A)
    bench.drain()

    assert bench.story()[2:] == [(first, "page"), (first, "undo"), (second, "pull")]


def test_replace_goes_by_the_last_dispatch_of_a_debounced_run(bench, sync):
    flow = sync.with_limit(SHOP, "replace")
    debounced, direct = flow.debounce("key", 600).dispatch(A), flow.dispatch(A)

    assert flow.debounce("key", 0.001).dispatch(A) == debounced
    wait_for(lambda: debounced in bench.released_runs())
    bench.drain()

    assert [bench.status(run).status for run in (direct, debounced)] == ["cancelled", "waiting_for_signal"]


def test_a_skipped_debounce_leaves_no_row_behind(bench, sync):
    flow = sync.with_limit(SHOP, "skip")
    holder = flow.dispatch(A)
    assert flow.debounce("key", 600).dispatch(A) == holder
    bench.go(holder)

    bench.queuety.purge(0)

    assert bench.rows(schema.debounces.select()) == []


@pytest.mark.databases("mariadb", "mysql")
def test_a_callers_debounce_does_not_hold_up_the_run_that_has_started(bench, sync):
    first = sync.debounce("key", 0.001).dispatch()
    wait_for(bench.released)
    bench.drain()

    with bench.site.engine.begin() as db:
        assert sync.debounce("key", 600).dispatch(connection=db) != first
        bench.go(first)
        assert bench.status(first).status == "completed"


@pytest.mark.databases("mariadb", "mysql")
def test_nobody_waits_for_a_key_that_a_caller_holds(bench, sync, monkeypatch):
    pair = Limit("pair", concurrency=2, per="shop")
    flow = sync.with_limit(Limit("all", concurrency=1)).with_limit(pair)
    first, second = flow.dispatch(A), flow.dispatch(B)
    bench.drain()
    refusals, translate = [], bench.engine.database.translate
    monkeypatch.setattr(
        bench.engine.database, "translate", lambda error: refusals.append(error) or translate(error)
    )

    with bench.site.engine.connect() as db:
        sync.with_limit(pair, "skip").dispatch(B, connection=db)
        bench.go(first)
        db.rollback()

    wait_for(lambda: bench.relay() or bench.released_runs() == [second])
    assert refusals == []


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("how", ["skip", "replace", "debounce"])
@pytest.mark.slow_on_mysql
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
