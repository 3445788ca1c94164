"""A handler that cannot be interrupted, as on the threads pool."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from queuety_celery import Limit, step_context
from queuety_celery.maintenance.expired_leases import LeaseRecovery
from queuety_celery.store.db.database import read_clock
from queuety_celery.worker import leases
from tests.support.waiting import wait_for

ONE = Limit("one", concurrency=1)


@pytest.fixture
def overdue(bench):
    """A run whose handler is past its timeout, and the call that lets it return."""
    is_overdue, may_return = Event(), Event()

    def charge(state):
        wait_for(lambda: step_context()._lease.is_overdue)
        is_overdue.set()
        may_return.wait(60)
        return {"charged": True}

    flow = bench.flow(bench.handler("charge", ONE, does=charge, timeout=0.05))
    flow = flow.compensate_with(bench.handler("refund"), partial=True).compensate_on_failure()
    run = flow.dispatch()
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(bench.work)
        assert is_overdue.wait(30)
        yield run, lambda: (may_return.set(), work.result())
        may_return.set()


def recover(bench):
    LeaseRecovery(bench.engine, second_look_seconds=0).run(bench.engine.database.run(read_clock).now())


def test_it_keeps_its_slot_and_its_late_result_counts(bench, overdue):
    run, let_it_return = overdue
    bench.flow("charge").dispatch()
    keeper = bench._executor.keeper.get()
    keeper._tend(keeper._held.copy())
    recover(bench)
    assert (bench.released(), bench.counts("one")) == ([], (1, 1))

    let_it_return()

    assert (bench.status(run).status, bench.status(run).state) == ("completed", {"charged": True})


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_long_after_its_timeout_nothing_is_undone(bench, overdue, monkeypatch, is_cancelled):
    run, _ = overdue
    if is_cancelled:
        bench.queuety.cancel_workflow(run)
    monkeypatch.setattr(leases, "OVERRUN_SECONDS", 0)

    wait_for(lambda: recover(bench) or bench.events(run, "attempt_failed"))
    bench.drain()

    status = bench.status(run)
    assert (status.compensation, bench.story()) == ("failed" if is_cancelled else None, [(run, "charge")])
    assert "still running" in status.error


def test_one_that_gives_up_at_its_timeout_has_timed_out(bench):
    def export(state):
        wait_for(lambda: step_context().cancelled)
        return {"rows": 8}

    run = bench.flow(bench.handler("export", does=export, timeout=0.05, max_attempts=1)).dispatch()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(bench.work).result()

    assert bench.status(run).error.startswith("StepTimeout")
