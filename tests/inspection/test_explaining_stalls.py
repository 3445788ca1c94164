"""What ``explain_workflow`` says when a worker or a relay is missing."""

import re

import pytest
from sqlalchemy import event, text

from queuety_celery.store.queries import jobs, relays, workers
from queuety_celery.store.queries.workers import Worker
from queuety_celery.values.clock import SECOND
from tests.app import basic, fanning
from tests.support.waiting import wait_for


def explained_as(site, run, cause):
    """The message, once the run has this cause."""

    def message():
        found = site.queuety.explain_workflow(run)
        return found.cause == cause and found.message

    return wait_for(message, what=f"run {run} to be explained as {cause}")


def cause_of(site, run):
    return site.queuety.explain_workflow(run).cause


def store(site, work):
    return site.queuety._engine.database.run(work)


def sql(site, statement):
    with site.engine.begin() as db:
        db.execute(text(statement))


def test_a_queue_that_nobody_consumes_is_told_from_a_backlog(private_site):
    site, flow = private_site, private_site.queuety.workflow("queues")
    worker = site.start_worker("--concurrency=1")
    wait_for(lambda: site.count_rows("queuety_workers"))
    site.gates.hold("look")
    site.effects.wait_for(busy := flow.then(basic.look).dispatch(), "look")
    behind = flow.then(basic.do_nothing).dispatch()
    fan_out = flow.on_queue("imports").for_each("items", fanning.echo)
    parent = flow.run_workflow("child", fan_out).dispatch({"items": list(range(20))})

    assert [cause_of(site, run) for run in (busy, behind)] == ["running", "queued"]
    for run in (parent, parent + 1):
        assert cause_of(site, run) == "no_consumer"
        assert "the queue “imports”, which no worker consumes" in site.queuety.explain_workflow(run).message

    site.app.control.add_consumer("imports")
    explained_as(site, parent, "queued")
    site.gates.release_all()
    assert site.finish(parent).status == "completed"
    assert worker.stop() == 0
    assert cause_of(site, flow.then(basic.do_nothing).dispatch()) == "no_consumer"


def test_a_killed_worker_is_named_with_the_time_of_the_takeover(private_site):
    site = private_site
    worker = site.start_worker("--pool=solo")
    site.gates.hold("look", attempt=1)
    run = site.queuety.workflow("orphan").then(basic.look, "look").dispatch()
    site.effects.wait_for(run, "look")
    worker.kill()

    message = explained_as(site, run, "worker_lost")
    assert re.search(
        r"“look” has lost its worker, worker0@test\. It will be taken over .* at 20\d\d-", message
    )
    sql(site, "DELETE FROM queuety_relays")
    assert "as soon as a relay runs" in explained_as(site, run, "worker_lost")
    site.start_worker("--pool=solo")
    assert site.finish(run).status == "completed"


def test_a_silent_worker_is_lost_before_its_lease_ends_unless_that_is_still_renewed(lab):
    site = lab.site(settings={"queuety_lease_seconds": 600})
    run = site.queuety.workflow("orphan").then(basic.look).dispatch()
    store(site, lambda db: workers.beat(db, "id", Worker("gone@host", ["celery"], 1, "prefork", 1)))
    store(site, lambda db: jobs.claim(db, run, "1", 7, 200 * SECOND, "gone@host", "task"))
    assert cause_of(site, run) == "running"

    sql(site, f"UPDATE queuety_workers SET seen_at = seen_at - {10 * SECOND}")
    assert cause_of(site, run) == "worker_lost"
    assert "taken over when its lease ends, at 20" in site.queuety.explain_workflow(run).message
    sql(site, f"UPDATE queuety_jobs SET check_at = check_at + {400 * SECOND}")
    assert cause_of(site, run) == "running"


def test_a_job_that_is_not_published_has_no_relay(lab):
    site = lab.site()
    with site.engine.begin() as db:
        run = site.queuety.workflow("unsent").then(basic.look).dispatch(connection=db)
    sleeper = site.queuety.workflow("later").delay(days=1).dispatch()
    assert [cause_of(site, run), cause_of(site, sleeper)] == ["no_relay", "sleeping"]

    store(site, lambda db: relays.beat(db, "stuck", 2**61))
    sql(site, f"UPDATE queuety_jobs SET check_at = check_at - {60 * SECOND} WHERE run_id = {run}")
    assert "A relay is running, so check its log and the broker" in explained_as(site, run, "no_relay")


@pytest.mark.all_databases
def test_one_lost_branch_is_found_among_more_than_are_read(private_site, monkeypatch):
    monkeypatch.setattr("queuety_celery.store.queries.browsing.JOBS_LOOKED_AT", 20)
    site, statements = private_site, []
    flow = site.queuety.workflow("wide").for_each("items", fanning.echo, name="each")
    small, large = (flow.dispatch({"items": [0] * size}) for size in (10, 100))
    event.listen(
        site.queuety._engine.database.pools.single, "before_cursor_execute", lambda *_: statements.append(1)
    )

    def cost(run):
        statements.clear()
        assert cause_of(site, run) == "no_consumer"
        return len(statements)

    cost(small)  # reads the definition
    assert 0 < cost(large) == cost(small)
    store(site, lambda db: jobs.claim(db, large, "1.99", 7, 0, "gone@host", "task"))
    assert "Branch 99 of step “each” has lost its worker" in explained_as(site, large, "worker_lost")
