import os
import signal

import pytest

from queuety_celery import DefinitionError, Limit, PermanentError, step_context
from tests.app import basic, order
from tests.app.order import order_saga
from tests.support.commits import lose_answer_to_next_commit
from tests.support.waiting import wait_for


def tasks_of(bench, run):
    return [int(event.task_id.split()[1]) for event in bench.events(run, "step_completed") if event.task_id]


@pytest.mark.all_databases
def test_steps_share_a_task_and_each_keeps_its_own_event_key_and_snapshot(bench):
    keys = []

    def count(state):
        keys.append(step_context().idempotency_key)
        return {"n": state["n"] + 1}

    flow = bench.queuety.workflow("saga").inline(60)
    for _ in range(3):
        flow = flow.then(bench.handler(f"do{_}", does=count)).compensate_with(bench.handler(f"undo{_}"))
    run = flow.wait_for_signal("never").dispatch({"n": 0})
    bench.drain()

    assert (bench.tasks, len(set(keys))) == (1, 3)
    assert [(event.attempt, event.output) for event in bench.events(run, "step_completed")] == [
        (1, {"n": n}) for n in (1, 2, 3)
    ]
    bench.queuety.cancel_workflow(run)
    bench.drain()
    assert [(call.name, call.state["n"]) for call in bench.calls[3:]] == [
        ("undo2", 3),
        ("undo1", 2),
        ("undo0", 1),
    ]


def test_only_plain_steps_on_the_same_queue_and_priority_go_inline(bench):
    plain = bench.handler("plain")
    flow = bench.flow(plain, plain).inline(60)
    for other in (
        bench.handler("elsewhere", queue="reports"),
        bench.handler("urgent", priority="urgent"),
        bench.handler("limited", Limit("api", concurrency=5)),
    ):
        flow = flow.then(other).then(plain)
    run = flow.delay(0).then(plain).parallel([plain]).then(plain).dispatch()
    bench.drain()

    assert tasks_of(bench, run) == [1, 1, 2, 3, 4, 5, 6, 6, 7, 7, 9, 9]


@pytest.mark.parametrize(
    ("setting", "own", "tasks"), [(None, None, 3), (60, None, 1), (60, 0, 3), (None, 60, 1), (None, 1e-9, 3)]
)
def test_the_builder_outranks_the_setting_and_the_time_runs_out(
    lab, migrated_url, bench, setting, own, tasks
):
    site = lab.site(url=bench.site.database_url, migrate=False, settings={"queuety_inline_seconds": setting})
    bench = type(bench)(site)
    flow = bench.flow(*[bench.handler("step")] * 3)
    run = (flow if own is None else flow.inline(own)).dispatch()
    bench.drain()

    assert (bench.status(run).status, bench.tasks) == ("completed", tasks)


@pytest.mark.parametrize(("action", "status"), [("pause", "paused"), ("cancel", "cancelled")])
def test_a_pause_or_a_cancel_takes_effect_at_the_next_step(bench, action, status):
    def interrupt(state):
        getattr(bench.queuety, f"{action}_workflow")(step_context().workflow_id)

    steps = bench.handler("first"), bench.handler("second", does=interrupt), bench.handler("third")
    run = bench.flow(*steps).inline(60).dispatch()
    bench.drain()

    assert (bench.status(run).status, bench.story()) == (status, [(run, "first"), (run, "second")])


def test_a_deadline_takes_effect_at_the_next_step(bench):
    def outlast(state):
        wait_for(lambda: any(job.kind == "deadline" for job in bench.released()))

    flow = bench.flow(bench.handler("slow", does=outlast), bench.handler("never")).inline(60)
    run = flow.must_complete_within(0.5).dispatch()
    bench.drain()

    assert bench.status(run).error.startswith("DeadlineExceeded")
    assert "never" not in [call.name for call in bench.calls]


