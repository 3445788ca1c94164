"""A database that answers, but refuses."""

import os

import pytest
import sqlalchemy
from celery import Celery

from queuety_celery import DatabaseUnavailable, InvalidPayload, Queuety
from tests.app import basic, bookkeeping, fanning, order, unruly
from tests.app.order import SHIPPED, order_saga
from tests.support.database_proxy import DatabaseProxy
from tests.support.refusals import failed_attempts, refusing
from tests.support.site import Site
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")

LEDGER = "CREATE TABLE ledger (run BIGINT, entry VARCHAR(20), attempt INT)"


def execute(url, *statements):
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as db:
        for statement in statements:
            db.exec_driver_sql(statement)


def copy_tables(source_url, target_url):
    source, target = (
        sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool) for url in (source_url, target_url)
    )
    tables = sqlalchemy.MetaData()
    tables.reflect(source)
    with source.connect() as old, target.begin() as new:
        for table in tables.tables.values():
            new.exec_driver_sql(old.exec_driver_sql(f"SHOW CREATE TABLE {table.name}").one()[1])
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), rows)


def wait_for_explanation(site, run, text):
    wait_for(lambda: text in site.queuety.explain_workflow(run).message, what=f"{text!r} to be explained")


@pytest.mark.slow_on_mysql
def test_a_switchover_uses_no_attempt_and_moves_every_pool(lab, database):
    old, new = lab.server(database), lab.server(database)
    old_url, new_url = old.create_database(), new.create_database()
    for url in (old_url, new_url):  # read_only does not stop root
        execute(url, "CREATE USER shop@'127.0.0.1'", "GRANT ALL ON site_0.* TO shop@'127.0.0.1'")
    execute(old_url, LEDGER)
    with DatabaseProxy(old) as address:
        url = address.url_for(old_url.replace("root@", "shop@"))
        settings = {"queuety_pool_size": 30}
        site = Site(
            lab.directory / "moving", url, lab.shared_server("redis").create_database(), None, settings
        )
        try:
            site.queuety.migrate()
            worker = site.start_worker("--pool=threads", "--concurrency=24")
            site.gates.hold("debit_slowly")
            site.gates.hold("charge")
            flow = site.queuety.workflow("move").then(bookkeeping.debit_slowly).then(bookkeeping.credit)
            runs = [flow.max_attempts(1).dispatch() for _ in range(20)]
            plain = order_saga(site.queuety).max_attempts(1).dispatch()
            for run in runs:
                site.effects.wait_for(run, "debit_slowly")
            site.effects.wait_for(plain, "charge")

            execute(old_url, "SET GLOBAL read_only = 1")
            site.gates.release_all()
            wait_for(lambda: "takes no writes" in worker.log())
            with pytest.raises(DatabaseUnavailable, match="read_only"):
                flow.dispatch()
            copy_tables(old_url, new_url)
            address.target = new

            assert {site.finish(run).status.value for run in runs} == {"completed"}
            assert site.finish(plain).state == SHIPPED
            assert site.effects.names(plain) == ["reserve", "charge", "ship"]
            assert failed_attempts(site, plain, *runs) == []
            with site.engine.connect() as db:
                booked = db.exec_driver_sql("SELECT run, entry, attempt FROM ledger").all()
            assert sorted(booked) == [(run, entry, 1) for run in runs for entry in ("credit", "debit")]
        finally:
            site.close()


# A trigger gives each error. The last two are those of a node that has lost its cluster.
REFUSALS = {
    1114: "The table is full",
    1142: "INSERT command denied",
    1047: "WSREP has not yet prepared node",
    4094: "Operation not allowed",
}


@pytest.mark.slow_on_mysql
def test_a_result_that_is_refused_is_held_and_never_made_twice(lab, database):
    site = lab.site(database)
    execute(site.database_url, LEDGER)
    worker = site.start_worker("--pool=threads", "--concurrency=6")
    flow = site.queuety.workflow("refused").max_attempts(1)
    for code, message in REFUSALS.items():
        gates = ["charge", "branch", "gather", "refund", "apologise", "debit_slowly"]
        for gate in gates:
            site.gates.hold(gate)
        runs = {
            "charge": flow.then(order.charge).dispatch(),
            "branch": flow.for_each("items", fanning.shout).dispatch({"items": ["branch"]}),
            "gather": flow.for_each("items", fanning.echo, reducer=fanning.gather).dispatch({"items": [1]}),
            "refund": flow.then(basic.increment).compensate_with(order.refund).delay(days=1).dispatch(),
            "apologise": flow.delay(days=1).on_cancel(order.apologise).dispatch(),
            "debit_slowly": flow.then(bookkeeping.debit_slowly).dispatch(),
        }
        for name in ("refund", "apologise"):
            site.wait_for_status(runs[name], wait_type="delay")
            site.queuety.cancel_workflow(runs[name])
        for name, run in runs.items():
            site.effects.wait_for(run, name)

        with refusing(site, code, message):
            site.gates.release_all()
            for name, run in runs.items():
                site.effects.wait_for(run, name, phase="finished")
            site.effects.wait_for(runs["debit_slowly"], "debit_slowly", count=2)
            wait_for(lambda: f"Workflow {runs['charge']} waits to record" in worker.log())  # noqa: B023
            assert message in worker.log()
            with pytest.raises(DatabaseUnavailable, match=message):
                flow.then(order.charge).dispatch()
            # A server that takes no writes at all cannot be told why a result waits.
            for run in runs.values() if code not in (1047, 4094) else ():
                wait_for_explanation(site, run, message)

        assert {site.finish(run).error for run in runs.values()} == {None}
        assert failed_attempts(site, *runs.values()) == []
        in_transaction = runs.pop("debit_slowly")
        assert all(len(site.effects.of(run, name)) == 1 for name, run in runs.items())
        assert worker.log().count(f"Workflow {runs['charge']} waits to record") == 1
        with site.engine.connect() as db:
            assert db.exec_driver_sql(f"SELECT attempt FROM ledger WHERE run = {in_transaction}").all() == [
                (1,)
            ]


