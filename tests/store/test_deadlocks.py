"""The database undoes one of the engine's transactions, and neither the caller nor the run notices."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app import basic, contended, order
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")

DEADLOCKS = "SELECT `count` FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'"
WRITING_AN_EVENT = (
    "SELECT COUNT(*) FROM information_schema.processlist "
    "WHERE db = DATABASE() AND LOCATE('INSERT INTO queuety_events', info) = 1"
)
# InnoDB undoes the transaction that has written less.
BALLAST = "INSERT INTO queuety_events VALUES " + ", ".join(f"(-1, {n}, '', 0, '')" for n in range(500))


def ask(site, query):
    with site.engine.connect() as connection:
        return connection.exec_driver_sql(query).scalar_one()


def deadlocked(site, run, action):
    """Return what ``action`` returns, having made the transaction that it causes a deadlock's victim.

    The engine locks a run and then writes its events. A rival takes the two in the other order.
    """
    before = ask(site, DEADLOCKS)
    with ThreadPoolExecutor(1) as caller, site.engine.connect() as rival:
        rival.execution_options(isolation_level="REPEATABLE READ")
        rival.exec_driver_sql(BALLAST)
        rival.exec_driver_sql(f"SELECT number FROM queuety_events WHERE run_id >= {run} FOR UPDATE")
        answer = caller.submit(action)
        wait_for(lambda: ask(site, WRITING_AN_EVENT), what="the engine to wait for the rival")
        rival.exec_driver_sql(f"SELECT id FROM queuety_runs WHERE id >= {run} FOR UPDATE")
        rival.rollback()
    assert ask(site, DEADLOCKS) > before
    return answer.result()


def kinds(site, run):
    return [event.kind for event in site.queuety.workflow_timeline(run)]


def attempts(site, run):
    return [(effect.name, effect.attempt) for effect in site.effects.of(run)]


def start_until_charging(site, flow):
    site.gates.hold("charge")
    run = flow.dispatch()
    site.effects.wait_for(run, "charge")
    return run


@pytest.mark.parametrize(("charge", "calls"), [(order.charge, 1), (contended.charge_in_transaction, 2)])
@pytest.mark.slow_on_mysql
def test_a_steps_commit_uses_no_attempt(site, charge, calls):
    flow = site.queuety.workflow("victim").max_attempts(1).then(charge).then(basic.increment)
    run = start_until_charging(site, flow)
    deadlocked(site, run, site.gates.release_all)
    status = site.finish(run)

    assert (status.status, status.state["payment"], status.state["count"]) == ("completed", "P-1", 1)
    # A transactional handler's writes were undone with the commit, so it alone has to run again.
    assert attempts(site, run) == [("charge", 1)] * calls + [("increment", 1)]
    assert kinds(site, run) == ["dispatched", "step_completed", "step_completed", "completed"]


def test_the_record_of_a_failure_counts_one_attempt(site):
    run = start_until_charging(site, site.queuety.workflow("victim").max_attempts(2).then(order.charge))
    site.faults.inject("charge")
    deadlocked(site, run, site.gates.release_all)

    assert "charge is down" in site.finish(run).error
    assert attempts(site, run) == [("charge", 1), ("charge", 2)]
    assert kinds(site, run).count("attempt_failed") == 2


def test_dispatch_starts_one_run(site):
    newest = site.queuety.workflow("earlier").wait_for_signal("never").dispatch()
    run = deadlocked(
        site, newest + 1, site.queuety.workflow("dispatch_victim").then(basic.increment).dispatch
    )

    assert site.finish(run).state == {"count": 1}
    assert [found.workflow_id for found in site.queuety.list_workflows(name="dispatch_victim")] == [run]
    assert attempts(site, run) == [("increment", 1)]


def test_a_signal_is_stored_once(site):
    run = site.queuety.workflow("victim").wait_for_signal("paid", "first").wait_for_signal("paid").dispatch()
    deadlocked(site, run, lambda: site.queuety.signal(run, "paid", 7))
    status = site.status(run)

    assert (status.status, status.current_step, status.state) == ("waiting_for_signal", 1, {"first": 7})
    assert site.count_rows(f"queuety_signals WHERE run_id = {run}") == 1


def test_cancel_compensates_once(site):
    run = order.order_saga(site.queuety).wait_for_signal("never").dispatch()
    site.wait_for_status(run, status="waiting_for_signal")
    deadlocked(site, run, lambda: site.queuety.cancel_workflow(run))

    assert site.finish(run).compensation == "completed"
    assert attempts(site, run)[3:] == [("recall", 1), ("refund", 1), ("release", 1), ("apologise", 1)]
    assert kinds(site, run).count("cancelled") == 1


@pytest.mark.databases("mariadb")
def test_a_step_that_finishes_during_an_outage_commits_afterwards_without_running_again(lab, database):
    server = lab.server(database)
    site = lab.site(server, settings={"queuety_lease_seconds": 30})
    worker = site.start_worker("--concurrency=1")
    run = start_until_charging(site, order.order_saga(site.queuety).max_attempts(1))
    server.stop()
    site.gates.release_all()
    wait_for(lambda: f"Workflow {run} waits to record a result" in worker.log())
    server.start()

    assert site.finish(run).state == order.SHIPPED
    assert attempts(site, run) == [("reserve", 1), ("charge", 1), ("ship", 1)]
