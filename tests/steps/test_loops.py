import pytest

from queuety_celery import DefinitionError
from tests.app import basic, looping, order

THREE_POLLS = ["poll1", "poll2", "poll3"]


def polling(queuety):
    return queuety.workflow("polling").then(looping.poll, "poll").compensate_with(order.release)


def polls_undone(site, run):
    return [effect.details["state"]["polls"] for effect in site.effects.of(run, "release")]


def held_in_second_pass(site):
    site.gates.hold("poll2")
    run = polling(site.queuety).repeat_until("poll", "ready").dispatch({"needed": 3})
    site.effects.wait_for(run, "poll2")
    return run


@pytest.mark.parametrize(
    ("repeat", "arguments"),
    [
        ("repeat_until", {"state_key": "ready"}),
        ("repeat_until", {"state_key": "polls", "expected": 3}),
        ("repeat_until", {"condition": looping.is_ready}),
        ("repeat_until", {"condition": looping.IsReady}),
        ("repeat_while", {"state_key": "ready", "expected": False}),
        ("repeat_while", {"condition": looping.is_pending}),
        ("repeat_while", {"condition": looping.IsPending}),
    ],
)
def test_a_loop_repeats_as_its_condition_says_and_then_goes_on(site, repeat, arguments):
    flow = getattr(polling(site.queuety), repeat)("poll", **arguments).then(basic.look)
    status = site.finish(flow.dispatch({"needed": 3}))

    assert (status.status, status.state) == ("completed", {"needed": 3, "polls": 3, "ready": True})
    assert [name for name in site.effects.names(status.workflow_id) if name != "is_ready"] == [
        *THREE_POLLS,
        "look",
    ]


@pytest.mark.parametrize(("limit", "outcome"), [(0, "failed"), (1, "failed"), (2, "completed")])
def test_max_iterations_bounds_the_backward_jumps(site, limit, outcome):
    flow = polling(site.queuety).repeat_until("poll", "ready", max_iterations=limit)
    status = site.finish(flow.dispatch({"needed": 3}))

    assert status.status == outcome
    assert ("max_iterations" in (status.error or "")) == (outcome == "failed")
    assert site.effects.names(status.workflow_id) == THREE_POLLS[: limit + 1]


def test_an_inner_loop_counts_afresh_in_each_pass_of_the_outer(site):
    flow = site.queuety.workflow("grid").then(looping.start_row, "row").then(looping.fill_cell, "cell")
    flow = flow.repeat_until("cell", "column", 3, max_iterations=2)
    status = site.finish(flow.repeat_until("row", "row", 3, max_iterations=2).dispatch())

    assert status.status == "completed"
    assert site.effects.names(status.workflow_id) == ["row", "cell", "cell", "cell"] * 3


def test_an_inner_loop_does_not_reset_the_count_of_the_outer(site):
    flow = site.queuety.workflow("grid").then(looping.start_row, "row").then(looping.fill_cell, "cell")
    flow = flow.repeat_until("cell", "column", 2).repeat_until("row", "never_set", max_iterations=1)
    status = site.finish(flow.dispatch())

    assert "max_iterations" in status.error
    assert site.effects.names(status.workflow_id) == ["row", "cell", "cell"] * 2


def test_each_pass_has_its_own_key_and_attempts_and_a_retry_stays_in_its_pass(site):
    site.faults.inject("poll2")
    run = polling(site.queuety).repeat_until("poll", "ready", max_iterations=2).dispatch({"needed": 3})
    assert site.finish(run).status == "failed"
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).status == "completed"
    effects = site.effects.of(run)
    assert [effect.name for effect in effects] == ["poll1", *["poll2"] * 4, "poll3"]
    assert [effect.attempt for effect in effects] == [1, 1, 2, 3, 1, 1]
    assert len({effect.idempotency_key for effect in effects}) == 3
    assert len({effect.idempotency_key for effect in site.effects.of(run, "poll2")}) == 1


def test_a_failing_condition_is_retried_without_the_loops_body(site):
    site.faults.inject("is_ready")
    run = polling(site.queuety).repeat_until("poll", condition=looping.is_ready).dispatch({"needed": 1})
    assert "is_ready is down" in site.finish(run).error
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["poll1", *["is_ready"] * 4]


def test_a_delay_inside_a_loop_sleeps_on_every_pass(site):
    run = polling(site.queuety).delay(0.15).repeat_until("poll", "ready").dispatch({"needed": 3})
    site.finish(run)
    first, second, third = (effect.time for effect in site.effects.of(run))

    assert min(second - first, third - second) >= 0.15


def test_a_failure_compensates_every_pass_newest_first(site):
    flow = polling(site.queuety).repeat_until("poll", "ready", max_iterations=2).compensate_on_failure()
    run = flow.dispatch({"needed": 9})

    assert site.finish(run).compensation == "completed"
    assert polls_undone(site, run) == [3, 2, 1]
    assert len({effect.idempotency_key for effect in site.effects.of(run)}) == 6


def test_cancelling_inside_a_loop_undoes_the_pass_in_flight_first(site):
    run = held_in_second_pass(site)
    site.queuety.cancel_workflow(run)
    site.gates.release("poll2")

    assert site.finish(run).status == "cancelled"
    assert polls_undone(site, run) == [2, 1]
    assert not site.effects.of(run, "poll3")


def test_a_paused_loop_starts_no_new_pass_until_resumed(site):
    run = held_in_second_pass(site)
    site.queuety.pause_workflow(run)
    site.gates.release("poll2")
    site.wait_for_status(run, state={"needed": 3, "polls": 2, "ready": False})

    site.wait_until_idle(run)
    assert not site.effects.of(run, "poll3")
    site.queuety.resume_workflow(run)
    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == THREE_POLLS


@pytest.mark.parametrize("repeat", ["repeat_until", "repeat_while"])
@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        ({"target_step": "pol", "state_key": "ready"}, "earlier step.*'pol'"),
        ({"target_step": "again", "state_key": "ready", "name": "again"}, "earlier step"),
        ({"target_step": "poll"}, "state_key or condition"),
        ({"target_step": "poll", "state_key": "ready", "condition": looping.is_ready}, "not both"),
        ({"target_step": "poll", "state_key": "ready", "max_iterations": -1}, "max_iterations"),
    ],
)
def test_a_wrong_repeat_is_refused_at_the_call(offline_queuety, repeat, arguments, explanation):
    with pytest.raises(DefinitionError, match=explanation):
        getattr(polling(offline_queuety), repeat)(**arguments)
