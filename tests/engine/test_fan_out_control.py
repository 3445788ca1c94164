"""Pause, resume, retry, cancel and compensation, with a fan-out in flight and inside loops."""

from collections import Counter

import pytest

from tests.app import basic, fanning, order
from tests.support.fans import (
    BRANCHES,
    PAYLOAD,
    add_fan,
    both_kinds,
    branches_shown,
    let_queue_drain,
    wait_for_recorded_branches,
)

on_first_and_second_pass = pytest.mark.parametrize("lap", [1, 2])


def looping(site, kind, laps, partial=False):
    flow = site.queuety.workflow("laps").then(basic.increment, "count").then(basic.look)
    flow = add_fan(flow, kind).compensate_with(order.refund, partial=partial)
    return (flow.repeat_until("count", "count", laps) if laps > 1 else flow).then(basic.do_nothing)


def dispatch_until_only_ship_is_left(site, flow, lap):
    """Holds the two gates in turn, so that the run cannot slip past the pass that the test is after."""
    site.gates.hold("ship")
    run = flow.dispatch(PAYLOAD)
    for done in range(1, lap):
        site.effects.wait_for(run, "ship", done)
        site.gates.hold("look")
        site.gates.release("ship")
        site.effects.wait_for(run, "look", done + 1)
        site.gates.hold("ship")
        site.gates.release("look")
    site.effects.wait_for(run, "ship", lap)
    wait_for_recorded_branches(site, run, 3 * lap - 1)
    return run


def fail_ship(site):
    site.faults.inject("ship", permanent=True)
    site.gates.release("ship")


def branch_starts(site, run):
    return [len(site.effects.of(run, name)) for name in BRANCHES]


def refunds(site, run):
    states = [effect.details["state"] for effect in site.effects.of(run, "refund")]
    return [(state["count"], branches_shown(state)) for state in states]


@both_kinds
def test_a_loop_reruns_every_branch_on_each_pass(site, kind):
    run = looping(site, kind, 3).dispatch(PAYLOAD)

    assert branches_shown(site.finish(run).state) == BRANCHES
    assert branch_starts(site, run) == [3, 3, 3]
    assert len({effect.idempotency_key for effect in site.effects.of(run) if effect.step == "fan"}) == 9


def test_each_pass_aggregates_only_its_own_branches(site):
    flow = site.queuety.workflow("clean").then(basic.increment, "count")
    flow = flow.for_each("items", fanning.refuse_on_own_lap, mode="all_settled", reducer=fanning.gather)
    run = flow.repeat_until("count", "count", 2).dispatch({"items": [1, 2]})

    assert site.finish(run).state["outputs"] == [2]
    aggregates = [effect.details["aggregate"] for effect in site.effects.of(run, "gather")]
    assert [[failure["item"] for failure in each["failures"]] for each in aggregates] == [[1], [2]]


@both_kinds
@on_first_and_second_pass
@pytest.mark.all_databases
def test_a_pause_records_the_branch_in_flight_and_resuming_repeats_nothing(site, kind, lap):
    run = dispatch_until_only_ship_is_left(site, looping(site, kind, lap), lap)
    site.queuety.pause_workflow(run)
    site.queuety.resume_workflow(run)
    site.queuety.pause_workflow(run)
    site.gates.release("ship")
    wait_for_recorded_branches(site, run, 3 * lap)
    let_queue_drain(site)
    assert (site.status(run).status, site.effects.of(run, "do_nothing")) == ("paused", [])
    site.queuety.resume_workflow(run)

    assert branches_shown(site.finish(run).state) == BRANCHES
    assert branch_starts(site, run) == [lap] * 3
    assert len(site.effects.of(run, "do_nothing")) == 1


@pytest.mark.parametrize(("action", "started"), [("pause", "abc"), ("cancel", "a")])
def test_a_stopped_run_starts_no_further_item(site, action, started):
    site.gates.hold("a")
    flow = site.queuety.workflow("window").for_each("items", fanning.shout, max_concurrency=1)
    run = flow.dispatch({"items": list("abc")})
    site.effects.wait_for(run, "a")
    getattr(site.queuety, f"{action}_workflow")(run)
    site.gates.release("a")
    wait_for_recorded_branches(site, run, 1)
    let_queue_drain(site)
    assert site.effects.names(run) == ["a"]
    if action == "pause":
        site.queuety.resume_workflow(run)
    site.finish(run)

    assert site.effects.names(run) == list(started)


