"""Interleavings that need two real connections. The test plays the worker, so it can stop it anywhere."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

import pytest
from sqlalchemy import event, text

from queuety_celery import PermanentError, step_context
from queuety_celery.maintenance.expired_leases import LeaseRecovery
from queuety_celery.operations import control
from queuety_celery.store.db import prepared
from queuety_celery.store.queries import timeline
from queuety_celery.transport.loop import RelayLoop
from queuety_celery.worker.delivery import Delivery
from tests.support.config import LEASE_SECONDS, REPUBLISH_SECONDS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")


def rows(site, sql):
    with site.engine.connect() as db:
        return db.execute(text(sql)).all()


def open_jobs(site):
    return rows(site, "SELECT run_id, id FROM queuety_jobs WHERE status IN ('pending', 'sent')")


def execute(site, run, job):
    return site.queuety._runtime().executor.execute(Delivery(run, job, "task", "worker"))


def drain(site):
    while jobs := open_jobs(site):
        execute(site, *jobs[0])


def idle_step(site):
    return site.queuety.handler(name="idle")(lambda state: None)


def relay_loop(site):
    runtime = site.queuety._runtime()
    return RelayLoop(runtime.engine, runtime.relay)


@pytest.mark.parametrize("targets", [1, 5])
def test_a_run_that_ends_while_a_wait_for_it_begins_wakes_the_waiter(private_site, targets):
    site, queuety = private_site, private_site.queuety
    target = queuety.workflow("target").wait_for_signal("go")
    ids = [target.dispatch() for _ in range(targets)]

    with ThreadPoolExecutor(1) as pool:

        def cancel_and_linger(change):
            control.cancel(change)
            waiter = pool.submit(queuety.workflow("waiter").wait_for_workflows(ids).dispatch)
            wait([waiter], timeout=1)  # it should be blocked until this transaction commits
            return waiter

        waiter = queuety._change(ids[0], cancel_and_linger).result()
    drain(site)

    assert site.status(waiter).status == "failed"


def test_a_callers_old_snapshot_can_signal_a_newer_run(private_site):
    site = private_site
    with site.engine.begin() as db:
        db.execute(text("SELECT COUNT(*) FROM queuety_relays"))
        run = site.queuety.workflow("paid").wait_for_signal("paid").dispatch()
        site.queuety.signal(run, "paid", connection=db)
    drain(site)

    assert site.status(run).status == "completed"


@pytest.mark.databases("mariadb")
def test_a_transactional_worker_that_freezes_before_its_commit_loses_the_run(private_site):
    site, frozen, thawed = private_site, Event(), Event()

    def freeze(db):
        frozen.set()
        thawed.wait()

    @site.queuety.handler(name="book", transactional=True)
    def book(state):
        if not frozen.is_set():
            event.listen(step_context().connection, "commit", freeze)

    run, loop = site.queuety.workflow("booking").then(book).dispatch(), relay_loop(site)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(execute, site, run, "1")
        try:
            assert frozen.wait(30)
            site.queuety._runtime().executor.keeper.get()._held.clear()  # a frozen process renews nothing
            # Other transactions of a silent client are ended after ten seconds.
            wait_for(lambda: loop.one_pass() and open_jobs(site), 10 + 4 * LEASE_SECONDS, "recovery", 0.25)
        finally:
            thawed.set()


@pytest.mark.databases("mariadb")
def test_a_retried_compensation_undoes_the_child_before_the_parent(private_site):
    site, queuety, broken = private_site, private_site.queuety, [True]

    @queuety.handler(name="undo")
    def undo(state):
        if broken:
            raise PermanentError("the bank is away")

    step = idle_step(site)
    child = queuety.workflow("child").then(step).compensate_with(undo).wait_for_signal("go")
    parent = queuety.workflow("parent").then(step).compensate_with(undo)
    run = parent.run_workflow("child", child).dispatch()
    drain(site)
    queuety.cancel_workflow(run)
    drain(site)
    assert site.status(run).compensation == "failed"

    broken.clear()
    queuety.retry_compensation(run)

    assert [job for owner, job in open_jobs(site) if owner == run and job.startswith("undo")] == []
    drain(site)
    assert site.status(run).compensation == "completed"


@pytest.mark.databases("mariadb")
def test_a_lost_message_is_replaced_on_a_busy_queue_although_its_probe_was_lost_too(private_site):
    site, loop = private_site, relay_loop(private_site)
    flow = site.queuety.workflow("busy").then(idle_step(site))
    run = flow.dispatch()
    site.purge_queue()
    wait_for(lambda: loop.one_pass() and site.queue_length(), what="a probe")
    site.purge_queue()
    flow.dispatch()

    def serve_one_of_two_messages():
        if site.queue_length() < 2:
            flow.dispatch()
        loop.one_pass()
        message = json.loads(site.broker.rpop("celery\x06\x166"))
        args = json.loads(base64.b64decode(message["body"]))[0]
        site.app.tasks[message["headers"]["task"]].apply(args, throw=True)
        return site.status(run).status == "completed"

    wait_for(serve_one_of_two_messages, 6 * REPUBLISH_SECONDS, "the lost job to run", 0.2)


def lose_fail_and_retry(site, run, job):
    """What goes on while a worker is frozen. The retry's job has the same id, and counts attempts anew."""

    def taken_back():
        with site.engine.begin() as db:
            db.execute(text("UPDATE queuety_jobs SET check_at = 1 WHERE status = 'running'"))
        LeaseRecovery(site.queuety._engine, second_look_seconds=0).run(now=2)
        return open_jobs(site)

    wait_for(taken_back)
    execute(site, run, job)
    site.queuety.retry_workflow(run)
    assert open_jobs(site) == [(run, job)]


