"""Stored documents carry a number, and only a stored value is ever called damaged."""

import json
import logging

import pytest
from sqlalchemy import text

from queuety_celery import SetupError
from queuety_celery.store.queries import runs
from queuety_celery.values import formats
from tests.app import basic
from tests.support.waiting import wait_for

LATER = formats.FORMAT + 1


def change_document(site, table, column, where, **changes):
    with site.engine.begin() as db:
        document = json.loads(db.scalar(text(f"SELECT {column} FROM {table} WHERE {where} FOR UPDATE")))
        changed = {key: value for key, value in {**document, **changes}.items() if value is not None}
        db.execute(text(f"UPDATE {table} SET {column} = :new WHERE {where}"), {"new": json.dumps(changed)})


def test_a_worker_puts_back_the_job_of_a_newer_format(private_site):
    site, flow = private_site, private_site.queuety.workflow("newer").max_attempts(1).then(basic.increment)
    with site.engine.begin() as db:
        run = flow.dispatch(connection=db)
        db.execute(text("UPDATE queuety_jobs SET kind = 'invented'"))
        db.execute(text(f"UPDATE queuety_runs SET format = {LATER}"))
    change_document(site, "queuety_runs", "details", f"id = {run}", invented=True)
    change_document(site, "queuety_jobs", "details", f"run_id = {run}", format=LATER, step=[])
    worker = site.start_worker()

    wait_for(lambda: worker.log().count("retry: ") >= 2)
    assert site.finish(flow.dispatch()).status == "completed"
    assert worker.log().count("Could not run job") == 1
    assert "damaged" not in worker.log()
    with pytest.raises(SetupError, match=f"has format {LATER}.*Upgrade"):
        site.status(run)

    # What a newer worker would find, once no worker holds the job.
    worker.stop()
    with site.engine.begin() as db:
        assert db.execute(text("SELECT attempt, claim FROM queuety_jobs")).all() == [(0, None)]
        db.execute(text("UPDATE queuety_jobs SET kind = 'step', status = 'pending', due_at = 0"))
        db.execute(text(f"UPDATE queuety_runs SET format = {formats.FORMAT}"))
    change_document(site, "queuety_runs", "details", f"id = {run}", invented=None)
    change_document(site, "queuety_jobs", "details", f"run_id = {run}", format=None, step="0")
    site.start_worker()
    assert site.finish(run).state == {"count": 1}


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError, AttributeError])
def test_a_bug_of_ours_is_not_reported_as_damage(desk, monkeypatch, caplog, bug):
    def broken(*arguments):
        raise bug("a slip")

    flow = desk.flow("a")
    run = flow.dispatch()
    exported = desk.queuety.export_workflow(run)
    monkeypatch.setattr(runs, "load_details", broken)

    with caplog.at_level(logging.ERROR):
        for call in (desk.drain, lambda: desk.queuety.replay_workflow(exported)):
            with pytest.raises(bug, match="a slip"):
                call()

    assert "because of a bug in queuety_celery" in caplog.text
    assert "damaged" not in caplog.text
