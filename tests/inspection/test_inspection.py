import pytest

from queuety_celery import WorkflowStatus
from tests.app import basic, failing
from tests.app.order import order_saga
from tests.support.waiting import wait_for


def ids(summaries):
    return [summary.workflow_id for summary in summaries]


@pytest.mark.all_databases
def test_runs_are_listed_newest_first_in_pages_and_without_state(private_site):
    queuety = private_site.queuety
    newest_first = [queuety.workflow("listed").then(basic.look).dispatch({"n": n}) for n in range(53)][::-1]

    assert ids(queuety.list_workflows()) == newest_first[:50]
    assert ids(queuety.list_workflows(limit=2, before=newest_first[49])) == newest_first[50:52]
    assert not hasattr(queuety.list_workflows()[0], "state")


@pytest.mark.all_databases
def test_list_filters_combine(private_site):
    queuety = private_site.queuety
    runs = [queuety.workflow(name).then(basic.look).dispatch() for name in ("red", "red", "blue")]
    queuety.pause_workflow(runs[1])
    queuety.pause_workflow(runs[2])

    assert ids(queuety.list_workflows(name="red")) == [runs[1], runs[0]]
    assert ids(queuety.list_workflows(status=WorkflowStatus.PAUSED)) == [runs[2], runs[1]]
    assert ids(queuety.list_workflows(status="paused", name="red")) == [runs[1]]
    assert queuety.list_workflows(status="completed") == []


@pytest.mark.all_databases
def test_the_timeline_tells_every_attempt(site):
    run = site.queuety.workflow("told").then(basic.look).then(failing.succeed_third_time, "flaky").dispatch()
    site.finish(run)
    timeline = site.queuety.workflow_timeline(run)
    attempts = [event for event in timeline if event.step_name == "flaky" and event.duration is not None]

    assert [event.created_at for event in timeline] == sorted(event.created_at for event in timeline)
    assert [(event.step_index, event.attempt, event.error) for event in attempts] == [
        (1, 1, "ServiceDown: attempt 1 failed"),
        (1, 2, "ServiceDown: attempt 2 failed"),
        (1, 3, None),
    ]
    assert "in succeed_third_time" in attempts[0].traceback
    assert attempts[2].output == {"succeeded_on": 3}
    assert all(event.task_id and event.worker == "worker0@test" for event in attempts)


def test_the_timeline_tells_compensation_in_its_order(site):
    site.faults.inject("ship", permanent=True)
    run = order_saga(site.queuety).compensate_on_failure().dispatch()
    site.finish(run)
    handled = [event for event in site.queuety.workflow_timeline(run) if event.duration is not None]

    assert [event.step_name for event in handled] == ["reserve", "charge", "ship", "charge", "reserve"]
    assert handled[3].kind != handled[1].kind


def ended_task(recorder, name):
    return wait_for(lambda: [task for task in recorder.tasks(name) if task.ready])[0]


@pytest.mark.databases("mariadb")
def test_flower_shows_a_step_by_name_with_its_run_id_and_its_retries(site):
    with site.record_events() as recorder:
        run = site.queuety.workflow("watched").then(failing.succeed_third_time, "flaky").dispatch()
        task = ended_task(recorder, "watched.flaky")
    retries = [event for event in recorder.of_type("task-retried") if event["uuid"] == task.uuid]

    assert task.state == "SUCCESS"
    assert f"workflow_id={run}," in task.args
    assert task.uuid in {event.task_id for event in site.queuety.workflow_timeline(run)}
    assert [event["exception"] for event in retries] == [f"ServiceDown('attempt {n} failed')" for n in (1, 2)]


@pytest.mark.databases("mariadb")
def test_flower_shows_a_failure_with_the_handlers_own_exception(site):
    site.faults.inject("charge")
    with site.record_events() as recorder:
        run = order_saga(site.queuety, "doomed").dispatch()
        task = ended_task(recorder, "doomed.charge")

    assert (task.state, task.exception) == ("FAILURE", "ServiceDown('charge is down')")
    assert "in charge" in task.traceback
    assert f"workflow_id={run}," in task.args
