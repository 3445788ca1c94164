"""Canvases on real workers. This process has none of their tasks, and sends them by name."""

import json

import pytest
from celery import chord, exceptions, group

from tests.store.test_encryption import OLD
from tests.support.lab import Lab
from tests.support.marked import MARKER, tables_with
from tests.support.waiting import wait_for

INCLUDE = "--include=tests.canvas.worker_tasks"


@pytest.fixture(scope="module")
def site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        site.start_worker(INCLUDE, "--task-events")
        yield site


def work(site, name, **options):
    return site.app.signature("work", kwargs={"name": name}, **options)


def start(site, canvas, **options):
    return site.queuety.durable(canvas).apply_async(**options)


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_a_canvas_outlives_its_worker_and_its_broker_and_needs_no_backend(lab, database):
    site = lab.site(database, settings={"result_backend": None})
    worker = site.start_worker(INCLUDE)
    site.gates.hold("b", attempt=1)
    result = start(site, work(site, "a") | chord([work(site, "b"), work(site, "c")], work(site, "d")))
    site.effects.wait_for(result.workflow_id, "b")

    worker.kill()
    site.broker.flushdb()
    site.start_worker(INCLUDE)

    assert result.get(timeout=60) == "d"
    assert [one.details["state"] for one in site.effects.of(result.workflow_id, "b")] == [
        {"before": ["a"], "retries": 0}
    ] * 2
    assert site.effects.of(result.workflow_id, "d")[0].details["state"]["before"] == [["b", "c"]]


def test_a_dispatch_joins_the_callers_transaction(site):
    with site.engine.connect() as connection:
        lost = start(site, group(work(site, "a"), work(site, "b")), connection=connection)
        connection.rollback()
        kept = start(site, group(work(site, "a"), work(site, "b")), connection=connection)
        connection.commit()

    assert kept.get(timeout=30) == ["a", "b"]
    assert site.effects.of(lost.workflow_id) == []


def test_flower_shows_each_task_under_its_own_name(site):
    with site.record_events() as events:
        run = start(site, work(site, "a") | work(site, "b", shadow="other")).workflow_id

        def shown():
            return [
                task.name for task in events.tasks() if f"={run}," in (task.args or "") and task.succeeded
            ]

        wait_for(lambda: len(shown()) == 2)

    assert shown() == ["work", "other"]


def test_a_message_has_the_queue_and_the_priority_that_celery_would_give_it(site):
    start(site, group(work(site, "a", queue="unserved", priority=3), work(site, "b", queue="unserved")))

    properties = [json.loads(message)["properties"] for message in site.queued_messages("unserved")]

    assert [one["priority"] for one in properties] == [0, 3]


def test_a_soft_time_limit_is_raised_in_the_task(site):
    assert start(site, site.app.signature("sleep"), soft_time_limit=0.1).get(timeout=30) == "cleaned up"


@pytest.mark.parametrize("task", ["stubborn", "deaf"])
def test_a_hard_time_limit_fails_the_task_for_good(site, task):
    signature = (
        site.app.signature("sleep", kwargs={"deaf": True}) if task == "deaf" else site.app.signature(task)
    )
    result = start(site, signature, soft_time_limit=0.1, time_limit=0.5)

    with pytest.raises(exceptions.TimeLimitExceeded):
        result.get(timeout=60)

    assert site.effects.names(result.workflow_id) == ["sleep" if task == "deaf" else "SoftTimeLimitExceeded"]


def test_the_workers_own_time_limit_holds(lab):
    site = lab.site("sqlite")
    site.start_worker(INCLUDE, "--soft-time-limit=0.1")

    assert start(site, site.app.signature("sleep")).get(timeout=30) == "cleaned up"


def test_a_task_that_the_worker_lacks_waits_for_one_that_has_it(site):
    run = start(site, site.app.signature("deployed_later")).workflow_id

    wait_for(lambda: site.queuety.explain_workflow(run).cause == "handler_missing")

    site.queuety.durable_result(run).revoke()
    assert site.finish(run).status == "cancelled"


def test_with_encryption_no_value_is_in_a_table_a_message_or_a_log(lab):
    site = lab.site("mariadb", settings={"queuety_encryption_keys": [OLD]})
    with site.broker.monitor() as monitor:
        worker = site.start_worker(INCLUDE, "--task-events")
        leaky = site.app.signature("leaky", (MARKER,), immutable=True)
        leaky.set(link_error=[site.app.signature("leaky_errback"), work(site, "errback")])
        result = start(site, group(site.app.signature("leaky", (MARKER,)), leaky), headers={"tenant": MARKER})

        assert [str(one) for one in result.get(timeout=30, propagate=False)] == [MARKER + "!"] * 2
        wait_for(lambda: not site.count_rows("queuety_jobs"))
        site.broker.echo("the end")
        commands = "".join(iter(lambda: monitor.next_command()["command"], "ECHO the end"))

    assert "errback" in [one.name for one in site.effects.all()]
    assert tables_with(site, MARKER) == set()
    assert MARKER not in commands + worker.log()
