import signal
import sys

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from queuety_celery import QueuetyError, WorkflowNotFound
from tests.app import basic

pytestmark = pytest.mark.all_databases

DISPATCH_COMMIT_AND_DIE = """
import os, signal, sqlalchemy
from tests.support.site_app import app, queuety

connection = sqlalchemy.create_engine(app.conf.queuety_url).connect()
print(queuety.workflow("orphan").then("tests.app.basic.increment").dispatch(connection=connection))
connection.commit()
os.kill(os.getpid(), signal.SIGKILL)
"""

openers = pytest.mark.parametrize(
    "opener", [sqlalchemy.Engine.connect, Session], ids=["connection", "session"]
)


def row_counts(site):
    return {table: site.count_rows(table) for table in sqlalchemy.inspect(site.engine).get_table_names()}


@openers
def test_nothing_runs_before_the_caller_commits(site, database, opener):
    with opener(site.engine) as transaction:
        run = site.queuety.workflow("joined").then(basic.increment).dispatch(connection=transaction)
        # A later task has been through the queue, and a later run through the relay's loop.
        assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
        if database != "sqlite":  # there, the open transaction is the only one that can write
            with site.engine.begin() as other:
                later = site.queuety.workflow("later").then(basic.increment).dispatch(connection=other)
            site.finish(later)
        assert not site.effects.of(run)
        transaction.commit()

    assert site.finish(run).state == {"count": 1}


@openers
@pytest.mark.slow_on_mysql
def test_a_rollback_leaves_no_trace(private_site, opener):
    site = private_site
    flow = site.queuety.workflow("undone").then(basic.increment).idempotency_key("order-1")
    before = row_counts(site)
    with opener(site.engine) as transaction:
        run = flow.dispatch({"note": "x" * 100_000}, connection=transaction)
        transaction.rollback()

    assert row_counts(site) == before
    assert site.queue_length() == 0
    with pytest.raises(WorkflowNotFound):
        site.status(run)
    assert site.status(flow.dispatch({"second": "try"})).state == {"second": "try"}


def test_dispatch_does_not_commit_the_callers_own_writes(private_site):
    site = private_site
    with site.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id INTEGER)")
    with site.engine.connect() as connection:
        connection.exec_driver_sql("INSERT INTO orders VALUES (1)")
        site.queuety.workflow("joined").then(basic.increment).dispatch(connection=connection)
        connection.rollback()

    assert site.count_rows("orders") == 0


@pytest.mark.slow_on_mysql
def test_a_run_completes_when_the_caller_commits_and_dies_at_once(site):
    result = site.run(sys.executable, "-c", DISPATCH_COMMIT_AND_DIE)

    assert result.returncode == -signal.SIGKILL, result.stdout
    assert site.finish(int(result.stdout)).state == {"count": 1}


@pytest.mark.databases("mariadb", "mysql")
def test_an_open_transaction_holds_up_no_other_run(site):
    flow = site.queuety.workflow("neighbours").then(basic.increment)
    with site.engine.connect() as connection:
        flow.dispatch(connection=connection)

        assert site.finish(flow.dispatch()).status == "completed"


@pytest.mark.databases("mariadb", "mysql")
def test_a_key_committed_after_the_callers_snapshot_still_gives_the_first_run(site):
    flow = site.queuety.workflow("snapshot").then(basic.increment).idempotency_key("late")
    with site.engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.exec_driver_sql("SELECT * FROM queuety_jobs").all()
        first = flow.dispatch()

        assert flow.dispatch(connection=connection) == first


def test_a_connection_to_another_database_is_refused(site, private_site):
    flow = site.queuety.workflow("misplaced").then(basic.increment)

    with private_site.engine.connect() as connection, pytest.raises(QueuetyError, match="same database"):
        flow.dispatch(connection=connection)
