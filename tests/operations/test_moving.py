"""Pause, export and replay move a run, and its source must then leave the copy's steps alone."""

import pytest

from queuety_celery import InvalidTransition
from tests.support.desk import Desk
from tests.support.tills import charging


def exported(desk):
    flow = charging(desk).wait_for_approval().must_complete_within(60).compensate_on_failure()
    run = desk.settled(flow.on_cancel(desk.step("apologise")).idempotency_key("order-1"))
    desk.queuety.pause_workflow(run)
    return run, desk.queuety.export_workflow(run)


def test_a_move_within_a_database_retires_the_source(desk):
    source, document = exported(desk)

    copy = desk.queuety.replay_workflow(document)
    desk.queuety.resume_workflow(copy)
    desk.queuety.approve_workflow(copy)
    desk.skip(120)

    assert (desk.status(copy).status, desk.status(source).status) == ("completed", "cancelled")
    assert (desk.names(source), desk.queuety.find_workflow("order", "order-1")) == (
        ["reserve", "charge"],
        copy,
    )
    assert desk.queuety.workflow_timeline(source)[-1].note == f"to workflow {copy}"


def test_a_source_that_has_changed_since_its_export_is_not_moved(desk):
    source, document = exported(desk)
    desk.queuety.approve_workflow(source)

    with pytest.raises(InvalidTransition, match="has changed since the export"):
        desk.queuety.replay_workflow(document)


@pytest.mark.parametrize("then", ["dismiss", "resume"])
def test_the_deadline_of_a_source_waits_while_its_copy_is_in_another_database(desk, then):
    source, document = exported(desk)
    with Desk() as elsewhere:
        elsewhere.queuety.replay_workflow(document)
    desk.skip(120)
    assert (desk.status(source).status, desk.keys("refund")) == ("paused", [])

    if then == "dismiss":
        desk.queuety.dismiss_compensation(source, reason="Moved")
    else:
        desk.queuety.resume_workflow(source)

    assert (desk.finish(source).status, len(desk.keys("refund"))) == (
        ("cancelled", 0) if then == "dismiss" else ("failed", 1)
    )


def test_a_run_is_moved_only_once(desk):
    run = desk.settled(desk.flow("charge", undoable=True).wait_for_signal("go"))
    desk.queuety.pause_workflow(run)
    export = desk.queuety.export_workflow(run)
    copy = desk.queuety.replay_workflow(export)

    with pytest.raises(InvalidTransition, match=f"was moved to workflow {copy}"):
        desk.queuety.replay_workflow(export)
