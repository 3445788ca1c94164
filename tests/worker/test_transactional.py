import os
import signal
from functools import cache

import pytest
from sqlalchemy import text

from tests.app import basic, bookkeeping, order
from tests.app.bookkeeping import credit, debit
from tests.support.lab import Lab
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

# While a handler holds SQLite's one write lock, nothing else can happen to its run.
servers_only = pytest.mark.databases("mariadb", "mysql")


@pytest.fixture(scope="module")
def banks(session_lab):
    with Lab(parent=session_lab) as lab:

        @cache
        def bank_on(database):
            site = lab.site(database)
            with site.engine.begin() as db:
                db.execute(text("CREATE TABLE ledger (run BIGINT, entry VARCHAR(20), attempt INT)"))
                db.execute(text("CREATE TABLE accounts (id INT PRIMARY KEY, moves INT)"))
                db.execute(text("INSERT INTO accounts VALUES (1, 0), (2, 0)"))
            site.start_worker()
            return site

        yield bank_on


@pytest.fixture
def bank(banks, database):
    """A site of this module's own, because handlers kill its pool's processes."""
    site = banks(database)
    yield site
    site.faults.mend()
    site.gates.release_all()


def ledger(site, run):
    with site.engine.connect() as db:
        rows = db.execute(text("SELECT entry, attempt FROM ledger WHERE run = :run"), {"run": run})
        return sorted(map(tuple, rows))


def start(site, handler, **payload):
    return site.queuety.workflow("books").then(handler).dispatch(payload)


def test_only_the_attempt_that_completes_the_step_writes(bank):
    recovers = start(bank, debit, failures={"debit": 2})
    gives_up = start(bank, debit, failures={"debit": 3})
    refused = start(bank, bookkeeping.return_nan)

    assert bank.finish(recovers).state["debited"] is True
    assert "debit failed" in bank.finish(gives_up).error
    assert "total" in bank.finish(refused).error
    assert [ledger(bank, run) for run in (recovers, gives_up, refused)] == [[("debit", 3)], [], []]


@pytest.mark.slow_on_mysql
def test_a_step_killed_at_any_point_writes_once(bank):
    attempts = {"before the write": 2, "after the write": 2, "before the commit": 2, "after the commit": 1}
    flow = bank.queuety.workflow("books").then(debit).then(basic.report_pid)
    runs = {point: flow.dispatch({"die": {"debit": point}}) for point in attempts}
    fan = bank.queuety.workflow("books").for_each("payees", bookkeeping.pay_out)
    branches = fan.dispatch({"payees": ["a", "b"], "die": {"a": "after the write", "b": "after the commit"}})

    for point, run in runs.items():
        state = bank.finish(run, timeout=60).state
        assert ledger(bank, run) == [("debit", attempts[point])], point
        assert len(bank.effects.of(run, "debit")) == attempts[point], point
        with pytest.raises(ProcessLookupError):
            os.kill(bank.effects.of(run, "debit")[0].pid, 0)
        assert (state["debited"], state["attempt"]) == (True, 1)
    assert bank.finish(branches, timeout=60).status == "completed"
    assert ledger(bank, branches) == [("a", 2), ("b", 1)]


def test_branches_and_compensations_write_once(bank):
    bank.faults.inject("ship", permanent=True)
    flow = bank.queuety.workflow("books").for_each("payees", bookkeeping.pay_out).compensate_with(credit)
    trouble = {"failures": {"b": 1, "credit": 1}}
    run = flow.then(order.ship).compensate_on_failure().dispatch({"payees": ["a", "b", "c"], **trouble})

    assert bank.finish(run).compensation == "completed"
    assert ledger(bank, run) == [("a", 1), ("b", 2), ("c", 1), ("credit", 2)]


@servers_only
@pytest.mark.slow_on_mysql
def test_a_worker_that_lost_its_lease_writes_nothing(bank):
    bank.gates.hold("debit_slowly", attempt=1)
    run = start(bank, bookkeeping.debit_slowly)
    stalled = bank.effects.wait_for(run, "debit_slowly").pid
    os.kill(stalled, signal.SIGSTOP)
    try:
        assert bank.finish(run).state == {"by": 2}
    finally:
        os.kill(stalled, signal.SIGCONT)
    bank.gates.release_all()
    wait_for(lambda: "discarded" in bank.processes[0].log())

    assert ledger(bank, run) == [("debit", 2)]
    assert bank.status(run).state == {"by": 2}


