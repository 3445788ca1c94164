import json
from datetime import timedelta

import pytest

from queuety_celery import END, InvalidPayload, InvalidTransition, Limit, PermanentError
from tests.support.cli import cli


def needs_address(state):
    if "address" not in state:
        raise PermanentError("no address")
    return {"shipped_to": state["address"]}


def needs_luck(state):
    raise ConnectionError("down")


def event(queuety, run, kind):
    (found,) = (one for one in queuety.workflow_timeline(run) if one.kind == kind)
    return found


@pytest.fixture
def failed(desk):
    flow = desk.flow("a", undoable=True).then(desk.step("ship", needs_address), "ship")
    return desk.run(desk.flow("b", after=flow), {"adress": "Oslo", "n": 1}).workflow_id


def test_a_failed_run_is_retried_with_its_mended_state(desk, failed):
    desk.queuety.update_state(failed, {"address": "Oslo", "n": 2}, remove=["adress", "absent"], reason="typo")
    assert desk.status(failed).status == "failed"
    desk.queuety.retry_workflow(failed)

    state = desk.finish(failed).state
    assert (state["shipped_to"], "adress" in state) == ("Oslo", False)
    change = event(desk.queuety, failed, "state_updated")
    assert (change.before, change.note, "@" in change.actor) == ({"adress": "Oslo", "n": 1}, "typo", True)
    assert desk.queuety.workflow_state_at(failed, "a")["n"] == 1
    assert desk.queuety.workflow_state_at(failed, "b") == state


def test_a_compensation_gets_the_state_from_before_the_change(desk, failed):
    desk.queuety.update_state(failed, {"n": 2})
    desk.cancel(failed)
    assert (desk.calls[-1].name, desk.calls[-1].state["n"]) == ("undo_a", 1)


def test_a_wait_and_a_delay_read_the_new_state(desk):
    run = desk.settled(desk.flow().wait_for_signal("paid", correlation_key="order"), {"order": 1})
    desk.queuety.signal(run, "paid", {"order": 2})
    desk.queuety.update_state(run, {"order": 2})
    assert desk.finish(run).status == "completed"

    far = desk.status(run).created_at + timedelta(days=30)
    run = desk.settled(desk.flow().delay(until_key="at"), {"at": far})
    desk.queuety.update_state(run, {"at": far - timedelta(days=31)})
    desk.drain()
    assert desk.status(run).status == "completed"


def test_a_moment_that_a_delay_cannot_read_is_refused(desk):
    flow = desk.flow("a", undoable=True).delay(until_key="at").compensate_on_failure()
    run = desk.settled(flow, {"at": "2999-01-01T00:00Z"})
    with pytest.raises(InvalidPayload, match="could not go on"):
        desk.queuety.update_state(run, {"at": "tomorrow"})
    desk.drain()
    assert (desk.status(run).wait_type, desk.names(run)) == ("delay", ["a"])


def test_a_run_that_waits_for_a_limit_goes_by_its_new_state(desk):
    flow = desk.flow().with_limit(Limit("one", concurrency=1, per="account")).wait_for_signal("go")
    first, second, mended = (desk.settled(flow, {"account": account}) for account in (1, 2, 1))
    desk.queuety.pause_workflow(mended)
    desk.queuety.update_state(mended, {"account": 2})
    desk.queuety.resume_workflow(mended)
    for holder, waits_for in [(first, "limit"), (second, "signal")]:
        desk.queuety.signal(holder, "go")
        desk.drain()
        assert desk.status(mended).wait_type == waits_for
    assert desk.status(desk.settled(flow, {"account": 1})).wait_type == "signal"


MENDS = {
    "update_state": lambda desk, run: desk.queuety.update_state(run, {"n": 2}),
    "skip_step": lambda desk, run: desk.queuety.skip_step(run),
    "upgrade_workflow": lambda desk, run: desk.queuety.upgrade_workflow(run, desk.flow("a", "b", "c")),
}


