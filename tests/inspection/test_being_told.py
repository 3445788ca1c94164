"""Things that a user would otherwise have to guess."""

import enum

import pytest

import queuety_celery
from queuety_celery import InvalidTransition


def notes(desk, run, kind):
    return [event.note for event in desk.queuety.workflow_timeline(run) if event.kind == kind]


def test_a_key_that_is_left_out_gets_a_warning_and_a_jump_does_not(desk, caplog):
    flow = desk.queuety.workflow("told").then(desk.step("load", {"_rev": 2, "_next_step": "wait"}), "load")
    run = desk.settled(flow.wait_for_signal("go", name="wait"), {"_id": 1})
    desk.queuety.signal(run, "go", {"_etag": 3})

    assert desk.finish(run).state == {"_id": 1, "_etag": 3}
    assert "'_rev' out of the output" in caplog.text
    assert "_next_step" not in caplog.text


def test_an_enum_of_text_or_integers_comes_back_plain(desk):
    payload = {"size": enum.IntEnum("Size", "SMALL").SMALL, "rank": queuety_celery.Priority.LOW}
    state = desk.run(desk.queuety.workflow("enums").delay(), payload).state
    assert [(type(value), value) for value in state.values()] == [(int, 1), (str, "low")]


def test_a_run_that_failed_is_no_longer_shown_as_awaited(desk):
    failing, waiting = (desk.settled(desk.queuety.workflow("other").wait_for_approval()) for _ in range(2))
    run = desk.settled(desk.queuety.workflow("either").wait_for_workflows([failing, waiting], "any"))
    desk.queuety.reject_workflow(failing)
    desk.drain()

    details = desk.status(run).wait_details
    assert (details["failed"], details["remaining"]) == ([str(failing)], [str(waiting)])
    assert notes(desk, run, "waiting") == [f"for 1 of the workflows {failing}, {waiting}"]


def test_the_timeline_names_a_wait_and_a_fork(desk):
    run = desk.settled(desk.queuety.workflow("pay").wait_for_signal("paid"))
    fork = desk.queuety.fork_workflow(run)

    assert notes(desk, run, "waiting") == ["for signal paid"]
    assert notes(desk, run, "fork_created") == [f"as workflow {fork}"]


@pytest.mark.parametrize(
    ("undoable", "reason"), [(False, "no step of its own to undo"), (True, "are compensated")]
)
def test_a_refused_retry_gives_the_true_reason(desk, undoable, reason):
    flow = desk.flow("a", "b", undoable=undoable).compensate_on_failure()
    desk.fail("b")
    run = desk.run(flow).workflow_id

    with pytest.raises(InvalidTransition, match=reason):
        desk.queuety.retry_workflow(run)
