import random
from datetime import datetime, timedelta, timezone

import pytest

from queuety_celery import DefinitionError, Limit, QueuetyError
from queuety_celery.store.queries import search
from tests.support.cli import cli, cli_json


def found(queuety, **filters):
    return [run.workflow_id for run in queuety.list_workflows(**filters)]


@pytest.mark.all_databases
def test_values_are_compared_exactly_and_follow_the_state(bench):
    move = bench.handler("move", does=lambda state: {"customer": "new", "address": {"city": "Oslo"}})
    flow = (
        bench.queuety.workflow("order")
        .search_by("customer", ("address", "city"))
        .wait_for_signal("go")
        .then(move)
    )
    values = [7, "7", "ada", "Ada", "ada ", "%", 1, "é" * 5000]
    runs = flow.dispatch_many([{"customer": value} for value in [*values, True, 1.0, None, [7]]])
    queuety = bench.queuety

    assert [found(queuety, where={"customer": value}) for value in values] == [[run] for run in runs[:8]]
    assert found(queuety, where={"customer": [7, "ada", 8]}) == [runs[2], runs[0]]
    assert found(queuety, where={"customer": []}) == found(queuety, where={"other": 7}) == []
    bench.go(runs[0])
    assert found(queuety, where={"customer": 7}) == []
    assert found(queuety, where={"customer": "new", ("address", "city"): "Oslo"}) == [runs[0]]
    copy = queuety.fork_workflow(runs[2])
    replayed = queuety.replay_workflow(queuety.export_workflow(runs[2]))
    assert found(queuety, where={"customer": "ada"}) == [replayed, copy, runs[2]]
    queuety.delete_workflow(runs[0])
    assert bench.site.count_rows("queuety_search") == 2 * 13


@pytest.mark.all_databases
@pytest.mark.parametrize("rare", [3, 2000])
@pytest.mark.slow_on_mysql
def test_any_mix_of_filters_finds_what_a_scan_finds(bench, monkeypatch, rare):
    monkeypatch.setattr(search, "_RARE", rare)
    queuety, dice, facts = bench.queuety, random.Random(1), {}
    for number in range(24):
        name, customer, key = (
            dice.choice("ab"),
            dice.randrange(3),
            dice.choice(["o_", "o%", "O_", "é"]) + str(number),
        )
        flow = queuety.workflow(name).search_by("customer").idempotency_key(key)
        flow = dice.choice([flow.wait_for_signal("go"), flow.delay(days=1), flow.delay(0)])
        facts[flow.dispatch({"customer": customer})] = (customer, key)
    bench.drain()
    runs = [bench.status(run) for run in reversed(facts)]
    filters = {
        "name": (lambda run: run.name, lambda run, name: run.name == name),
        "status": (lambda run: run.status, lambda run, status: run.status == status),
        "wait_type": (lambda run: run.wait_type or "limit", lambda run, kind: run.wait_type == kind),
        "key_prefix": (
            lambda run: run.idempotency_key[:2],
            lambda run, start: run.idempotency_key.startswith(start),
        ),
        "created_after": (lambda run: run.created_at, lambda run, time: run.created_at > time),
        "created_before": (lambda run: run.created_at, lambda run, time: run.created_at < time),
        "before": (lambda run: run.workflow_id, lambda run, before: run.workflow_id < before),
        "where": (
            lambda run: {"customer": [run.state["customer"], 2]},
            lambda run, where: run.state["customer"] in where["customer"],
        ),
    }
    for _ in range(60):
        wanted = {
            name: filters[name][0](dice.choice(runs))
            for name in dice.sample(list(filters), dice.randint(1, 3))
        }
        fitting = [
            run.workflow_id for run in runs if all(filters[name][1](run, one) for name, one in wanted.items())
        ]
        assert found(queuety, limit=4, **wanted) == fitting[:4], wanted


@pytest.mark.all_databases
def test_wait_type_agrees_with_the_status(bench):
    queuety, flow = bench.queuety, bench.queuety.workflow("w")
    one_at_a_time = flow.with_limit(Limit("one", concurrency=1)).wait_for_signal("go")
    runs = {
        "signal": one_at_a_time.dispatch(),
        "limit": one_at_a_time.dispatch(),
        "delay": flow.delay(days=1).dispatch(),
        "handler": flow.then("not_deployed").dispatch(),
    }
    runs["workflow"] = flow.wait_for_workflow("other").dispatch({"other": runs["delay"]})
    bench.drain()
    for wait_type, run in runs.items():
        assert (bench.status(run).wait_type, found(queuety, wait_type=wait_type)) == (wait_type, [run])


def test_bad_filters_name_their_fault(desk):
    for filters, problem in [
        ({"where": {"a": 1.5}}, "text, an integer"),
        ({"where": {"a": list(range(101))}}, "up to 100"),
        ({"where": [1]}, "a dict"),
        ({"created_after": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"wait_type": "sleep"}, "'delay'"),
    ]:
        with pytest.raises(QueuetyError, match=problem):
            desk.queuety.list_workflows(**filters)
    with pytest.raises(DefinitionError, match="search_by"):
        desk.flow("a").search_by()


def test_the_command_line_has_the_same_filters(bench):
    flow = bench.queuety.workflow("order").search_by("customer", ("address", "city")).wait_for_signal("go")
    payloads = [{"customer": 7}, {"customer": "7", "address": {"city": "Oslo"}}, {"customer": 8}]
    runs = flow.dispatch_many(payloads, keys=["shop-1", "shop-2", "till-1"])
    tomorrow = f"{datetime.now(timezone.utc) + timedelta(days=2):%Y-%m-%d}"

    def listed(*options):
        return sorted(run["workflow_id"] for run in cli_json(bench.site, "list", *options))

    assert listed("--where", "customer=7") == listed("--key-prefix", "shop-") == runs[:2]
    assert listed("--where", "customer = 7", "--where", "address.city=Oslo") == [runs[1]]
    assert listed("--created-before", tomorrow, "--wait-type", "signal") == runs
    assert listed("--created-after", tomorrow) == []
    assert "like customer=7" in cli(bench.site, "list", "--where", "7", expect=2).output
    assert cli_json(bench.site, "cancel", "--where", "customer=8", "--yes")["changed"] == [runs[2]]


def test_a_dry_run_of_a_purge_counts_what_the_purge_deletes(bench):
    child = bench.queuety.workflow("child").then(bench.handler("step"))
    for flow in (
        bench.flow().run_workflow("child", child),
        bench.flow().run_workflow("child", child).wait_for_signal("go"),
    ):
        flow.dispatch()
    bench.drain()
    counted = cli_json(bench.site, "purge", "--older-than", "0s", "--dry-run")
    assert bench.site.count_rows("queuety_runs") == 4
    purged = cli_json(bench.site, "purge", "--older-than", "0s", "--yes")
    assert (counted, purged) == ({"deleted": 0, "would_delete": 2}, {"deleted": 2})
