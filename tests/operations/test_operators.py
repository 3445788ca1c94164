import pytest

from queuety_celery import QueuetyError
from queuety_celery.engine.actors import acting_as


def test_every_action_of_an_operator_is_in_the_timeline_under_their_name(desk):
    queuety = desk.queuety
    flow = desk.flow("a", undoable=True).wait_for_input().wait_for_approval().wait_for_signal("never")
    desk.fail("undo_a", times=1)
    with acting_as("ada"):
        run = flow.dispatch()
    actions = [
        ("paused", queuety.pause_workflow),
        ("resumed", queuety.resume_workflow),
        ("rewound", lambda run: queuety.rewind_workflow(run, "a")),
        ("signal_received", lambda run: queuety.signal(run, "other")),
        ("signal_received", queuety.submit_workflow_input),
        ("signal_received", queuety.reject_workflow),
        ("retried", queuety.retry_workflow),
        ("signal_received", queuety.approve_workflow),
        ("forked", queuety.fork_workflow),
        ("replayed", lambda run: queuety.replay_workflow(queuety.export_workflow(run))),
        ("cancelled", queuety.cancel_workflow),
        ("compensation_retried", queuety.retry_compensation),
    ]

    for number, (kind, act) in enumerate(actions):
        desk.drain()
        with acting_as(actor := f"operator {number}"):
            affected = act(run) or run
        assert kind in [event.kind for event in queuety.workflow_timeline(affected) if event.actor == actor]

    desk.drain()
    timeline = queuety.workflow_timeline(run)
    assert (timeline[0].kind, timeline[0].actor) == ("dispatched", "ada")
    assert [event.actor for event in timeline if event.worker] == [None] * 3


def test_runs_are_listed_by_their_compensation(desk):
    flow = desk.flow("a", undoable=True).wait_for_signal("never")
    desk.fail("undo_a", times=1)
    _, failed, completed, running = (desk.settled(flow) for _ in range(4))
    desk.cancel(failed)
    desk.cancel(completed)
    desk.queuety.cancel_workflow(running)

    for compensation, run in {"failed": failed, "completed": completed, "running": running}.items():
        assert [one.workflow_id for one in desk.queuety.list_workflows(compensation=compensation)] == [run]
    with pytest.raises(QueuetyError, match="compensation must be 'running', 'completed' or 'failed'"):
        desk.queuety.list_workflows(compensation="broken")
