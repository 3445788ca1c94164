import pytest

from queuety_celery import DefinitionError
from tests.support.lab import Lab
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        # With two processes, Celery can store a plain task's RETRY over the result of its next try.
        site.start_worker("--include=tests.support.legacy_tasks", "--queues=celery", "--concurrency=1")
        yield site


def call(site, task, *arguments):
    result = site.app.send_task(f"legacy.{task}", arguments)
    wait_for(result.ready)
    return result.get()


def start(site, workflow, **payload):
    return call(site, "start", workflow, payload)


def failed_attempts(site, run):
    return sum(event.kind == "attempt_failed" for event in site.queuety.workflow_timeline(run))


def test_parameters_are_filled_by_name_and_results_are_stored(site):
    payload = {"discount": 1, "quantity": 3, "unrelated": True}

    results = {"total": 14, "label": "14 EUR", "legacy.price": 14}

    assert site.finish(start(site, "quote", **payload)).state == {**payload, **results}


def test_a_branch_gets_its_item_and_index(site):
    results = site.finish(start(site, "double", items=[4, 5])).state["doubled"]["results"]

    assert [result["output"] for result in results] == [[0, 8], [1, 10]]


@pytest.mark.parametrize(
    ("workflow", "error"),
    [("quote", "needs its parameter 'quantity'"), ("broken", "ValueError: no such customer")],
)
def test_what_celery_would_not_retry_fails_at_once(site, workflow, error):
    run = start(site, workflow)

    assert error in site.finish(run).error
    assert failed_attempts(site, run) == 1


@pytest.mark.parametrize(
    ("workflow", "attempts"),
    [
        ("retry", 4),
        ("autoretry", 4),
        ("retry of 6", 6),
        ("autoretry of 6", 6),
        ("unbound of 6", 6),
        ("one_retry of 6", 2),
        ("one_autoretry of 6", 2),
        ("inherited", 4),
    ],
)
def test_retries_become_attempts_up_to_the_limit(site, workflow, attempts):
    recovers, gives_up = (start(site, workflow, failures=count) for count in (attempts - 1, 99))

    assert site.finish(recovers).state["retries"] == attempts - 1
    assert "ConnectionError: gateway down" in site.finish(gives_up).error
    assert failed_attempts(site, gives_up) == attempts


def test_max_retries_of_none_is_no_limit(site):
    assert site.finish(start(site, "endless", failures=7)).state["retries"] == 7


def test_a_base_class_still_wraps_the_task(site):
    assert site.finish(start(site, "inherited", failures=0)).state["wrapped"] is True


def test_before_start_runs_first(site):
    assert site.finish(start(site, "prepared", tenant="acme")).state == {"tenant": "ACME"}


def test_a_replacement_runs_as_a_child(site):
    run = start(site, "replacing")

    assert site.finish(run).state == {"legacy.replacing": 20}
    assert site.queuety.list_workflows(limit=1)[0].parent_workflow_id == run


def test_the_countdown_of_a_retry_is_kept_in_the_database(site):
    run = start(site, "patient")
    wait_for(lambda: failed_attempts(site, run))
    site.finish(start(site, "quote", quantity=1))

    assert site.count_rows(f"queuety_jobs WHERE run_id = {run} AND status = 'pending' AND attempt = 1") == 1


@pytest.mark.parametrize("queue", ["queued", "routed"])
def test_the_step_goes_to_the_tasks_queue(site, queue):
    run = start(site, queue)
    wait_for(lambda: site.queue_length(queue))
    site.app.control.add_consumer(queue)

    assert site.finish(run).status == "completed"


def test_the_task_still_works_by_itself_with_its_own_limit(site):
    assert site.finish(start(site, "autoretry of 6", failures=5)).status == "completed"

    assert call(site, "price", 2, 10) == 20
    assert call(site, "autoretry", 3) == {"retries": 3}
    with pytest.raises(ConnectionError, match="gateway down"):
        call(site, "autoretry", 4)


def test_only_a_task_is_accepted(offline_queuety):
    with pytest.raises(DefinitionError, match="a Celery task"):
        offline_queuety.task_step(print)
