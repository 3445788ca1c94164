import os
from collections import Counter
from decimal import Decimal

import pytest
import sqlalchemy

from tests.app import basic, fanning
from tests.support.fans import let_queue_drain, wait_for_recorded_branches


def shouting(site, **options):
    return site.queuety.workflow("shouting").for_each("items", fanning.shout, "out", **options)


def result(index, item):
    return {"index": index, "item": item, "output": item.upper()}


@pytest.mark.parametrize("mode", ["all", "all_settled"])
def test_no_one_and_two_items_give_the_same_shape(site, mode):
    flow = site.queuety.workflow("sizes").for_each("items", fanning.shout, mode=mode, name="each")
    for items in ([], ["a"], ["a", "b"]):
        status = site.finish(flow.then(basic.increment).dispatch({"items": items}))
        results = [result(index, item) for index, item in enumerate(items)]
        aggregate = status.state["each_results"]

        assert (status.status, status.state["count"]) == ("completed", 1)
        assert aggregate.pop("winner") in (results or [None])
        assert aggregate == {
            "mode": mode,
            "quorum": None,
            "total": len(items),
            "succeeded": len(items),
            "failed": 0,
            "results": results,
            "failures": [],
        }


@pytest.mark.all_databases
def test_items_and_outputs_of_any_type_come_back_exactly(site):
    items = [None, 0, False, "", [], {"_kept": 1}, Decimal("1.10"), b"\xff", "null"]
    flow = site.queuety.workflow("values").for_each("items", fanning.echo)
    results = site.finish(flow.dispatch({"items": items})).state["0_results"]["results"]

    assert repr([(entry["item"], entry["output"]) for entry in results]) == repr([(i, i) for i in items])


@pytest.mark.all_databases
def test_all_settled_lists_results_and_failures_in_index_order(site):
    site.gates.hold("a")
    site.faults.inject("b")
    site.faults.inject("d", permanent=True)
    run = shouting(site, mode="all_settled").dispatch({"items": list("abcd")})
    wait_for_recorded_branches(site, run, 1)
    site.gates.release("a")
    out = site.finish(run).state["out"]

    assert (out["succeeded"], out["failed"], out["results"]) == (2, 2, [result(0, "a"), result(2, "c")])
    assert [(failure["index"], failure["item"]) for failure in out["failures"]] == [(1, "b"), (3, "d")]
    assert "b is down" in out["failures"][0]["error_message"]
    assert Counter(site.effects.names(run)) == {"a": 1, "b": 3, "c": 1, "d": 1}


def test_all_settled_completes_when_every_branch_fails(site):
    site.faults.inject("a", permanent=True)
    status = site.finish(shouting(site, mode="all_settled").dispatch({"items": ["a", "a"]}))

    assert (status.status, status.state["out"]["failed"]) == ("completed", 2)
    assert status.state["out"]["winner"] is None


def test_first_success_drops_a_late_result(site):
    site.gates.hold("slow")
    site.gates.hold("quick")
    run = shouting(site, mode="first_success").then(basic.look).dispatch({"items": ["slow", "quick"]})
    site.effects.wait_for(run, "slow")
    site.gates.release("quick")
    settled = site.finish(run)
    site.gates.release("slow")
    site.effects.wait_for(run, "slow", phase="finished")
    let_queue_drain(site)

    assert (settled.status, settled.state["out"]["winner"]) == ("completed", result(1, "quick"))
    assert settled.state["out"]["results"] == [result(1, "quick")]
    assert site.status(run).state == settled.state
    assert len(site.effects.of(run, "look")) == 1


@pytest.mark.parametrize(("mode", "quorum", "started"), [("first_success", None, "ab"), ("quorum", 2, "abc")])
def test_no_branch_starts_once_the_step_has_settled(site, mode, quorum, started):
    site.faults.inject("a", permanent=True)
    run = shouting(site, mode=mode, quorum=quorum, max_concurrency=1).dispatch({"items": list("abcde")})
    out = site.finish(run).state["out"]

    assert (out["mode"], out["quorum"], out["total"], out["failed"]) == (mode, quorum, 5, 1)
    assert (out["succeeded"], out["winner"]) == (len(started) - 1, result(1, "b"))
    assert site.effects.names(run) == list(started)


@pytest.mark.parametrize(
    ("mode", "quorum", "started"), [("all", None, "a"), ("quorum", 3, "ab"), ("first_success", None, "abcd")]
)
def test_the_run_fails_as_soon_as_the_mode_is_out_of_reach(site, mode, quorum, started):
    for item in "abcd":
        site.faults.inject(item, permanent=True)
    run = shouting(site, mode=mode, quorum=quorum, max_concurrency=1).dispatch({"items": list("abcd")})
    status = site.finish(run)

    assert status.status == "failed"
    assert f"{started[-1]} was refused" in status.error
    assert site.effects.names(run) == list(started)


