"""Slots and waits that would never end by themselves, and dispatches that a limit must not lose."""

import logging
from contextlib import nullcontext

import pytest
from cryptography.fernet import Fernet

from queuety_celery import InvalidTransition, Limit, bulk
from queuety_celery.maintenance import stalled_slots
from queuety_celery.store.tables import schema
from tests.support.tills import charging, declined
from tests.support.workbench import Workbench

pytestmark = pytest.mark.all_databases

ACCOUNT = Limit("account", concurrency=1, per="account")
ANN, BOB = {"account": "ann"}, {"account": "bob"}


def statuses(bench, runs):
    return [bench.status(run).status for run in runs]


def test_a_bulk_cancel_hands_no_slot_to_a_run_that_it_has_yet_to_reach(bench):
    flow = bench.flow(bench.handler("pay")).with_limit(Limit("bank", concurrency=5))
    runs = flow.dispatch_many([{}] * 30)
    *doomed, spared = runs
    wanted = bulk.Filter(name="limited", status="running")

    for run in bulk.apply(bench.queuety, bulk.OPERATIONS[2], wanted, bulk.Report(runs)):
        bench.drain()
        if run == doomed[-1]:
            bench.queuety.pause_workflow(spared)

    assert (bench.calls, set(statuses(bench, doomed))) == ([], {"cancelled"})
    bench.queuety.resume_workflow(spared)
    bench.drain()
    assert bench.story() == [(spared, "pay")]


def test_skip_does_not_give_way_to_a_run_that_is_being_undone(bench, sync):
    flow = sync.with_limit(ACCOUNT, when_full="skip")
    old = flow.dispatch(ANN)
    bench.drain()
    bench.queuety.cancel_workflow(old)

    new = flow.dispatch(ANN)

    assert (new != old, flow.dispatch(ANN)) == (True, new)
    bench.drain()
    assert bench.story() == [(old, "pull"), (old, "undo"), (new, "pull")]


@pytest.mark.parametrize("in_callers_transaction", [False, True])
def test_skip_counts_a_run_that_waits_for_another_limit_and_leaves_a_trace(
    bench, sync, in_callers_transaction
):
    everything = Limit("everything", concurrency=1)
    flow = sync.with_limit(everything).with_limit(ACCOUNT, when_full="skip")
    other = flow.dispatch(BOB)
    bench.drain()
    runs = set()

    for number in range(7):
        with bench.site.engine.begin() if in_callers_transaction else nullcontext() as db:
            runs.add(flow.idempotency_key(f"edit {number}").dispatch(ANN, connection=db))

    (run,) = runs
    bench.go(other)
    assert sorted(one.note for one in bench.events(run, "dispatch_skipped")) == [
        f"with the key edit {n}" for n in range(1, 7)
    ]
    assert bench.status(run).status == "waiting_for_signal"


@pytest.mark.parametrize("leg_name", ["payout", "limited"])
def test_replace_spares_a_leg(bench, sync, leg_name):
    leg = bench.queuety.workflow(leg_name).wait_for_signal("go").with_limit(ACCOUNT)
    order = bench.queuety.workflow("order").parallel([leg]).dispatch(ANN)
    bench.drain()

    first, second = (sync.with_limit(ACCOUNT, when_full="replace").dispatch(ANN) for _ in range(2))
    bench.drain()

    assert statuses(bench, [order, order + 1, first, second]) == [
        "running",
        "waiting_for_signal",
        "cancelled",
        "running",
    ]


def test_a_failed_run_keeps_its_slot_while_a_leg_of_its_leg_is_live(desk):
    inner = desk.queuety.workflow("inner").wait_for_signal("go")
    outer = desk.queuety.workflow("outer").parallel([inner, desk.step("refuse", declined)])
    failed = desk.run(desk.flow().parallel([outer]).with_limit(ACCOUNT), ANN)
    waiter = desk.settled(desk.flow("work").with_limit(ACCOUNT), ANN)
    assert (failed.status, desk.status(waiter).wait_type) == ("failed", "limit")

    desk.queuety.signal(desk.queuety.list_workflows(name="inner")[0].workflow_id, "go")

    assert desk.finish(waiter).status == "completed"


@pytest.mark.parametrize("by", ["update_state", "a signal"])
def test_a_run_that_is_given_another_key_waits_for_that_keys_slot(bench, by):
    flow = (
        bench.flow().wait_for_signal("go").then(bench.handler("work")).with_limit(ACCOUNT).on_signal("move")
    )
    ann, bob, second_ann = flow.dispatch(ANN), flow.dispatch(BOB), flow.dispatch(ANN)
    bench.drain()

    if by == "update_state":
        bench.queuety.update_state(ann, BOB)
    else:
        bench.queuety.signal(ann, "move", BOB)
    for run in (ann, second_ann, bob):
        bench.go(run)

    assert bench.story() == [(second_ann, "work"), (bob, "work"), (ann, "work")]


def test_a_run_that_owes_a_refund_keeps_its_key(desk):
    run = desk.settled(charging(desk).wait_for_approval().with_limit(ACCOUNT), ANN)

    with pytest.raises(InvalidTransition, match="another key of the limit 'account'"):
        desk.queuety.update_state(run, BOB)


@pytest.fixture(params=["damaged", "key lost"])
def spoiled(request, lab, bench):
    """A process, a run that it cannot read and that holds a slot, and a call that mends the run."""

    def process(*keys):
        return Workbench(
            lab.site(url=bench.site.database_url, migrate=False, settings={"queuety_encryption_keys": keys})
        )

    keys = [Fernet.generate_key() for _ in range(2)]
    first = process(keys[0]) if request.param == "key lost" else bench
    flow = (
        first.flow().wait_for_signal("go").then(first.handler("work")).with_limit(Limit("one", concurrency=1))
    )
    run = flow.dispatch()
    first.drain()
    if request.param == "key lost":
        return process(keys[1]), run, lambda: process(*keys)

    def set_step(step):
        with bench.site.engine.begin() as db:
            db.execute(schema.runs.update().where(schema.runs.c.id == run).values(step=step))
        return bench

    return set_step(99), run, lambda: set_step(0)