@pytest.mark.parametrize("mend", MENDS.values(), ids=MENDS)
def test_a_run_at_work_or_over_is_refused(desk, mend):
    def while_in_flight(run):
        desk.queuety.pause_workflow(run)
        with pytest.raises(InvalidTransition, match="in flight"):
            mend(desk, run)
        desk.queuety.resume_workflow(run)

    desk.during("a", while_in_flight)
    completed = desk.run(desk.flow("a", "b"))
    cancelled = desk.cancel(desk.flow("a").dispatch())
    undone = desk.run(
        desk.flow("a", undoable=True).then(desk.step("ship", needs_address)).compensate_on_failure()
    )
    assert completed.status == "completed"
    for run in (completed, cancelled, undone):
        with pytest.raises(InvalidTransition):
            mend(desk, run.workflow_id)


def test_a_bad_change_changes_nothing(desk):
    queued = desk.flow("a").max_state_bytes(100).dispatch({"n": 1})
    with pytest.raises(InvalidTransition, match="Pause it first"):
        desk.queuety.update_state(queued, {"n": 2})
    desk.queuety.pause_workflow(queued)
    for values, remove in [
        ({"n": "x" * 200}, []),
        ({"n": 2}, ["n"]),
        ({}, "n"),
        ({"n": object()}, []),
        ([1], []),
    ]:
        with pytest.raises(InvalidPayload):
            desk.queuety.update_state(queued, values, remove=remove)
    with pytest.raises(InvalidPayload):
        desk.queuety.skip_step(queued, {"_next_step": "nowhere"})
    assert (desk.status(queued).state, desk.status(queued).current_step) == ({"n": 1}, 0)


def test_a_failed_step_is_skipped_with_its_output(desk, failed):
    desk.queuety.skip_step(failed, {"shipped_to": "by hand", "n": 5}, reason="done by phone")

    done = desk.finish(failed)
    assert (done.status, done.error, done.state["shipped_to"]) == ("completed", None, "by hand")
    assert desk.names(failed) == ["a", "ship", "b"]
    skip = event(desk.queuety, failed, "step_skipped")
    assert (skip.step_name, skip.note, skip.before) == ("ship", "done by phone", {"n": 1})
    assert "no address" in skip.error


def test_a_skip_may_say_where_to_go(desk, failed):
    desk.queuety.skip_step(failed, {"_next_step": END})
    assert (desk.finish(failed).status, desk.names(failed)) == ("completed", ["a", "ship"])


@pytest.mark.parametrize(
    "stop",
    [
        lambda desk: desk.flow().delay(days=1),
        lambda desk: desk.flow().wait_for_signal("go", timeout=60),
        lambda desk: desk.flow().wait_for_approval(),
        lambda desk: desk.flow().then(desk.queuety.handler(name="flaky", backoff=[60])(needs_luck)),
        lambda desk: desk.flow().for_each("items", desk.step("each", lambda state, item, index: 1 / item)),
        lambda desk: desk.flow().run_workflow("child", desk.queuety.workflow("child").wait_for_signal("go")),
    ],
    ids=["delay", "signal", "gate", "back-off", "fan-out", "child"],
)
def test_whatever_holds_a_run_is_skipped_and_never_comes_back(desk, stop):
    run = desk.settled(desk.flow("b", after=stop(desk)).wait_for_signal("end"), {"items": [1, 0]})
    calls = len(desk.calls)
    desk.queuety.skip_step(run, {"skipped": True})
    desk.drain()
    desk.skip(timedelta(days=2))

    assert (desk.status(run).waiting_for, desk.status(run).state["skipped"]) == (["end"], True)
    assert [call.name for call in desk.calls[calls:]] == ["b"]
    assert desk.queuety.list_workflows(name="child", status="waiting_for_signal") == []