def test_a_worker_that_thaws_in_its_handler_after_a_retry_commits_nothing(private_site):
    site, calls = private_site, []

    @site.queuety.handler(name="pay", max_attempts=1)
    def pay(state):
        calls.append(call := len(calls) + 1)
        if call == 1:
            lose_fail_and_retry(site, run, job)
        return {"call": call}

    site.queuety.workflow("frozen").then(pay).dispatch()
    [(run, job)] = open_jobs(site)

    assert execute(site, run, job).summary.startswith("discarded")
    drain(site)
    assert (site.status(run).status, site.status(run).state) == ("completed", {"call": 2})


def freeze_before_reading_the_claim(monkeypatch, meanwhile):
    """That can happen where statements go out one at a time."""
    send = prepared.Packet._execute

    def send_and_freeze(packet, statements):
        answers = send(packet, statements)
        monkeypatch.undo()
        meanwhile()
        return answers

    monkeypatch.setattr(prepared, "MULTI_STATEMENTS", 0)
    monkeypatch.setattr(prepared.Packet, "_execute", send_and_freeze)


def test_a_worker_that_thaws_in_its_claim_after_a_retry_claims_the_new_job(private_site, monkeypatch):
    site, holders = private_site, []

    @site.queuety.handler(name="pay", max_attempts=1)
    def pay(state):
        holders.extend(rows(site, "SELECT status, attempt FROM queuety_jobs WHERE claim IS NOT NULL"))

    site.queuety.workflow("frozen").then(pay).dispatch()
    [(run, job)] = open_jobs(site)
    freeze_before_reading_the_claim(monkeypatch, lambda: lose_fail_and_retry(site, run, job))
    execute(site, run, job)

    assert (site.status(run).status, holders) == ("completed", [("running", 1)])
    attempts = [(e.kind, e.task_id, e.attempt) for e in site.queuety.workflow_timeline(run) if e.task_id]
    assert attempts == [("attempt_failed", "task", 1), ("step_completed", "task", 1)]


def test_a_worker_that_loses_its_claim_before_it_has_read_it_claims_under_a_new_name(
    private_site, monkeypatch
):
    site = private_site
    run = site.queuety.workflow("frozen").then(idle_step(site)).dispatch()
    loop = relay_loop(site)

    def is_taken_back_and_sent():
        loop.one_pass()
        return rows(site, "SELECT attempt FROM queuety_jobs WHERE status = 'sent'") == [(1,)]

    freeze_before_reading_the_claim(monkeypatch, lambda: wait_for(is_taken_back_and_sent))
    assert execute(site, run, "1").summary == "done"

    history = site.queuety._engine.database.run(lambda db: timeline.read(db, run))
    lost, completed = (one.details for one in history if "claim" in one.details)
    assert (lost["attempt"], completed["attempt"]) == (1, 2)
    assert lost["claim"] != completed["claim"]