@servers_only
def test_a_write_in_flight_at_cancel_is_hidden_then_compensated(bank):
    bank.gates.hold("debit_slowly")
    run = bank.queuety.workflow("books").then(bookkeeping.debit_slowly).compensate_with(credit).dispatch()
    bank.effects.wait_for(run, "debit_slowly")
    bank.queuety.cancel_workflow(run)
    assert ledger(bank, run) == []
    bank.gates.release_all()

    assert bank.finish(run).compensation == "completed"
    assert ledger(bank, run) == [("credit", 1), ("debit", 1)]


@servers_only
def test_a_branch_that_lost_the_race_writes_nothing(bank):
    flow = bank.queuety.workflow("books").for_each(
        "payees", bookkeeping.pay_out, "paid", mode="first_success"
    )
    run = flow.dispatch({"payees": ["a", "b", "c", "d"]})
    winner = bank.finish(run).state["paid"]["winner"]["item"]
    wait_for(lambda: bank.count_rows(f"queuety_jobs WHERE run_id = {run}") == 0)

    assert ledger(bank, run) == [(winner, 1)]


def test_ending_the_transaction_is_refused(bank):
    ways = ["commit", "swallowed commit", "rollback", "close", "COMMIT", "ROLLBACK", "BEGIN"]
    ways += ["CREATE TABLE extra (id INT)", "/* tidy */ -- up\n drop table accounts", "SET autocommit = 1"]
    runs = {how: start(bank, bookkeeping.break_the_rule, how=how) for how in ways}
    for how, run in runs.items():
        assert "must not commit, roll back or run DDL" in bank.finish(run).error, how
        assert bank.effects.names(run) == ["break_the_rule"], how
    # These commit on the same pooled connections, and would take leftover writes along.
    for later in [start(bank, debit) for _ in range(4)]:
        assert bank.finish(later).status == "completed"

    assert {how: ledger(bank, run) for how, run in runs.items()} == {how: [] for how in ways}
    assert bank.count_rows("accounts") == 2


def test_a_commit_behind_the_guards_is_reported_and_not_repeated(bank):
    run = start(bank, bookkeeping.break_the_rule, how="driver commit")

    assert "check what it wrote" in bank.finish(run).error
    assert ledger(bank, run) == [("before", 1)]


def test_sessions_savepoints_and_the_context_work_inside(bank):
    run = start(bank, bookkeeping.use_everything)

    assert bank.finish(run).error is None
    assert ledger(bank, run) == [("orm", 1)]
    assert bank.queuety.workflow_artifact(run, "receipt").content == {"cancelled": False}


@servers_only
def test_a_deadlock_uses_no_attempt(bank):
    bank.gates.hold("transfer")
    flow = bank.queuety.workflow("books").max_attempts(1).then(bookkeeping.transfer)
    runs = [flow.dispatch({"source": 1, "target": 2}), flow.dispatch({"source": 2, "target": 1})]
    for run in runs:
        bank.effects.wait_for(run, "transfer")
    bank.gates.release_all()

    assert [bank.finish(run).status for run in runs] == ["completed", "completed"]
    attempts = [effect.attempt for run in runs for effect in bank.effects.of(run)]
    assert len(attempts) > 2
    assert set(attempts) == {1}
    assert bank.count_rows("accounts WHERE moves = 2") == 2


@servers_only
def test_a_connection_that_breaks_inside_the_handler_uses_no_attempt_and_writes_nothing(bank):
    run = start(bank, bookkeeping.lose_the_connection)

    assert bank.finish(run).status == "completed"
    assert ledger(bank, run) == [("credit", 1), ("debit", 1)]
    assert bank.effects.names(run) == ["lose_the_connection"] * 2
    assert "attempt_failed" not in [event.kind for event in bank.queuety.workflow_timeline(run)]


@pytest.mark.databases("mariadb")
def test_the_connection_needs_the_option(bank):
    assert "transactional=True" in bank.finish(start(bank, bookkeeping.use_connection_without_asking)).error