def test_a_paused_run_stays_paused(desk):
    run = desk.flow("a", "b").dispatch()
    desk.queuety.pause_workflow(run)
    desk.queuety.skip_step(run)
    desk.drain()
    assert (desk.status(run).status, desk.status(run).current_step, desk.calls) == ("paused", 1, [])
    desk.queuety.resume_workflow(run)
    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["b"])


@pytest.mark.parametrize("output", [None, {"parcel": 7}])
@pytest.mark.parametrize("partial", [False, True])
def test_a_skipped_step_is_undone_if_it_has_an_output_or_is_partial(desk, partial, output):
    flow = desk.flow("a", undoable=True).then(desk.step("ship", needs_address))
    run = desk.run(
        flow.compensate_with(desk.step("unship"), partial=partial).wait_for_signal("go")
    ).workflow_id
    desk.queuety.skip_step(run, output)
    desk.cancel(run)
    assert desk.names(run)[2:] == ["unship"] * bool(partial or output) + ["undo_a"]
    assert desk.calls[2].state.get("parcel") == (7 if output else None)


def test_a_failed_child_is_mended_and_retried_through_its_parent(desk):
    child = desk.queuety.workflow("child").then(desk.step("ship", needs_address))
    parent = desk.run(desk.flow("b", after=desk.flow().run_workflow("child", child))).workflow_id
    (found,) = desk.queuety.list_workflows(name="child")
    desk.queuety.update_state(found.workflow_id, {"address": "Oslo"})
    desk.queuety.retry_workflow(parent)
    assert desk.finish(parent).state["shipped_to"] == "Oslo"


def test_a_mended_run_is_exported_whole(desk, failed):
    desk.queuety.update_state(failed, {"address": "x" * 5000})
    desk.queuety.update_state(failed, {"address": "Oslo"})
    desk.queuety.skip_step(failed)
    copy = desk.queuety.replay_workflow(json.dumps(desk.queuety.export_workflow(failed)))
    assert desk.finish(copy).state == desk.finish(failed).state
    befores = [one.before for one in desk.queuety.workflow_timeline(copy) if one.kind == "state_updated"]
    assert befores == [{}, {"address": "x" * 5000}]


@pytest.mark.all_databases
def test_a_message_from_before_a_skip_starts_nothing(bench):
    run = bench.flow(bench.handler("a"), bench.handler("b")).dispatch()
    (old,) = bench.released()
    bench.queuety.skip_step(run)
    bench.work_on(old)
    bench.drain()
    assert (bench.story(), bench.status(run).status) == ([(run, "b")], "completed")


def test_the_command_line_mends_a_run_and_says_who(bench):
    site, old = bench.site, bench.flow(bench.handler("ship", does=needs_address)).wait_for_approval()
    bench.queuety.register_workflow(old.then(bench.handler("thank")))
    run = old.dispatch({"typo": 1})
    bench.drain()
    cli(site, "update-state", run, expect=2)
    cli(site, "update-state", run, "--data", '{"n": 1}', "--remove", "typo", "--reason", "tidy")
    cli(site, "upgrade", run)
    cli(site, "skip-step", run, "--data", '{"shipped_to": "Oslo"}', "--reason", "by hand")
    cli(site, "approve", run, "--comment", "looks fine")
    bench.drain()

    assert (bench.calls[-1].name, bench.calls[-1].state["n"]) == ("thank", 1)
    timeline = cli(site, "timeline", run).stdout
    assert [text for text in ("tidy", "by hand", "looks fine", "upgraded") if text not in timeline] == []
    cli(site, "skip-step", run, expect=4)


def test_a_gate_is_not_skipped_in_place_of_the_signal_handler_that_failed(desk):
    run = desk.settled(desk.flow().wait_for_approval().on_signal("moved", desk.step("move", needs_address)))
    desk.queuety.signal(run, "moved")
    desk.drain()
    desk.queuety.skip_step(run)
    desk.drain()
    assert (desk.status(run).status, desk.status(run).current_step) == ("waiting_for_signal", 0)
