"""Who gets a slot when, on each database."""

from dataclasses import replace

import pytest

from queuety_celery import NEXT, Limit, RetryAfter, step_context
from queuety_celery.maintenance import limits as limit_upkeep
from queuety_celery.store.tables import schema
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

ONE = Limit("one", concurrency=1)
ACCOUNT = Limit("account", concurrency=1, per="account")


def test_work_over_the_limit_waits_as_a_row_with_no_attempt_and_no_message(bench):
    flow = bench.flow(bench.handler("ship", Limit("two", concurrency=2)))

    runs = [flow.dispatch() for _ in range(5)]

    assert (bench.released_runs(), bench.counts("two"), bench.site.queue_length()) == (runs[:2], (2, 3), 2)
    waiting = bench.status(runs[4])
    assert (waiting.status, waiting.wait_type, waiting.waiting_for) == ("running", "limit", ["two"])
    explanation = bench.explain(runs[4])
    assert explanation.cause == "limit"
    assert f"“two” allows 2 at once, and is held by runs such as {runs[0]}, {runs[1]}" in explanation.message
    bench.work(runs[1])
    assert bench.released_runs() == [runs[0], runs[2]]
    bench.drain()
    assert [event.attempt for event in bench.queuety.workflow_timeline(runs[4]) if event.attempt] == [1]
    assert bench.counts("two") == (0, 0)


def test_each_value_of_per_has_its_own_allowance_and_leaves_no_row(bench):
    flow = bench.flow(bench.handler("sync", Limit("shop", concurrency=1, per=("shop", "id"))))

    runs = [flow.dispatch({"shop": {"id": key}}) for key in (1, "1", True, None, "a", "A", 1, None)]

    assert bench.released_runs() == runs[:6]
    bench.drain()
    assert (len(bench.calls), bench.rows(schema.allowances.select())) == (8, [])


def test_the_order_is_priority_then_turns_then_age(bench):
    flow = bench.flow(bench.handler("call", Limit("fair", concurrency=1, fair_by="tenant")))
    for name in ["a0", "a1", "a2", "a3", "b1", "b2", "c1"]:
        flow.dispatch({"tenant": name[0], "name": name})
    flow.with_priority("low").dispatch({"tenant": "d", "name": "low"})
    flow.with_priority("urgent").dispatch({"tenant": "a", "name": "urgent"})

    bench.drain()

    order = [call.state["name"] for call in bench.calls]
    assert order == ["a0", "urgent", "a1", "b1", "c1", "a2", "b2", "a3", "low"]


@pytest.mark.slow_on_mysql
def test_a_small_tenant_is_not_behind_a_large_fan_out_nor_starves_it(bench):
    call = bench.handler("call", Limit("fair", concurrency=1, fair_by="tenant"))
    bench.queuety.workflow("large").for_each("items", call).dispatch(
        {"tenant": "L", "items": list(range(30))}
    )
    for _ in range(5):
        bench.work()
    for tenant in "bc":
        bench.flow(call, call, call).dispatch({"tenant": tenant})

    bench.drain()

    order = "".join(call.state["tenant"] for call in bench.calls)
    assert order[5:16] == "LLbcLbcLbcL"
    assert [call.item for call in bench.calls if call.item is not None] == list(range(30))


def test_a_job_that_waits_for_one_limit_holds_none_of_the_others(bench):
    other = Limit("other", concurrency=1)
    both, reverse = bench.handler("both", ONE, other), bench.handler("reverse", other, ONE)
    bench.queuety.set_limit("other", concurrency=0)
    held = [bench.flow(name).dispatch() for name in (both, reverse, both)]

    free = bench.flow(bench.handler("alone", ONE)).dispatch()
    bench.drain()

    assert [call.run for call in bench.calls] == [free]
    assert bench.status(held[0]).waiting_for == ["one", "other"]
    assert "has been set to 0" in bench.explain(held[0]).message
    bench.queuety.set_limit("other")
    bench.relay()
    bench.drain()
    assert [call.run for call in bench.calls] == [free, *held]


def test_one_busy_key_neither_blocks_nor_hogs_a_shared_limit(bench):
    flow = bench.flow(bench.handler("ship", Limit("carrier", concurrency=2, fair_by="account"), ACCOUNT))
    for account in "aaaaaabcbc":
        flow.dispatch({"account": account})

    while released := bench.released_runs():
        accounts = [bench.status(run).state["account"] for run in released]
        assert len(set(accounts)) == len(accounts) <= 2
        bench.work()

    order = "".join(call.state["account"] for call in bench.calls)
    assert (set(order[:4]), order[8:]) == (set("abc"), "aa")


