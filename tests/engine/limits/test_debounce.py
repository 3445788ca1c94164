import pytest

from queuety_celery import Limit
from queuety_celery.store.tables import schema


def test_the_run_starts_after_the_last_dispatch_with_its_payload(desk):
    flow = desk.flow("index").debounce("doc 1", 60)
    run = flow.dispatch({"old": True, "text": "a"})
    desk.skip(50)

    assert flow.dispatch({"text": "b" * 5000}) == run
    other = desk.flow("index").debounce("doc 2", 60).dispatch()
    desk.skip(50)

    assert (desk.calls, desk.status(run).wait_type) == ([], "delay")
    assert "debounced" in desk.queuety.explain_workflow(run).message
    desk.skip(15)
    assert [(call.run, call.state) for call in desk.calls] == [(run, {"text": "b" * 5000}), (other, {})]
    assert desk.queuety.workflow_state_at(run, "index") == desk.status(run).state
    assert flow.dispatch() not in (run, other)


def test_at_most_bounds_the_wait(desk):
    flow, runs = desk.flow("index").debounce("doc", 60, at_most=100), []

    for number in range(4):
        runs.append(flow.dispatch({"number": number}))
        desk.skip(40)

    assert runs[0] == runs[1] == runs[2] != runs[3]
    assert [call.state for call in desk.calls] == [{"number": 2}]


def test_a_later_dispatch_with_a_shorter_time_starts_it_sooner_and_once(desk):
    run = desk.flow("index").debounce("doc", 3600).dispatch()

    assert desk.flow("index").debounce("doc", 10).dispatch() == run
    desk.skip(15)

    assert (desk.names(run), desk.queuety.purge(0)) == (["index"], 1)


def test_a_cancelled_run_takes_no_more_dispatches_and_purging_forgets_the_key(desk):
    flow = desk.flow("index").debounce("doc", 60)
    cancelled = flow.dispatch()
    desk.cancel(cancelled)

    assert desk.run(flow).workflow_id != cancelled
    assert desk.queuety.purge(0) == 2
    assert desk._database.run(lambda db: db.execute(schema.debounces.select()).all()) == []


def test_a_signal_and_a_pause_do_not_start_it_early(desk):
    run = desk.flow("index").on_signal("note").debounce("doc", 60).dispatch()

    desk.queuety.signal(run, "note", {"noted": True})
    desk.queuety.pause_workflow(run)
    desk.queuety.resume_workflow(run)
    desk.drain()

    assert desk.calls == []
    assert desk.finish(run).state["noted"]


@pytest.mark.parametrize(
    ("when_full", "first_ends"), [("wait", "waiting_for_signal"), ("replace", "cancelled")]
)
def test_it_asks_for_its_slot_when_its_time_has_come(desk, when_full, first_ends):
    flow = (
        desk.flow("index").wait_for_signal("go").with_limit(Limit("doc", concurrency=1, per="doc"), when_full)
    )
    first = desk.settled(flow, {"doc": 1})

    run = flow.debounce("key", 60).dispatch({"doc": 2})
    flow.debounce("key", 60).dispatch({"doc": 1})
    desk.drain()
    assert desk.status(first).status == "waiting_for_signal"
    desk.skip(70)

    assert desk.status(first).status == first_ends
    assert desk.status(run).wait_type == ("limit" if when_full == "wait" else "signal")


def test_a_debounced_run_has_the_deadline_and_the_definition_of_its_last_dispatch(desk):
    old, new = (desk.flow(name).must_complete_within(5).debounce("doc", 2) for name in ("old", "new"))
    for _ in range(4):
        run = old.dispatch()
        desk.skip(1)

    assert new.dispatch() == run

    assert (desk.status(run).current_step_name, desk.finish(run).status, desk.names(run)) == (
        "new",
        "completed",
        ["new"],
    )
