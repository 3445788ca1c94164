"""Queries that the rest of the suite reaches only after a fault or from a page, and so on one database."""

import pytest

from queuety_celery.store.db.database import read_clock
from queuety_celery.store.queries import attachments, browsing, jobs, outbox, runs
from queuety_celery.store.tables import schema
from queuety_celery.values.clock import SECOND
from tests.app import basic, fanning, order

pytestmark = pytest.mark.all_databases

TOKEN = 7


def query(site, function, *arguments, **options):
    return site.queuety._engine.database.transact(lambda db: function(db, *arguments, **options))


def pending_run(site, queue="celery"):
    with site.engine.begin() as db:
        return site.queuety.workflow("rare").then(basic.look).on_queue(queue).dispatch(connection=db)


def claimed_job(site):
    [job] = site.jobs(pending_run(site))
    assert query(site, jobs.claim, job.run_id, job.id, TOKEN, SECOND, "worker", "task")
    return job.run_id, job.id


def standing(site, run):
    [job] = site.jobs(run)
    return job.status, job.attempt


def test_only_its_holder_gives_a_claim_back(private_site):
    site = private_site
    run, job_id = claimed_job(site)

    query(site, jobs.unclaim, run, job_id, TOKEN + 1)
    assert standing(site, run) == ("running", 1)
    query(site, jobs.unclaim, run, job_id, TOKEN)
    assert standing(site, run) == ("pending", 0)


def test_a_job_left_to_a_newer_worker_waits_and_uses_no_attempt(private_site):
    site = private_site
    run, job_id = claimed_job(site)

    assert query(site, jobs.leave_to_others, run, job_id, TOKEN, lambda waited: 3600 * SECOND, None)
    assert standing(site, run) == ("pending", 0)
    assert query(site, outbox.lock_due, query(site, read_clock).reading, 10) == []


def test_a_job_that_could_not_be_sent_is_pending_again(private_site):
    site = private_site
    run = pending_run(site)
    ((job, _),) = query(site, jobs.sample, run)
    query(site, outbox.mark_sent, [job], 0, SECOND)
    assert standing(site, run) == ("sent", 0)

    query(site, outbox.mark_unsent, run, job.id, 0)
    assert standing(site, run) == ("pending", 0)


def test_a_damaged_job_is_set_aside_and_can_be_deleted(private_site):
    site = private_site
    damaged, sound = pending_run(site), pending_run(site)
    with site.engine.begin() as db:
        db.execute(schema.jobs.update().where(schema.jobs.c.run_id == damaged).values(kind="what"))
    now = query(site, read_clock).reading

    assert [job.run_id for job in query(site, outbox.lock_due, now, 10)] == [sound]
    assert site.jobs(damaged)[0].check_at > now
    query(site, jobs.delete_all, damaged)
    assert [job.run_id for job in site.jobs(damaged, sound)] == [sound]


def test_the_queues_and_definitions_in_use_are_listed_once(private_site):
    site = private_site
    first, _, other = (pending_run(site, queue) for queue in ("mail", "mail", "Mail"))

    assert sorted(query(site, outbox.queues)) == ["Mail", "mail"]
    assert sorted(query(site, runs.one_per_unfinished_definition)) == [first, other]


def test_the_newest_unconsumed_signals_come_first(site):
    run = site.queuety.workflow("rare").wait_for_signal("a").wait_for_signal("never").dispatch()
    for name in ("b", "c", "d", "a"):
        site.queuety.signal(run, name)
    site.wait_until_idle(run)

    assert [row.name for row in query(site, attachments.unconsumed_signals, run, None, 2)] == ["d", "c"]


def test_the_branches_and_snapshots_of_a_failed_run_are_summed_up(site):
    site.faults.inject("b", permanent=True)
    flow = site.queuety.workflow("rare").then(order.reserve, "reserve").compensate_with(order.release)
    run = flow.for_each("items", fanning.shout, max_concurrency=1).dispatch({"items": ["a", "b", "c"]})
    assert site.finish(run).status == "failed"

    assert query(site, browsing.branch_outcomes, run, 10) == ["completed", "failed", "pending"]
    tally = query(site, browsing.tally_snapshots, run)
    assert [(row.step_name, row.passes) for row in tally] == [("reserve", 1)]