def waiter_behind(process):
    run = process.flow().wait_for_signal("go").with_limit(Limit("one", concurrency=1)).dispatch()
    assert "a relay will" in process.explain(run).message
    assert stalled_slots.look(process.engine)[0]
    process.drain()
    assert process.status(run).status == "waiting_for_signal"
    return run


def test_a_run_that_cannot_be_read_stops_alone_and_can_be_deleted(spoiled, caplog):
    process, run, _ = spoiled

    waiter = waiter_behind(process)

    assert any(
        f"Workflow {run} cannot be read" in one.getMessage() and one.levelno == logging.ERROR
        for one in caplog.records
    )
    assert [one.workflow_id for one in process.queuety.list_workflows()] == [waiter, run]
    explanation = process.queuety.explain_workflow(run)
    assert (explanation.cause, explanation.actions) == ("unreadable", ("delete_workflow",))
    report = bulk.Report([run, waiter])
    list(bulk.apply(process.queuety, bulk.OPERATIONS[2], bulk.Filter(name="limited"), report))
    assert ([one["workflow_id"] for one in report.refused], report.changed) == ([run], [waiter])
    assert process.queuety.purge(0) == 1
    process.queuety.delete_workflow(run)
    assert process.queuety.list_workflows() == []


def test_once_it_can_be_read_again_it_waits_for_a_slot(spoiled):
    process, run, mend = spoiled
    waiter = waiter_behind(process)
    process = mend()
    if process.queuety._registry.get("work") is None:
        process.handler("work")

    process.go(run)
    assert (process.calls, process.status(run).waiting_for) == ([], ["go"])
    process.go(waiter)

    assert process.story() == [(run, "work")]


def transfers(desk):
    """Each holds its own account, and has a leg that needs the other's."""
    credit = desk.queuety.workflow("credit").then(desk.step("credit")).compensate_with(desk.step("take_back"))
    flow = desk.flow().wait_for_signal("go").for_each("to", credit.with_limit(ACCOUNT), item_key="account")
    return flow.wait_for_signal("done").with_limit(ACCOUNT)


def test_a_refund_borrows_the_slot_of_a_run_that_waits_for_it(desk):
    flow = transfers(desk)
    first = desk.settled(flow, {**ANN, "to": ["bob"]})
    desk.queuety.signal(first, "go")
    desk.drain()
    second = desk.settled(flow, {**BOB, "to": ["ann"]})
    desk.queuety.signal(second, "go")
    desk.drain()

    assert desk.cancel(first).compensation == "completed"

    desk.queuety.signal(second, "done")
    assert desk.finish(second).status == "completed"
    assert [call.name for call in desk.calls] == ["credit", "take_back", "credit"]


def test_runs_that_need_each_others_slots_fail_one_and_say_so(desk):
    runs = [
        desk.settled(transfers(desk), payload) for payload in ({**ANN, "to": ["bob"]}, {**BOB, "to": ["ann"]})
    ]
    for run in runs:
        desk.queuety.signal(run, "go")
        desk.queuety.signal(run, "done")

    ended = sorted(map(desk.finish, runs), key=lambda run: run.status)

    assert [run.status for run in ended] == ["completed", "failed"]
    assert "wait for each other" in ended[1].error


@pytest.mark.parametrize("count", [2, 3])
def test_a_circle_of_waits_fails_the_run_that_closes_it(bench, count):
    flow = bench.flow().wait_for_signal("who").wait_for_workflow("other", "result")
    runs = [flow.dispatch() for _ in range(count)]

    for run, other in zip(runs, [*runs[1:], runs[0]], strict=True):
        bench.queuety.signal(run, "who", {"other": other})

    assert statuses(bench, runs) == [*["waiting_for_workflows"] * (count - 1), "failed"]
    assert f"the workflows {', '.join(map(str, runs))} wait for each other" in bench.status(runs[-1]).error


def test_a_wait_that_another_run_can_end_is_no_circle(desk):
    flow = desk.flow().wait_for_signal("who").wait_for_workflows("others", "any", "result")
    first, second, free = flow.dispatch(), flow.dispatch(), desk.flow().delay(60).dispatch()
    desk.queuety.signal(first, "who", {"others": [second]})
    desk.queuety.signal(second, "who", {"others": [first, free]})

    assert desk.finish(first).status == "completed"


@pytest.mark.slow
def test_an_urgent_job_that_needs_two_busy_limits_is_not_overtaken_for_long(bench):
    left, right = Limit("left", concurrency=1), Limit("right", concurrency=1)
    flows = [bench.flow(bench.handler(limit.name, limit)) for limit in (left, right)]
    for _ in range(15):
        for flow in flows:
            flow.dispatch()
    bench.flow(bench.handler("both", left, right, priority="high")).dispatch()

    bench.drain()

    assert len(bench.calls) == 31
    assert [call.name for call in bench.calls].index("both") <= 6


def test_a_failure_in_a_callers_transaction_is_logged_after_its_commit(bench, caplog):
    flow = bench.flow(bench.handler("pay")).with_limit(ACCOUNT)
    with bench.site.engine.begin() as db:
        run = flow.dispatch(connection=db)
    assert caplog.records == []

    bench.drain()

    (logged,) = (one.getMessage() for one in caplog.records if one.levelno == logging.ERROR)
    assert logged.startswith(f"Workflow {run} (limited) failed at step 'pay'. InvalidState")