def test_in_a_branch_item_is_the_item(bench):
    step = bench.handler("sync", Limit("shop", concurrency=1, per=("item", "shop")))
    items = [{"shop": shop} for shop in "aabbb"]

    run = bench.queuety.workflow("all").for_each("items", step).dispatch({"items": items})

    assert bench.counts("shop") == (2, 3)
    assert (bench.status(run).wait_type, bench.explain(run).cause) == ("limit", "limit")
    bench.drain()
    assert bench.status(run).status == "completed"


def test_a_missing_key_fails_the_step_with_invalid_state(bench):
    flow = bench.flow(bench.handler("sync", ACCOUNT))

    run, caught = flow.dispatch(), flow.on_error("InvalidState", NEXT).dispatch()
    bench.drain()

    assert bench.status(run).error.startswith("InvalidState: the limit 'account' goes by state['account']")
    assert (bench.status(caught).status, bench.calls) == ("completed", [])


def test_a_back_off_holds_no_slot_and_then_waits_like_any_job(bench):
    def fail_once(state):
        if state and step_context().attempt == 1:
            raise RetryAfter(0.05)

    flow = bench.flow(bench.handler("ship", ONE, does=fail_once))
    flaky, other = flow.dispatch({"flaky": True}), flow.dispatch()

    bench.work(flaky)
    wait_for(lambda: bench.released_runs() == [flaky, other])
    bench.work(flaky)

    assert (bench.released_runs(), bench.status(flaky).wait_type) == ([other], "limit")
    bench.drain()
    assert [event.attempt for event in bench.queuety.workflow_timeline(flaky) if event.attempt] == [1, 2]


@pytest.mark.parametrize("which", [0, 1, 2])
@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.slow_on_mysql
def test_cancelling_a_holder_or_a_waiter_lets_the_others_go_on(bench, which, in_transaction):
    flow = bench.flow(bench.handler("ship", ONE))
    runs = [flow.dispatch() for _ in range(4)]

    if in_transaction:
        with bench.site.engine.begin() as db:
            bench.queuety.cancel_workflow(runs.pop(which), connection=db)
    else:
        bench.queuety.cancel_workflow(runs.pop(which))
    bench.drain()

    assert ([call.run for call in bench.calls], bench.counts("one")) == (runs, (0, 0))


def test_a_paused_run_gives_way_and_waits_again(bench):
    flow = bench.flow(bench.handler("ship", ONE))
    paused, other = flow.dispatch(), flow.dispatch()

    bench.queuety.pause_workflow(paused)
    bench.work(paused)
    bench.queuety.resume_workflow(paused)

    assert bench.released_runs() == [other]
    bench.drain()
    assert [call.run for call in bench.calls] == [other, paused]


def test_compensations_hooks_and_signal_handlers_obey_their_limits(bench):
    limited = bench.handler("limited", ACCOUNT)
    flow = bench.flow(bench.handler("plain")).compensate_with(limited).wait_for_signal("never")
    run = flow.on_signal("note", limited).on_cancel(limited).dispatch({"account": 1})
    bench.drain()

    def waits_behind_another(start):
        blocker = bench.flow(limited).dispatch({"account": 1})
        start()
        bench.drain(run)
        assert (bench.counts("account"), bench.explain(run).cause) == ((1, 1), "limit")
        bench.work(blocker)

    waits_behind_another(lambda: bench.queuety.signal(run, "note"))
    bench.drain()
    waits_behind_another(lambda: bench.queuety.cancel_workflow(run))
    waits_behind_another(lambda: None)
    bench.drain()
    assert bench.status(run).compensation == "completed"
    assert [call.name for call in bench.calls if call.run == run] == ["plain", *["limited"] * 3]


def test_a_callers_transaction_locks_no_limit_and_its_job_still_obeys(bench):
    flow = bench.flow(bench.handler("ship", ONE))
    first = flow.dispatch()
    with bench.site.engine.begin() as db:
        second = flow.dispatch(connection=db)

    bench.work(second)

    assert (bench.calls, bench.released_runs(), bench.counts("one")) == ([], [first], (1, 1))


def test_an_override_holds_until_it_is_ended_and_keeps_what_it_does_not_name(bench):
    flow = bench.flow(bench.handler("ship", ONE))
    runs = [flow.dispatch() for _ in range(5)]

    bench.queuety.set_limit("one", concurrency=3)
    bench.queuety.set_limit("one", rate="100/h")
    bench.relay()

    (limit,) = bench.queuety.list_limits()
    assert (limit.concurrency, limit.rate, limit.overridden) == (3, "100/h", True)
    assert bench.released_runs() == runs[:3]
    bench.queuety.set_limit("one")
    bench.work(runs[1])
    assert (bench.counts("one"), bench.queuety.list_limits()[0].overridden) == ((2, 2), False)


