import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queuety_celery import DefinitionError, Limit, PermanentError, step_context
from queuety_celery.maintenance.expired_leases import LeaseRecovery
from queuety_celery.store.queries import branches
from queuety_celery.store.tables import schema
from tests.app import fanning
from tests.support.commits import lose_answer_to_next_commit
from tests.support.desk import overrun
from tests.support.waiting import wait_for

TEN = list(range(10))


def dispatch(bench, handler, items=TEN, **options):
    flow = bench.queuety.workflow("import").for_each("items", handler, "out", **{"batch_size": 4, **options})
    return flow.dispatch({"items": items})


def outputs(bench, run):
    return [result["output"] for result in bench.status(run).state["out"]["results"]]


def refusing(bad):
    def does(item):
        if item in bad:
            raise PermanentError(f"{item} is bad")
        return item

    return does


@pytest.mark.all_databases
def test_each_item_keeps_its_result_its_event_and_its_key(bench):
    def describe(item):
        context = step_context()
        return [context.item_index, context.attempt, context.idempotency_key, "x" * 100 * item]

    run = dispatch(bench, bench.item_handler("describe", describe))
    bench.drain()

    assert bench.tasks == 3 + 1  # and the join
    assert [(index, attempt, len(text)) for index, attempt, _, text in outputs(bench, run)] == [
        (item, 1, 100 * item) for item in TEN
    ]
    assert len({output[2] for output in outputs(bench, run)}) == 10
    assert [event.output for event in bench.events(run, "branch_completed")] == outputs(bench, run)


@pytest.mark.all_databases
def test_a_long_output_is_stored_once_while_the_step_runs(bench):
    dispatch(bench, bench.item_handler("long", lambda item: f"{item}" * 1000))
    bench.work()

    stored = [row.output for row in bench.rows(schema.branches.select()) if row.output]
    assert len(stored) == 4
    assert max(map(len, stored)) < 10


@pytest.mark.parametrize("bad", [refusing({5}), lambda item: object() if item == 5 else item])
def test_a_bad_item_fails_alone(bench, bad):
    run = dispatch(bench, bench.item_handler("picky", bad), mode="all_settled")
    bench.drain()

    assert [failure["index"] for failure in bench.status(run).state["out"]["failures"]] == [5]
    assert outputs(bench, run) == [item for item in TEN if item != 5]
    assert sorted(bench.items()) == TEN


def test_an_item_is_tried_again_alone_under_its_key_while_its_batch_goes_on(bench):
    keys = []

    def flaky(item):
        if item == 1:
            keys.append(step_context().idempotency_key)
            if step_context().attempt < 3:
                raise ConnectionError("down")
        return step_context().attempt

    run = dispatch(bench, bench.item_handler("flaky", flaky, backoff=[0]), batch_size=10)
    bench.drain()

    assert bench.items() == [*TEN, 1, 1]
    assert (outputs(bench, run), len(set(keys))) == ([1, 3, *[1] * 8], 1)


def test_a_retry_of_the_run_repeats_only_what_has_not_succeeded(bench):
    bad = {5}
    run = dispatch(bench, bench.item_handler("picky", refusing(bad)))
    bench.drain()
    assert (bench.status(run).status, bench.items()) == ("failed", TEN[:6])
    bad.clear()
    bench.queuety.retry_workflow(run)
    bench.drain()

    assert (outputs(bench, run), sorted(bench.items())) == (TEN, sorted([*TEN, 5]))


def test_a_batch_that_is_running_at_a_retry_is_not_started_again(bench):
    bad = {4}

    def does(item):
        if item == 1:
            bench.work()  # the second batch, which fails the run
            bad.clear()
            bench.queuety.retry_workflow(run)
        return refusing(bad)(item)

    run = dispatch(bench, bench.item_handler("picky", does))
    bench.drain()

    assert (outputs(bench, run), sorted(bench.items())) == (TEN, sorted([*TEN, 4]))


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_pause_or_a_cancel_stops_a_batch_at_the_next_item(bench, action):
    def does(item):
        if item == 1:
            getattr(bench.queuety, f"{action}_workflow")(run)
            time.sleep(0.001)  # a batch looks once in a millisecond
        return item

    run = dispatch(bench, bench.item_handler("item", does))
    bench.drain()
    assert (bench.items(), bench.status(run).progress["succeeded"]) == ([0, 1], 2)
    if action == "pause":
        bench.queuety.resume_workflow(run)
        bench.drain()
        assert (outputs(bench, run), sorted(bench.items())) == (TEN, TEN)


def test_a_timeout_is_for_each_item(bench):
    slow = bench.item_handler("slow", lambda item: item == 2 and overrun(1.1), timeout=1, max_attempts=1)
    run = dispatch(bench, slow, mode="all_settled")
    bench.drain()

    (failure,) = bench.status(run).state["out"]["failures"]
    assert (failure["index"], failure["error_message"].partition(":")[0]) == (2, "StepTimeout")
    assert sorted(bench.items()) == TEN


def test_no_item_starts_once_a_quorum_is_reached(bench):
    dispatch(bench, bench.item_handler("item"), mode="quorum", quorum=3)
    bench.drain()
    assert bench.items() == [0, 1, 2]


def test_max_concurrency_holds_while_batches_break_up(bench):
    def flaky(item):
        assert len(bench.site.jobs(run)) <= 2
        if item % 3 == 0 and step_context().attempt == 1:
            raise ConnectionError("down")
        return item

    run = dispatch(bench, bench.item_handler("flaky", flaky, backoff=[0], max_attempts=2), max_concurrency=2)
    bench.drain()

    assert outputs(bench, run) == TEN
    assert len(bench.events(run, "attempt_failed")) == 4


