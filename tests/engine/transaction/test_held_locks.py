"""A caller whose transaction stays open after a call with ``connection=``."""

import pytest

from queuety_celery import InvalidTransition, WorkflowNotFound
from tests.app import basic, fanning, order
from tests.app.order import SHIPPED, order_saga
from tests.support.refusals import failed_attempts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")


@pytest.mark.slow_on_mysql
def test_only_the_locked_run_waits(private_site):
    site = private_site
    worker = site.start_worker()
    site.gates.hold("item")
    flow = (
        site.queuety.workflow("held").for_each("items", fanning.shout).wait_for_signal("go").max_attempts(1)
    )
    run = flow.dispatch({"items": ["item"] * 50})
    site.effects.wait_for(run, "item", count=2)

    with site.engine.begin() as db:
        site.queuety.signal(run, "go", connection=db)
        site.gates.release("item")
        wait_for(lambda: f"Workflow {run} waits to record a result" in worker.log())
        assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
        assert site.finish(order_saga(site.queuety).delay(0.1).dispatch()).state == SHIPPED
        assert "Another transaction" in site.queuety.explain_workflow(run).message

    assert site.finish(run).status == "completed"
    assert len(site.effects.of(run)) == 50
    assert failed_attempts(site, run) == []


def a_waiting_run(site):
    flow = order_saga(site.queuety).wait_for_approval(timeout=600, name="gate").then(basic.look)
    run = flow.must_complete_within(days=1).dispatch({"note": "long" * 1000})
    site.wait_for_status(run, status="waiting_for_signal")
    return run


CALLS = {
    "signal": lambda queuety, run, db: queuety.signal(run, "approval", {"x": "long" * 1000}, connection=db),
    "approve": lambda queuety, run, db: queuety.approve_workflow(run, connection=db),
    "reject": lambda queuety, run, db: queuety.reject_workflow(run, connection=db),
    "pause": lambda queuety, run, db: queuety.pause_workflow(run, connection=db),
    "cancel": lambda queuety, run, db: queuety.cancel_workflow(run, connection=db),
    "rewind": lambda queuety, run, db: queuety.rewind_workflow(run, "charge", connection=db),
    "fork": lambda queuety, run, db: queuety.fork_workflow(run, connection=db),
    "artifact": lambda queuety, run, db: queuety.put_artifact(run, "receipt", "long" * 1000, connection=db),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow_on_mysql
def test_under_repeatable_read_nothing_else_waits_and_a_rollback_undoes_the_call(site, call):
    neighbour, run = a_waiting_run(site), a_waiting_run(site)
    _, other_process = site.config().build()  # with no definition in memory
    before = site.queuety.workflow_timeline(run)
    with site.engine.connect().execution_options(isolation_level="REPEATABLE READ") as db:
        CALLS[call](other_process, run, db)
        with pytest.raises(WorkflowNotFound):
            other_process.signal(run + 1000, "approval", connection=db)

        for unrelated in (neighbour, a_waiting_run(site)):
            site.queuety.put_artifact(unrelated, "receipt", 1)
            site.queuety.approve_workflow(unrelated)
            assert site.finish(unrelated).status == "completed"
        db.rollback()

    assert site.queuety.workflow_timeline(run) == before


@pytest.mark.all_databases
def test_several_calls_on_one_run_share_a_transaction(site):
    queuety, run = site.queuety, a_waiting_run(site)
    with site.engine.begin() as db:
        queuety.signal(run, "note", connection=db)
        queuety.pause_workflow(run, connection=db)
        queuety.resume_workflow(run, connection=db)
        queuety.cancel_workflow(run, connection=db)

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run)[3:] == ["recall", "refund", "release", "apologise"]
    assert site.jobs(run) == []


@pytest.mark.all_databases
def test_a_run_is_mended_in_the_callers_transaction(site):
    queuety = site.queuety
    site.faults.inject("ship", permanent=True)
    site.faults.inject("refund", permanent=True)
    failed, half_undone = (
        order_saga(queuety).dispatch(),
        order_saga(queuety).compensate_on_failure().dispatch(),
    )
    assert [site.finish(run).compensation for run in (failed, half_undone)] == [None, "failed"]
    exported = queuety.export_workflow(failed)
    site.faults.mend()
    queuety.register_workflow(queuety.workflow("template").then(order.ship))

    with site.engine.begin() as db:
        queuety.retry_workflow(failed, connection=db)
        queuety.retry_compensation(half_undone, connection=db)
        replayed = queuety.replay_workflow(exported, connection=db)
        queuety.retry_workflow(replayed, connection=db)
        started = queuety.run_workflow("template", idempotency_key="one", connection=db)

    assert site.finish(failed).state == site.finish(replayed).state == SHIPPED
    assert site.finish(half_undone).compensation == "completed"
    assert site.finish(started).idempotency_key == "one"


def test_a_rewind_is_refused_on_a_snapshot_that_is_out_of_date(site):
    run = a_waiting_run(site)
    with site.engine.connect().execution_options(isolation_level="REPEATABLE READ") as db:
        db.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs")
        site.queuety.signal(run, "later")
        with pytest.raises(InvalidTransition, match="snapshot"):
            site.queuety.rewind_workflow(run, "charge", connection=db)


def test_waiting_for_a_run_before_its_commit_says_so(site):
    with site.engine.connect() as db:
        run = order_saga(site.queuety).dispatch(connection=db)
        with pytest.raises(WorkflowNotFound, match="uncommitted"):
            site.queuety.wait_until_finished(run, timeout=5)