@both_kinds
@on_first_and_second_pass
@pytest.mark.all_databases
def test_a_retry_reruns_only_the_failed_branch(site, kind, lap):
    run = dispatch_until_only_ship_is_left(site, looping(site, kind, lap), lap)
    fail_ship(site)
    assert "ship was refused" in site.finish(run).error
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert branches_shown(site.finish(run).state) == BRANCHES
    assert branch_starts(site, run) == [lap, lap, lap + 1]
    failed, retried = site.effects.of(run, "ship")[-2:]
    assert retried.idempotency_key == failed.idempotency_key


@both_kinds
@pytest.mark.parametrize("ends", ["before_the_retry", "after_the_retry"])
def test_a_branch_in_flight_when_the_run_fails_is_not_rerun(site, kind, ends):
    site.gates.hold("charge")
    site.gates.hold("ship")
    run = looping(site, kind, 1).dispatch(PAYLOAD)
    site.effects.wait_for(run, "charge")
    wait_for_recorded_branches(site, run, 1)
    fail_ship(site)
    site.wait_for_status(run, status="failed")
    site.faults.mend()
    if ends == "before_the_retry":
        site.gates.release("charge")
        wait_for_recorded_branches(site, run, 2)
    site.queuety.retry_workflow(run)
    site.effects.wait_for(run, "ship", phase="finished")
    site.gates.release_all()

    assert branches_shown(site.finish(run).state) == BRANCHES
    assert branch_starts(site, run) == [1, 1, 2]


@both_kinds
@on_first_and_second_pass
def test_a_cancel_waits_for_the_last_branch_and_undoes_every_pass(site, kind, lap):
    run = dispatch_until_only_ship_is_left(site, looping(site, kind, lap).on_cancel(order.apologise), lap)
    site.queuety.cancel_workflow(run)
    let_queue_drain(site)
    assert refunds(site, run) == []
    site.gates.release("ship")
    status = site.finish(run)

    assert (status.status, status.compensation) == ("cancelled", "completed")
    assert refunds(site, run) == [(count, BRANCHES) for count in range(lap, 0, -1)]
    assert site.effects.names(run)[-1] == "apologise"
    assert site.effects.of(run, "do_nothing") == []


@both_kinds
def test_a_half_done_pass_is_not_compensated_if_partial_is_false(site, kind):
    run = dispatch_until_only_ship_is_left(site, looping(site, kind, 2).compensate_on_failure(), 2)
    fail_ship(site)
    status = site.finish(run)

    assert (status.status, status.compensation) == ("failed", "completed")
    assert refunds(site, run) == [(1, BRANCHES)]


@both_kinds
def test_partial_compensation_gets_what_the_successful_branches_returned(site, kind):
    flow = looping(site, kind, 1, partial=True).compensate_on_failure()
    run = dispatch_until_only_ship_is_left(site, flow, 1)
    fail_ship(site)

    assert site.finish(run).compensation == "completed"
    assert refunds(site, run) == [(1, ["reserve", "charge"])]


@both_kinds
def test_cancelling_a_failed_loop_undoes_the_half_done_pass_first(site, kind):
    run = dispatch_until_only_ship_is_left(site, looping(site, kind, 2, partial=True), 2)
    fail_ship(site)
    site.finish(run)
    site.queuety.cancel_workflow(run)

    assert site.finish(run).compensation == "completed"
    assert [count for count, _ in refunds(site, run)] == [2, 1]
    assert Counter(site.effects.names(run, "finished"))["ship"] == 1


def test_a_wide_window_is_refilled_in_steps_and_every_branch_runs_once(bench, monkeypatch):
    monkeypatch.setattr("queuety_celery.engine.visits.fan_out._WIDE", 30)
    flow = bench.queuety.workflow("wide").for_each("items", bench.item_handler("item"), max_concurrency=30)
    run, out = flow.dispatch({"items": list(range(75))}), []
    while jobs := bench.released():
        out.append(len(jobs))
        bench.work_on(jobs[0])

    assert out[:41] == [*range(30, 10, -1), *range(30, 10, -1), 30]
    assert (bench.status(run).status, sorted(bench.items())) == ("completed", list(range(75)))