def test_a_list_that_cannot_be_fanned_out_fails_the_run_with_the_reason(site):
    cases = [
        ({}, {}, ["'items'"]),
        ({}, {"items": "ab"}, ["'items'", "list"]),
        ({}, {"items": {"a": 1}}, ["'items'", "list"]),
        ({}, {"items": None}, ["'items'", "list"]),
        ({"mode": "quorum", "quorum": 3}, {"items": ["a", "b"]}, ["quorum", "needs 3", "2 items"]),
        ({"mode": "first_success"}, {"items": []}, ["first_success", "0 items"]),
    ]
    for options, payload, words in cases:
        run = shouting(site, **options).dispatch(payload)
        status = site.finish(run)

        assert (status.status, site.effects.names(run)) == ("failed", [])
        assert all(word in status.error for word in words), status.error


def test_each_item_has_its_own_attempts_and_idempotency_key(site):
    flow = site.queuety.workflow("tries").for_each("items", fanning.succeed_on_attempt, mode="all_settled")
    run = flow.dispatch({"items": [1, 3, 3, 4]})
    out = site.finish(run).state["0_results"]
    starts = Counter((effect.details["index"], effect.idempotency_key) for effect in site.effects.of(run))

    assert [entry["output"] for entry in out["results"]] == [1, 3, 3]
    assert "attempt 3 failed" in out["failures"][0]["error_message"]
    assert [count for _, count in sorted(starts.items())] == [1, 3, 3, 3]
    assert len({key for _, key in starts}) == 4


@pytest.mark.all_databases
def test_the_window_slides_past_a_slow_item(site):
    site.gates.hold("a")
    site.gates.hold("b")
    run = shouting(site, max_concurrency=2).dispatch({"items": list("abcde")})
    site.effects.wait_for(run, "a")
    site.effects.wait_for(run, "b")
    let_queue_drain(site)
    assert sorted(site.effects.names(run)) == ["a", "b"]

    site.gates.release("b")
    site.effects.wait_for(run, "e", phase="finished")
    assert site.effects.names(run, "finished") == list("bcde")
    site.gates.release("a")
    assert site.finish(run).state["out"]["succeeded"] == 5


def test_a_retried_import_keeps_its_window_and_reruns_no_item_that_succeeded(site):
    items = [f"row{number}" for number in range(40)]
    bad = ["row7", "row20", "row33"]
    for item in bad:
        site.faults.inject(item, permanent=True)
        # Or a later bad row could overtake an earlier one, and fail the run first.
        site.gates.hold(item)
    run = shouting(site, max_concurrency=3).dispatch({"items": items})
    for item in bad:
        site.effects.wait_for(run, item)
        site.gates.release(item)
        status = site.finish(run)
        assert status.status == "failed"
        assert f"{item} was refused" in status.error
        site.faults.mend(item)
        site.queuety.retry_workflow(run)

    assert site.finish(run).state["out"]["results"] == [result(*pair) for pair in enumerate(items)]
    assert Counter(site.effects.names(run, "finished")) == Counter(items)
    in_flight = 0
    for effect in site.effects.all():
        if effect.workflow_id == run and effect.name not in bad:
            in_flight += 1 if effect.phase == "started" else -1
            assert in_flight <= 3


def test_changing_the_state_reaches_neither_the_run_nor_another_branch(site):
    flow = site.queuety.workflow("smuggling").for_each("items", fanning.smuggle, "out")
    state = site.finish(flow.dispatch({"items": list(range(6)), "basket": []})).state

    assert [entry["output"] for entry in state["out"]["results"]] == [[item] for item in range(6)]
    assert state["basket"] == []


@pytest.mark.databases("mariadb")
def test_a_branch_loads_only_the_keys_that_it_reads(site):
    def bytes_sent():
        with site.engine.connect() as connection:
            return int(connection.execute(sqlalchemy.text("SHOW GLOBAL STATUS LIKE 'Bytes_sent'")).one()[1])

    size = 1_000_000
    payload = {"items": ["bulk", *["note"] * 30], "note": "hi", "bulk": os.urandom(size).hex()}
    flow = site.queuety.workflow("lazy").for_each("items", fanning.measure_key, "out")
    before = bytes_sent()
    run = flow.then(basic.do_nothing).dispatch(payload)
    # Polling the status would fetch the whole state itself.
    site.effects.wait_for(run, "do_nothing")

    # One branch, the join and the next step each read it, and packing at best halves its hex digits.
    assert size < bytes_sent() - before < 8 * size
    assert [entry["output"] for entry in site.finish(run).state["out"]["results"]] == [2 * size, *[2] * 30]