@pytest.mark.parametrize("known_at_dispatch", [True, False])
def test_each_item_under_a_limit_takes_a_slot(bench, known_at_dispatch):
    def declare():
        bench.item_handler("call", lambda item: bench.counts("api")[0], limits=[Limit("api", concurrency=1)])

    known_at_dispatch and declare()
    run = dispatch(bench, "call")
    known_at_dispatch or declare()
    bench.drain()

    assert outputs(bench, run) == [1] * 10


@pytest.mark.all_databases
def test_a_transactional_item_commits_with_its_own_result(bench):
    def pay(item):
        step_context().connection.execute(
            schema.lanes.insert().values(
                queue=f"item {item}", priority="normal", probed_at=0, unanswered=item
            )
        )
        return refusing({2})(item)

    dispatch(bench, bench.item_handler("pay", pay, transactional=True), mode="all_settled")
    bench.drain()

    paid = bench.rows(sqlalchemy.select(schema.lanes.c.unanswered))
    assert (sorted(item for (item,) in paid), bench.tasks) == ([0, 1, *TEN[3:]], 3 + 1)


def test_an_unanswered_commit_records_no_item_twice(bench, monkeypatch):
    def does(item):
        if item == 1:
            lose_answer_to_next_commit(monkeypatch)
        return refusing({1})(item)

    run = dispatch(bench, bench.item_handler("picky", does), mode="all_settled", batch_size=10)
    bench.work()
    wait_for(bench.released)
    bench.drain()

    assert (bench.items(), len(bench.events(run, "branch_completed"))) == (TEN, 9)


def test_an_export_in_the_middle_of_a_batch_goes_on(bench):
    exports = []
    handler = bench.item_handler(
        "item", lambda item: exports.append(bench.queuety.export_workflow(run)) or item
    )
    run = dispatch(bench, handler)
    bench.drain()
    copy = bench.queuety.replay_workflow(json.dumps(exports[5]))
    bench.drain()

    assert (exports[5]["version"], outputs(bench, copy)) == (3, TEN)


def test_a_dead_workers_items_use_no_attempt_and_then_run_one_to_a_task(private_site):
    site = private_site
    doomed = site.start_worker()
    site.gates.hold("c")
    flow = (
        site.queuety.workflow("import").max_attempts(1).for_each("items", fanning.shout, "out", batch_size=5)
    )
    run = flow.dispatch({"items": list("abcde")})
    first = site.effects.wait_for(run, "c")
    doomed.kill()
    site.gates.release("c")
    site.start_worker()

    assert [result["output"] for result in site.finish(run).state["out"]["results"]] == list("ABCDE")
    again = site.effects.of(run, "c")[1]
    assert (again.attempt, again.idempotency_key) == (1, first.idempotency_key)
    events = [event for event in site.queuety.workflow_timeline(run) if event.kind == "branch_completed"]
    assert len({event.task_id for event in events if event.branch >= 2}) == 3


def test_the_kit_runs_batches_and_bad_sizes_are_refused(desk):
    flow, double = desk.queuety.workflow("each"), desk.step("double", lambda state, item, index: item * 2)
    status = desk.run(flow.for_each("items", double, "out", batch_size=4), {"items": TEN})
    assert [result["output"] for result in status.state["out"]["results"]] == [item * 2 for item in TEN]
    with pytest.raises(DefinitionError, match="batch_size"):
        flow.for_each("items", double, batch_size=0)
    with pytest.raises(DefinitionError, match="each of its legs is a run"):
        flow.for_each("items", desk.flow("a"), batch_size=2)


def test_a_batch_that_reads_its_items_late_is_never_given_those_of_the_next_step(bench, monkeypatch):
    flow = bench.queuety.workflow("two")
    flow = flow.for_each("debts", bench.item_handler("pay"), "paid", batch_size=2, mode="first_success")
    flow.for_each("people", bench.item_handler("mail")).dispatch({"debts": TEN[:4], "people": list("abcd")})
    read = branches.items

    def read_late(*arguments):
        monkeypatch.undo()
        bench.work()  # the other batch
        bench.work()  # the join
        return read(*arguments)

    monkeypatch.setattr(branches, "items", read_late)
    bench.drain()

    assert [call.item for call in bench.calls if call.name == "pay"] == [2]


def test_no_item_starts_after_a_cancel_that_came_while_a_retry_was_published(bench, monkeypatch):
    run = dispatch(bench, bench.item_handler("item", lambda item: 1 / item, backoff=[0]))
    bench.before_next_publish(monkeypatch, lambda: bench.queuety.cancel_workflow(run))
    bench.drain()
    assert bench.items() == [0]


def test_an_item_that_cannot_be_interrupted_is_waited_for(bench):
    def outlast(item):
        if item == 2:
            time.sleep(0.3)
            LeaseRecovery(bench.engine, 0).run(bench.engine.view(run).now)

    slow = bench.item_handler("slow", outlast, timeout=0.1, max_attempts=1, backoff=[0])
    run = dispatch(bench, slow, TEN[:4], mode="all_settled")

    with ThreadPoolExecutor() as threads:  # where no signal reaches a handler
        threads.submit(bench.work).result()
    bench.drain()

    assert bench.status(run).state["out"]["succeeded"] == 4
    assert bench.items() == TEN[:4]


def test_a_partial_compensation_could_see_every_item_that_has_returned(bench):
    recorded = []
    pay = bench.item_handler("pay", lambda item: recorded.append(bench.status(run).progress["succeeded"]))
    flow = bench.queuety.workflow("pay").for_each("items", pay, batch_size=10)
    run = flow.compensate_with(bench.handler("refund"), partial=True).dispatch({"items": TEN})
    bench.drain()
    assert recorded == TEN