@pytest.mark.slow_on_mysql
def test_a_value_over_the_packet_limit_is_stored_whole_or_refused_once(lab, database):
    server = lab.server(database)
    execute(server.create_database(), "SET GLOBAL max_allowed_packet = 262144")
    site = lab.site(server)
    site.start_worker("--pool=solo")
    paid = site.queuety.workflow("large").then(order.charge).compensate_with(order.refund)
    paid, payload = paid.compensate_on_failure(), {"bytes": 2_000_000, "items": [1]}

    stored = site.finish(paid.then(unruly.return_noise).then(basic.increment).dispatch(payload))
    assert (stored.status, len(stored.state["noise"])) == ("completed", 2_000_000)

    branches = site.finish(paid.for_each("items", unruly.return_noise).dispatch(payload))
    assert len(branches.state["1_results"]["results"][0]["output"]["noise"]) == 2_000_000

    refused = site.finish(paid.then(unruly.return_many_keys).dispatch(payload))
    assert "max_allowed_packet" in refused.error
    assert site.effects.names(refused.workflow_id) == ["charge", "return_many_keys", "refund"]

    waiting = site.queuety.workflow("large").wait_for_signal("go").dispatch()
    with pytest.raises(InvalidPayload, match="max_allowed_packet"):
        site.queuety.signal(waiting, "go", {"noise": os.urandom(500_000).hex()})
    with site.engine.begin() as db:
        with pytest.raises(InvalidPayload, match="max_allowed_packet"):
            site.queuety.signal(waiting, "go", {"noise": os.urandom(500_000).hex()}, connection=db)
        site.queuety.signal(waiting, "go", connection=db)
    assert site.finish(waiting).status == "completed"


@pytest.mark.databases("mysql")
def test_a_cut_tls_connection_of_mysqlclient_is_an_outage(lab, database):
    pytest.importorskip("MySQLdb")
    site = lab.site(database)
    with DatabaseProxy(lab.shared_server(database)) as proxy:
        url = proxy.url_for(site.database_url.replace("pymysql", "mysqldb"), ssl_mode="REQUIRED")
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as db:
            proxy.cut_all()
            with pytest.raises(sqlalchemy.exc.DBAPIError, match="2026"):
                db.exec_driver_sql("SELECT 1")
            db.invalidate()

        queuety = Queuety(Celery(broker=site.broker_url, set_as_current=False), url)
        run = queuety.workflow("tls").wait_for_signal("go").dispatch()
        proxy.cut_all()
        queuety.signal(run, "go")
        proxy.cut_all()
        assert queuety.workflow_status(run).status == "completed"


@pytest.mark.slow_on_mysql
def test_no_work_depends_on_a_read_that_a_proxy_sends_to_a_replica(lab, database):
    """The proxy of this test sends such reads to a copy that never catches up."""
    site, stale = lab.site(database), lab.site(database)
    replica = sqlalchemy.make_url(stale.database_url).database
    with DatabaseProxy(lab.shared_server(database), replica) as proxy:
        url = proxy.url_for(site.database_url, ssl_disabled="true")
        site.start_worker(settings={"queuety_url": url})
        _, queuety = site.config({"queuety_url": url}).build()
        child = queuety.workflow("child").then(basic.copy_value)
        flow = order_saga(queuety).for_each("items", fanning.echo, reducer=fanning.gather)
        flow = flow.delay(0.1).run_workflow("child", child).wait_for_signal("never", timeout=0.1)
        run = flow.compensate_on_failure().dispatch({"items": [1, 2], "value": "long" * 1000})

        ended = queuety.wait_until_finished(run, timeout=30)
        assert ended.error.startswith("WaitTimeout")
        assert (ended.state["outputs"], ended.state["copy"]) == ([1, 2], "long" * 1000)
        assert site.effects.names(run)[-3:] == ["recall", "refund", "release"]
        assert failed_attempts(site, run) == []
        with sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT").connect() as db:
            assert db.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs").scalar() == 0
