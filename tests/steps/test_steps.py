from dataclasses import FrozenInstanceError
from datetime import datetime, timedelta, timezone

import pytest

from queuety_celery import WorkflowStatus
from tests.app import basic
from tests.app.order import CHARGED, RESERVED, SHIPPED, order_saga


def test_steps_run_in_order_and_each_sees_what_came_before(site):
    run = order_saga(site.queuety).dispatch({"order": 7})

    assert site.finish(run).state == {"order": 7, **SHIPPED}
    assert [(effect.name, effect.details["state"]) for effect in site.effects.of(run)] == [
        ("reserve", {"order": 7}),
        ("charge", {"order": 7, **RESERVED}),
        ("ship", {"order": 7, **CHARGED}),
    ]


def test_status_of_a_completed_run(site):
    run = order_saga(site.queuety).version("v2").dispatch()
    status = site.finish(run)

    assert type(run) is int
    assert status.status is WorkflowStatus.COMPLETED
    assert (status.workflow_id, status.name, status.definition_version) == (run, "order", "v2")
    assert (status.current_step, status.total_steps) == (3, 3)
    assert (status.error, status.compensation, status.parent_workflow_id) == (None, None, None)
    assert (status.waiting_for, status.artifact_keys) == ([], [])
    assert status.created_at <= status.finished_at
    assert abs(status.finished_at - datetime.now(timezone.utc)) < timedelta(minutes=5)
    with pytest.raises(FrozenInstanceError):
        status.name = "other"


def test_status_of_a_run_in_flight(site):
    site.gates.hold("charge")
    run = order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")

    status = site.status(run)
    assert (status.status, status.current_step, status.current_step_name) == ("running", 1, "charge")
    assert (status.state, status.finished_at) == (RESERVED, None)
    with pytest.raises(TimeoutError):
        site.finish(run, timeout=0.1)


def test_handlers_may_be_functions_classes_or_names(site):
    flow = site.queuety.workflow("mixed").then("tests.app.basic.increment").then(basic.Doubler)
    run = flow.then("greetings.hello").then(basic.do_nothing).dispatch({"name": "Ada"})

    assert site.finish(run).state == {"name": "Ada", "count": 2, "greeting": "Hello, Ada"}


def test_context_names_the_run_the_step_and_the_attempt(site):
    run = site.queuety.workflow("context").then(basic.look).then(basic.look, "again").dispatch()
    site.finish(run)

    assert [(effect.step, effect.attempt) for effect in site.effects.of(run)] == [("0", 1), ("again", 1)]


def test_idempotency_keys_differ_between_runs_and_steps(site):
    flow = site.queuety.workflow("keys").then(basic.look).then(basic.look)
    runs = [site.finish(flow.dispatch()).workflow_id for _ in range(2)]

    assert len({effect.idempotency_key for run in runs for effect in site.effects.of(run)}) == 4


@pytest.mark.all_databases
def test_heartbeat_shows_progress_in_the_status(site):
    site.gates.hold("report_progress")
    run = site.queuety.workflow("progress").then(basic.report_progress).dispatch()
    site.effects.wait_for(run, "report_progress")

    assert site.status(run).progress == {"done": 3, "total": 10}


@pytest.mark.parametrize(("target", "steps"), [("last", ["jump", "last"]), (None, ["jump"])])
def test_a_step_can_skip_ahead_or_end_the_run(site, target, steps):
    flow = site.queuety.workflow("branch").then(basic.jump, "jump").then(basic.look).then(basic.look, "last")
    status = site.finish(flow.dispatch({"target": target}))

    assert (status.status, status.state) == ("completed", {"target": target, "jumped": True})
    assert [effect.step for effect in site.effects.of(status.workflow_id)] == steps


def test_a_jump_to_an_unknown_step_fails_at_once(site):
    status = site.finish(site.queuety.workflow("lost").then(basic.jump).dispatch({"target": "nowhere"}))

    assert status.status == "failed"
    assert "nowhere" in status.error
    assert site.effects.names(status.workflow_id) == ["jump"]


@pytest.mark.all_databases
def test_concurrent_runs_keep_their_own_state_and_run_each_step_once(site):
    flow = site.queuety.workflow("many").then(basic.increment).then(basic.increment).then(basic.increment)
    runs = {flow.dispatch({"count": start}): start for start in range(0, 200, 10)}

    for run, start in runs.items():
        assert site.finish(run).state == {"count": start + 3}
        assert len(site.effects.of(run)) == 3