def test_new_code_brings_its_numbers_to_a_backlog_of_other_keys(bench):
    flow = bench.flow(bench.handler("sync", ACCOUNT))
    runs = [flow.dispatch({"account": account}) for account in "aaabbb"]

    bench.queuety._registry._limits["account"] = Limit("account", concurrency=2, per="account")
    bench.work(runs[0])
    bench.queuety._registry._limits.clear()  # as in a relay that imports no handlers
    bench.relay()

    assert bench.released_runs() == runs[1:5]


def test_a_job_that_was_queued_by_code_without_the_limit_obeys_it(bench):
    flow, registry = bench.flow(bench.handler("ship")), bench.queuety._registry
    runs = [flow.dispatch() for _ in range(3)]

    registry.add(replace(registry.get("ship"), limits=(ONE,)))
    for run in runs:
        bench.work(run)

    assert (bench.calls, bench.counts("one")) == ([], (1, 2))


def test_the_relay_frees_the_slot_of_a_run_that_was_deleted_by_hand(bench, caplog):
    flow = bench.flow(bench.handler("ship", ONE))
    holder, first_in_line, last = (flow.dispatch() for _ in range(3))
    with bench.site.engine.begin() as db:
        db.execute(schema.jobs.delete().where(schema.jobs.c.run_id != last))

    limit_upkeep.audit(bench.engine, 0)

    assert bench.released_runs() == [last]
    assert f"Workflow {holder} had a place in the limit 'one'" in caplog.text
    assert f"Workflow {first_in_line} had a place" in caplog.text


@pytest.mark.databases("mariadb", "mysql")
def test_a_waiter_whose_row_is_locked_holds_up_no_commit_and_is_released_later(bench):
    flow = bench.flow(bench.handler("ship", Limit("both", concurrency=1, rate="100/s")))
    first, second = flow.dispatch(), flow.dispatch()

    with bench.site.engine.begin() as db:
        db.execute(schema.jobs.select().where(schema.jobs.c.run_id == second).with_for_update())
        bench.work(first)
        assert (bench.status(first).status, bench.released_runs()) == ("completed", [])

    wait_for(lambda: bench.relay() or bench.released_runs() == [second])
    bench.drain()
    assert bench.status(second).status == "completed"


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow_on_mysql
def test_a_waiter_whose_other_allowance_is_locked_is_released_later(bench):
    flow = bench.flow(bench.handler("ship", ONE, ACCOUNT))
    first, second = flow.dispatch({"account": 1}), flow.dispatch({"account": 2})
    (theirs,) = {row.allowance for row in bench.rows(schema.tickets.select()) if row.status == "waiting"}

    with bench.site.engine.begin() as db:
        db.execute(schema.allowances.select().where(schema.allowances.c.id == theirs).with_for_update())
        bench.work(first)
        assert (bench.status(first).status, bench.released_runs()) == ("completed", [])

    bench.relay()
    assert bench.released_runs() == [second]


def test_a_replayed_run_waits_for_a_slot_of_its_own(bench):
    run = bench.flow(bench.handler("ship", ONE)).dispatch()

    copy = bench.queuety.replay_workflow(bench.queuety.export_workflow(run))

    assert (bench.released_runs(), bench.status(copy).wait_type) == ([run], "limit")
    bench.drain()
    assert [call.run for call in bench.calls] == [run, copy]


@pytest.mark.slow_on_mysql
def test_priority_counts_when_a_key_and_a_shared_slot_come_free_together(bench):
    limits = Limit("all", concurrency=1), Limit("each", concurrency=1, per="account")
    flow = bench.flow(bench.handler("ship", *limits))
    for account in "abcdefgh":  # since allowances are locked in the order of their hashes
        holder = flow.dispatch({"account": account})
        urgent = flow.with_priority("urgent").dispatch({"account": account})
        flow.with_priority("low").dispatch({"account": "other"})

        bench.work(holder)

        assert bench.released_runs() == [urgent]
        bench.drain()


def test_equal_dicts_are_one_key(bench):
    flow = bench.flow(bench.handler("sync", Limit("each", concurrency=1, per="shop")))

    flow.dispatch({"shop": {"a": 1, "b": 2}})
    flow.dispatch({"shop": {"b": 2, "a": 1}})

    assert bench.counts("each") == (1, 1)
