"""An app whose ``Task`` base class commits after the task's body."""

import pytest

from tests.support.lab import Lab
from tests.support.site import CELERY


@pytest.fixture(scope="module")
def site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        with site.engine.begin() as db:
            db.exec_driver_sql("CREATE TABLE bookings (run BIGINT, attempt INT)")
        options = ["--concurrency=1", "--without-mingle", "--without-gossip"]
        site.start("worker", [*CELERY[:3], "-A", "tests.support.committing_app", "worker", *options], "ready")
        yield site


def booked_attempts(site, run):
    with site.engine.connect() as db:
        return db.exec_driver_sql(f"SELECT attempt FROM bookings WHERE run = {run}").scalars().all()


def errors(site, run):
    return [event.error for event in site.queuety.workflow_timeline(run) if event.kind == "attempt_failed"]


@pytest.mark.parametrize(
    ("mishap", "error"),
    [("die", "WorkerLost"), ("raise", "ConnectionError: the commit failed"), ("repeat", "body again")],
)
def test_a_step_is_recorded_only_after_the_base_class_has_committed(site, mishap, error):
    run = site.queuety.workflow("step").then("book").dispatch({"mishap": mishap})

    assert site.finish(run).state == {"mishap": mishap, "booked": True}
    assert booked_attempts(site, run) == [2]
    assert [error in text for text in errors(site, run)] == [True]


@pytest.mark.parametrize("role", ["branch", "reducer", "compensation", "hook"])
def test_so_is_every_other_handler(site, role):
    flow = site.queuety.workflow(role)
    flow = {
        "branch": flow.for_each("items", "book"),
        "reducer": flow.for_each("items", "nothing", reducer="book"),
        "compensation": flow.then("nothing").compensate_with("book"),
        "hook": flow.then("nothing").on_cancel("book"),
    }[role]
    run = flow.wait_for_signal("never").dispatch({"mishap": "raise", "items": [1]})
    site.wait_for_status(run, status="waiting_for_signal")
    site.queuety.cancel_workflow(run)
    site.wait_until_idle(run)

    assert booked_attempts(site, run) == [2]


def test_an_error_that_the_base_class_swallows_still_fails_the_step(site):
    run = site.queuety.workflow("swallowed").then("book").dispatch({"mishap": "swallow"})

    assert "no such account" in site.finish(run).error
    assert (booked_attempts(site, run), len(errors(site, run))) == ([], 1)


def test_a_handler_that_the_base_class_skips_is_not_taken_for_done(site):
    run = site.queuety.workflow("skipped").then("book").then("nothing").dispatch({"mishap": "skip next"})

    assert site.finish(run).status == "completed"
    assert ["without calling the task's body" in text for text in errors(site, run)] == [True]


def test_an_existing_task_enters_the_base_class_once(site):
    run = site.queuety.workflow("task").then("task:book_as_task").dispatch()

    assert site.finish(run).status == "completed"
    assert (booked_attempts(site, run), errors(site, run)) == ([1], [])
