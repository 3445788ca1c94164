import json
from datetime import timedelta

import pytest

from queuety_celery import DefinitionError, InvalidTransition, Limit, PermanentError, step_context


def broken(state, *branch):
    raise PermanentError("a bug")


def test_a_failed_run_is_retried_on_new_code_under_the_same_key(desk):
    old = desk.flow("a", undoable=True).then(desk.step("pay_1", broken), "pay").version("1")
    run = desk.run(old).workflow_id
    before = desk.status(run)
    new = desk.flow("first", "a").then(desk.step("pay_2"), "pay").wait_for_signal("go").version("2")
    desk.queuety.upgrade_workflow(run, new, reason="the fix")

    now = desk.status(run)
    assert (now.status, now.current_step, now.total_steps, now.definition_version) == ("failed", 2, 4, "2")
    event = desk.queuety.workflow_timeline(run)[-1]
    assert (event.kind, event.note, event.before["definition_hash"]) == (
        "upgraded",
        "the fix",
        before.definition_hash,
    )
    desk.queuety.retry_workflow(run)
    desk.drain()
    assert desk.keys("pay_2") == desk.keys("pay_1")
    assert desk.queuety.workflow_state_at(run, "a")["last"] == "a"
    desk.cancel(run)
    assert desk.names(run) == ["a", "pay_1", "pay_2", "undo_a"]  # which the new definition does not have


def test_a_queued_step_runs_once_with_its_new_handler(bench):
    run = bench.queuety.workflow("w").then(bench.handler("old"), "pay").dispatch()
    (message,) = bench.released()
    bench.queuety.upgrade_workflow(run, bench.queuety.workflow("w").then(bench.handler("new"), "pay"))
    bench.work_on(message)
    bench.drain()
    assert (bench.story(), bench.status(run).status) == ([(run, "new")], "completed")


def test_a_delay_that_is_the_same_keeps_its_time_and_another_begins_again(desk):
    def waiting(days, *after):
        return desk.flow(*after, after=desk.flow().delay(days=days, name="wait"))

    run = desk.settled(waiting(2))
    until = desk.status(run).wait_details["until"]
    desk.skip(timedelta(days=1))
    desk.queuety.upgrade_workflow(run, waiting(2, "b"))
    assert desk.status(run).wait_details["until"] == until
    desk.queuety.upgrade_workflow(run, waiting(5, "b"))
    desk.skip(timedelta(days=4))
    assert desk.calls == []
    desk.skip(timedelta(days=1, seconds=1))
    assert desk.names(run) == ["b"]


def test_a_changed_wait_takes_a_signal_that_came_earlier(desk):
    run = desk.settled(desk.flow().wait_for_signal("payed", name="wait"))
    desk.queuety.signal(run, "paid")
    desk.queuety.upgrade_workflow(run, desk.flow().wait_for_signal("paid", name="wait"))
    assert desk.finish(run).status == "completed"