def test_a_failed_inline_step_uses_its_own_attempts_in_tasks_of_their_own(bench):
    def fail_once(state):
        if step_context().attempt == 1:
            raise ConnectionError("down")

    flaky = bench.handler("flaky", does=fail_once, backoff=[0])
    run = bench.flow(bench.handler("plain"), flaky, "plain").inline(60).dispatch()
    bench.drain()

    assert [event.attempt for event in bench.events(run, "step_completed")] == [1, 2, 1]
    assert tasks_of(bench, run) == [1, 2, 2]


def test_a_step_that_this_worker_lacks_goes_to_the_queue(bench):
    run = bench.flow(bench.handler("plain"), "unknown").inline(60).dispatch()
    bench.work()

    assert [(job.status, job.attempt) for job in bench.site.jobs(run)] == [("sent", 0)]


@pytest.mark.parametrize("transactional", [False, True])
def test_a_step_claimed_by_an_unanswered_commit_uses_no_attempt(bench, monkeypatch, transactional):
    first = bench.handler(
        "first", does=lambda state: lose_answer_to_next_commit(monkeypatch), transactional=transactional
    )
    run = bench.flow(first, bench.handler("second")).inline(60).dispatch()
    bench.work()
    assert bench.story() == [(run, "first")]
    wait_for(bench.released)
    bench.drain()

    assert bench.story() == [(run, "first"), (run, "second")]
    assert [event.attempt for event in bench.events(run, "step_completed")] == [1, 1]


def test_legs_go_inline_with_their_parent_and_a_detour_cannot_ask_for_it(bench):
    step = bench.handler("step")
    run = bench.queuety.workflow("parent").inline(60).parallel([bench.flow(step, step)]).dispatch()
    bench.drain()

    assert len(set(tasks_of(bench, run + 1))) == 1
    with pytest.raises(DefinitionError, match="sets inline"):
        bench.flow(step).on_error(PermanentError, bench.flow(step).inline())


def test_the_kit_gives_the_same_result(desk):
    status = desk.run(desk.flow("a", "b", "c").inline())
    assert (status.status, status.state["last"]) == ("completed", "c")


def test_a_real_worker_logs_each_step_and_resumes_at_the_step_that_a_kill_cut_off(private_site):
    site = private_site
    doomed = site.start_worker()
    site.gates.hold("charge", attempt=1)
    run = order_saga(site.queuety).inline(60).dispatch({"order": 7})
    site.effects.wait_for(run, "charge")
    assert f"Workflow {run}, order.charge: runs inline in task" in doomed.log()
    doomed.kill()
    site.start_worker()

    assert site.finish(run).state == {"order": 7, **order.SHIPPED}
    assert [(one.name, one.attempt) for one in site.effects.of(run)] == [
        ("reserve", 1),
        ("charge", 1),
        ("charge", 2),
        ("ship", 1),
    ]


@pytest.mark.parametrize("pool", ["prefork", "threads", pytest.param("solo", marks=pytest.mark.slow)])
def test_a_warm_shutdown_takes_effect_at_the_next_step(bench, pool):
    site = bench.site
    worker = site.start_worker(f"--pool={pool}")
    site.gates.hold("look")
    run = site.queuety.workflow("long").inline(600).then(basic.look).then(basic.increment).dispatch()
    site.effects.wait_for(run, "look")
    os.kill(worker.pid, signal.SIGTERM)
    wait_for(lambda: "Warm shutdown" in worker.log())
    if pool == "prefork":
        wait_for(lambda: list(site.directory.glob("queuety-leases-*/stop")))
    site.gates.release("look")
    wait_for(lambda: not worker.alive)

    # The step has gone to the queue, from which Celery may still have taken it.
    assert (site.status(run).current_step > 0, "runs inline" in worker.log()) == (True, False)


def test_no_step_starts_after_a_cancel_that_came_while_children_were_published(bench, monkeypatch):
    child = bench.flow(bench.handler("child"))
    flow = bench.flow(bench.handler("first")).inline(60).start_workflows("items", child, "ids")
    run = flow.then(bench.handler("last")).dispatch({"items": [{}]})
    bench.before_next_publish(monkeypatch, lambda: bench.queuety.cancel_workflow(run))
    bench.drain(run)
    assert [call.name for call in bench.calls] == ["first"]
