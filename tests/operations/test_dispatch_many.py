import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import DefinitionError, InvalidPayload, Limit
from queuety_celery.transport.publisher import Publisher
from tests.support.commits import commands_sent, lose_answer_to_next_commit


@pytest.fixture
def flow(bench):
    return bench.flow(bench.handler("step", does=lambda state: {"seen": state["n"]}))


def payloads(count):
    return [{"n": n} for n in range(count)]


def stored(bench):
    return bench.site.count_rows("queuety_runs")


@pytest.mark.all_databases
def test_ids_come_in_order_and_each_run_is_as_dispatch_makes_it(bench, flow):
    given = [*payloads(3), {"n": "long" * 1000}]
    ids = flow.dispatch_many(iter(given))
    single = flow.dispatch(given[0])
    assert bench.site.queue_length() == 5
    bench.drain()

    assert [bench.status(run).state["seen"] for run in ids] == [payload["n"] for payload in given]
    kinds = [[event.kind for event in bench.queuety.workflow_timeline(run)] for run in (ids[0], single)]
    assert kinds[0] == kinds[1]
    assert flow.dispatch_many([]) == []


def test_round_trips_do_not_grow_with_each_run(bench, flow):
    bench.queuety.list_workflows()  # a process's first call checks the server
    with commands_sent() as sent:
        ids = flow.dispatch_many(payloads(1200))
    assert (len(set(ids)), bench.site.queue_length()) == (1200, 1200)
    assert len(sent) < 30


@pytest.mark.all_databases
def test_keys_that_were_used_or_come_twice_name_the_first_run(bench, flow):
    earlier = flow.idempotency_key("b").dispatch({"n": "earlier"})
    bench.queuety.signal_by_key("limited", "c", "hello", hold_for=60)
    ids = flow.dispatch_many(payloads(5), keys=["a", "b", "a", None, "c"], any_payload=True)

    assert (ids[1], ids[2], len(set(ids)), stored(bench)) == (earlier, ids[0], 4, 4)
    assert [bench.status(run).state["n"] for run in ids] == [0, "earlier", 0, 3, 4]
    assert [signal.name for signal in bench.queuety.workflow_signals(ids[4])] == ["hello"]


@pytest.mark.all_databases
def test_it_joins_the_callers_transaction(bench, flow):
    with bench.site.engine.connect() as db:
        flow.dispatch_many(payloads(3), connection=db)
        db.rollback()
        assert stored(bench) == 0
        ids = flow.dispatch_many(payloads(3), connection=db)
        db.commit()
    bench.drain()
    assert [bench.status(run).status for run in ids] == ["completed"] * 3


@pytest.mark.databases("mariadb", "mysql")
def test_a_key_that_the_callers_snapshot_cannot_see_is_found(bench, flow):
    with bench.site.engine.begin() as db:
        db.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs")
        earlier = flow.idempotency_key("a").dispatch({"n": 0})
        assert flow.dispatch_many(payloads(2), keys=["a", "b"], connection=db)[0] == earlier
    assert stored(bench) == 2


@pytest.mark.databases("mariadb", "mysql")
def test_racing_calls_make_one_run_for_each_key(bench, flow):
    keys = [f"order {n}" for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        orders = [keys, keys[::-1], keys, keys[20:] + keys[:20]]
        found = list(
            pool.map(lambda order: flow.dispatch_many([{"n": key} for key in order], keys=order), orders)
        )

    assert (
        len({pair for order, ids in zip(orders, found, strict=True) for pair in zip(order, ids, strict=True)})
        == 40
    )
    assert (stored(bench), bench.site.count_rows("queuety_jobs")) == (40, 40)


def test_an_unanswered_commit_stores_each_run_once(bench, flow, monkeypatch):
    flow.dispatch({"n": 0})
    lose_answer_to_next_commit(monkeypatch)
    assert (len(set(flow.dispatch_many(payloads(3)))), stored(bench)) == (3, 4)


def test_a_limit_on_runs_holds(bench, flow):
    flow.with_limit(Limit("imports", concurrency=2)).dispatch_many(payloads(5))
    assert bench.counts("imports") == (2, 3)
    bench.drain()
    assert len(bench.calls) == 5


def test_bad_input_is_named_and_nothing_is_stored(bench, flow):
    for arguments, options, error in [
        ([{"n": 1}, {"n": object()}], {}, r"payloads\[1\]\['n'\] is of type object"),
        ({"n": 1}, {}, "payloads must be a list"),
        (payloads(2), {"keys": ["a"]}, "2 payloads and 1 keys"),
        (payloads(2), {"keys": "ab"}, "keys must be a list"),
        (itertools.repeat({}), {}, "at most 100,000"),
    ]:
        with pytest.raises(InvalidPayload, match=error):
            flow.dispatch_many(arguments, **options)
    for unfit, error in [(flow.idempotency_key("a"), "keys="), (flow.debounce("a", 1), "in a loop")]:
        with pytest.raises(DefinitionError, match=error):
            unfit.dispatch_many(payloads(2))
    assert stored(bench) == 0


@pytest.mark.databases("mariadb", "mysql")
def test_a_run_that_only_the_callers_snapshot_has_does_not_take_its_key(bench, flow):
    (old,) = flow.dispatch_many(payloads(1), keys=["a"])
    bench.drain()
    with bench.site.engine.begin() as db:
        db.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs")
        bench.queuety.delete_workflow(old)
        ids = flow.dispatch_many(payloads(2), keys=["a", "b"], connection=db)
    bench.drain()
    assert [bench.status(run).state["seen"] for run in ids] == [0, 1]


def test_a_message_that_cannot_be_published_does_not_hold_back_those_before_it(bench, flow, monkeypatch):
    publish = Publisher._publish_one

    def all_but_one(self, link, message):
        if message.run_headers:
            raise ValueError("only this one")
        publish(self, link, message)

    with bench.site.engine.begin() as db:
        flow.dispatch_many(payloads(5), connection=db)
        flow.dispatch({"n": 5}, connection=db, headers={"tenant": 1})
    monkeypatch.setattr(Publisher, "_publish_one", all_but_one)
    bench.engine.relay.send_due()
    assert bench.site.queue_length() == 5