def test_a_fan_out_keeps_its_results_and_runs_the_rest_on_new_code(desk):
    def each(name, handler):
        return desk.flow().for_each("items", desk.step(name, handler), "out", name="each")

    run = desk.run(each("old", lambda state, item, index: 6 // item), {"items": [1, 0]}).workflow_id
    desk.queuety.upgrade_workflow(run, each("new", lambda state, item, index: "none"))
    desk.queuety.retry_workflow(run)
    assert [one["output"] for one in desk.finish(run).state["out"]["results"]] == [6, "none"]
    assert desk.keys("new") == desk.keys("old")[1:]


def test_history_follows_its_steps_and_outlives_those_that_are_gone(desk):
    def talk(state):
        yield f"from {step_context().step_name}"

    desk.queuety.handler(name="talk")(talk)
    old = desk.flow().parallel([desk.step("p")], name="gone").then("talk", "one").then("talk", "two")
    run = desk.settled(old.wait_for_signal("go", name="wait"))
    new = desk.flow().then("talk", "two").then("talk", "one").wait_for_signal("go", name="wait")
    desk.queuety.upgrade_workflow(run, new)

    assert [list(desk.queuety.stream_chunks(run, name)) for name in ("one", "two")] == [
        ["from one"],
        ["from two"],
    ]
    completed = [one for one in desk.queuety.workflow_timeline(run) if one.kind == "step_completed"]
    assert [(one.step_name, one.step_index) for one in completed] == [("gone", None), ("one", 1), ("two", 0)]
    copy = desk.queuety.replay_workflow(json.dumps(desk.queuety.export_workflow(run)))
    for one in (run, copy):
        desk.queuety.signal(one, "go")
        assert desk.finish(one).status == "completed"
        assert list(desk.queuety.follow_workflow(one))


def test_a_deadline_counts_from_the_start_and_new_fields_can_be_searched(desk):
    flow = desk.flow().wait_for_signal("go")
    run = desk.settled(flow.must_complete_within(timedelta(days=2)).search_by("a"), {"a": 1, "b": 2})
    desk.skip(timedelta(days=1))
    desk.queuety.upgrade_workflow(run, flow.must_complete_within(timedelta(days=3)).search_by("b"))
    assert [len(desk.queuety.list_workflows(where=where)) for where in ({"a": 1}, {"b": 2})] == [0, 1]
    desk.skip(timedelta(days=1.5))
    assert desk.status(run).status == "waiting_for_signal"
    desk.skip(timedelta(days=0.6))
    assert desk.status(run).status == "failed"


def test_a_definition_that_does_not_fit_is_refused(desk):
    def flow():
        return desk.queuety.workflow("desk")

    fanned = desk.run(
        flow().for_each("items", desk.step("bad", broken), name="each"), {"items": [1]}
    ).workflow_id
    named, unnamed = desk.flow("a").dispatch(), flow().then("a").dispatch()
    for run, new, problem in [
        (named, desk.flow("b"), "at step 'a', and its steps are b"),
        (unnamed, flow().then("b").then("a"), "named by its position"),
        (fanned, flow().then("a", "each"), "has begun its work"),
        (named, desk.flow("a").with_limit(Limit("one", concurrency=1)), "with_limit"),
        (named, "desk", "a builder"),
    ]:
        with pytest.raises(DefinitionError, match=problem):
            desk.queuety.upgrade_workflow(run, new)
    desk.queuety.upgrade_workflow(unnamed, flow().then("a").then("b"))
    desk.drain()
    assert (desk.names(named), desk.names(unnamed)) == (["a"], ["a", "b"])


def test_branches_that_have_begun_keep_their_order(desk):
    charge, ship = desk.step("charge"), desk.step("ship_2")
    named = desk.run(desk.flow().parallel([charge, desk.step("ship", broken)], name="both")).workflow_id
    with pytest.raises(DefinitionError, match="their order"):
        desk.queuety.upgrade_workflow(named, desk.flow().parallel([ship, charge], name="both"))
    desk.queuety.upgrade_workflow(named, desk.flow().parallel([charge, ship], name="both"))
    desk.queuety.retry_workflow(named)
    assert (desk.finish(named).status, desk.names(named)) == ("completed", ["charge", "ship", "ship_2"])


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_queued_items_use_the_new_handler(desk, is_paused, batch_size):
    def each(name):
        return desk.flow().for_each("items", desk.step(name), name="each", batch_size=batch_size)

    run = each("old").dispatch({"items": [1, 2, 3]})
    if is_paused:
        desk.queuety.pause_workflow(run)
        desk.drain()
    desk.queuety.upgrade_workflow(run, each("new"))
    if is_paused:
        desk.queuety.resume_workflow(run)
    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["new"] * 3)


def test_a_handler_in_place_of_a_moved_delay_runs_once(desk):
    def once(state):
        assert len(desk.calls) == 1

    run = desk.settled(desk.flow().delay(until_key="at", name="s"), {"at": "2999-01-01T00:00Z"})
    desk.queuety.pause_workflow(run)
    desk.queuety.update_state(run, {"at": "2998-01-01T00:00Z"})
    desk.queuety.upgrade_workflow(run, desk.flow().then(desk.step("pay", once), "s"))
    desk.queuety.resume_workflow(run)
    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["pay"])


def test_what_the_current_step_owes_cannot_be_dropped(desk):
    def paying(partial):
        flow = desk.flow().then(desk.step("pay", broken), "pay")
        return flow.compensate_with(desk.step("refund"), partial=partial)

    def parent(compensate):
        child = desk.queuety.workflow("child").wait_for_signal("go")
        return desk.flow().run_workflow("child", child, compensate=compensate)

    for flow, old, problem in [(paying, True, "partial=True"), (parent, True, "compensate=")]:
        run = desk.settled(flow(old))
        with pytest.raises(DefinitionError, match=problem):
            desk.queuety.upgrade_workflow(run, flow(not old))


def test_an_answer_to_a_paused_gate_is_not_lost(desk):
    run = desk.settled(desk.flow().wait_for_approval(name="gate"))
    desk.queuety.pause_workflow(run)
    desk.queuety.approve_workflow(run, gate=desk.status(run).wait_details["gate_id"])
    with pytest.raises(InvalidTransition, match="has an answer"):
        desk.queuety.upgrade_workflow(run, desk.flow().wait_for_approval(name="gate", timeout=60))
    desk.queuety.resume_workflow(run)
    assert desk.finish(run).status == "completed"


def test_a_rewind_does_not_fall_through_where_its_step_jumped(desk):
    def flow(name):
        checked = desk.flow().then(desk.step("check", {"_next_step": "reject"}), "check")
        return desk.flow("pay", name, after=checked).wait_for_signal("go", name="wait")

    run = desk.settled(flow("reject"))
    desk.queuety.upgrade_workflow(run, flow("decline"))
    with pytest.raises(InvalidTransition, match="'reject', which an upgrade has removed"):
        desk.queuety.rewind_workflow(run, "check")


def test_a_deadline_that_has_passed_is_refused(desk):
    flow = desk.flow().wait_for_signal("go")
    run = desk.settled(flow.must_complete_within(timedelta(days=5)))
    desk.skip(timedelta(days=2))
    with pytest.raises(DefinitionError, match="past its new deadline"):
        desk.queuety.upgrade_workflow(run, flow.must_complete_within(timedelta(days=1)))
    assert desk.status(run).status == "waiting_for_signal"


def test_the_same_limit_with_a_path_fits(desk):
    flow = desk.flow().with_limit(Limit("one", concurrency=1, per=("a", "b"))).wait_for_signal("go")
    run = desk.settled(flow, {"a": {"b": 1}})
    desk.queuety.upgrade_workflow(run, flow.version("2"))
    assert desk.status(run).definition_version == "2"
