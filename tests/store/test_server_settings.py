"""With each of these settings, workflows work, or ``migrate`` and ``doctor`` name the setting."""

import sys
from contextlib import contextmanager
from functools import cache

import pytest
from sqlalchemy import make_url

from queuety_celery import DatabaseUnavailable, SetupError
from queuety_celery.store.queries import workers
from tests.app import basic, bookkeeping, fanning
from tests.support import tours
from tests.support.doctor import finding, problem
from tests.support.lab import Lab
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")

# The tests have no Percona XtraDB Cluster, so the real server is made to answer with that product's error.
MIGRATE_WITHOUT_GET_LOCK = """
from sqlalchemy import Engine, event
from tests.support.site_app import queuety

@event.listens_for(Engine, "before_cursor_execute", retval=True)
def deny(db, cursor, sql, parameters, context, many):
    if "get_lock" not in sql.lower():
        return sql, parameters
    message = "Percona-XtraDB-Cluster prohibits use of GET_LOCK with pxc_strict_mode = ENFORCING"
    return f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1105, MESSAGE_TEXT = '{message}'", {}

queuety.migrate()
"""


@pytest.fixture(scope="module")
def own_server(session_lab):
    with Lab(parent=session_lab) as lab:
        yield cache(lambda name: lab.server(name, options=["--log-bin=binlog", "--sync-binlog=0"]))


@pytest.fixture
def empty_site(lab, own_server, database):
    """Not migrated, on a server whose global settings the test may change."""
    return lab.site(own_server(database), migrate=False)


def execute(site, *statements):
    with site.engine.begin() as db:
        for statement in statements:
            db.exec_driver_sql(statement)


@contextmanager
def setting(site, **values):
    with site.engine.connect() as db:
        before = {name: db.exec_driver_sql(f"SELECT @@GLOBAL.{name}").scalar() for name in values}
        try:
            for name, value in values.items():
                db.exec_driver_sql(f"SET GLOBAL {name} = {value!r}")
            yield
        finally:
            for name, value in reversed(before.items()):
                db.exec_driver_sql(f"SET GLOBAL {name} = {value!r}")


def ordinary_user(site, options=""):
    """The settings of an app whose user has every privilege on its database, and none on the server."""
    url = make_url(site.database_url)
    user = f"'{url.database}'@'{url.host}'"
    execute(site, f"CREATE USER {user} {options}", f"GRANT ALL ON {url.database}.* TO {user}")
    return {"queuety_url": str(url.set(username=url.database))}


def new_client(site, **settings):
    """A connection takes the global settings as it opens."""
    return site.config(settings).build()[1]


@pytest.mark.parametrize("name", ["binlog_format", "read_only"])
@pytest.mark.slow
def test_a_setting_that_stops_writes_is_named(empty_site, database, name):
    site, user = empty_site, ordinary_user(empty_site)
    values, named = {
        "binlog_format": ({"binlog_format": "STATEMENT"}, "Set binlog_format to ROW"),
        "read_only": ({"read_only": 1}, "has read_only on"),
    }[name]
    if (name, database) == ("read_only", "mysql"):
        values, named = {"read_only": 1, "super_read_only": 1}, "has super_read_only on"

    with setting(site, **values), pytest.raises(SetupError, match=named):
        new_client(site, **user).migrate()
    new_client(site, **user).migrate()
    assert finding(site, "writes", **user).startswith("ok: A write was committed")

    with setting(site, **values):
        assert named in problem(site, "writes", **user)
        with pytest.raises(DatabaseUnavailable, match=r"(?i)binlog_format|read.only"):
            new_client(site, **user).workflow("w").then(basic.look).dispatch()
    assert (site.count_rows("queuety_runs"), site.count_rows("queuety_workers")) == (0, 0)


@pytest.mark.slow_on_mysql
def test_read_only_is_a_warning_where_nothing_was_refused(empty_site, caplog):
    site = empty_site
    site.queuety.migrate()

    with setting(site, read_only=1):
        new_client(site, **ordinary_user(site)).migrate()
        found = finding(site, "writes")

    assert "may not be writable. The server has read_only on" in caplog.text
    assert found.startswith("warning: A write was committed, but only because this user")


@pytest.mark.parametrize("privilege", ["INSERT", "UPDATE", "DELETE"])
@pytest.mark.slow
def test_a_privilege_that_is_missing_on_one_table_is_named(empty_site, privilege):
    site = empty_site
    site.queuety.migrate()
    url = make_url(site.database_url)
    user = f"'{url.database}'@'{url.host}'"
    with site.engine.connect() as db:
        tables = db.exec_driver_sql("SHOW TABLES").scalars().all()
    grants = [f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}" for table in tables]
    execute(site, f"CREATE USER {user}", *grants)
    settings = {"queuety_url": str(url.set(username=url.database))}
    assert finding(site, "writes", **settings).startswith("ok: ")

    execute(site, f"REVOKE {privilege} ON queuety_snapshots FROM {user}")

    found = problem(site, "writes", **settings)
    assert f"{privilege} command denied" in found
    assert "queuety_snapshots" in found


@pytest.mark.slow
def test_everything_works_under_sql_safe_updates(empty_site):
    """It stays on for transactional steps and a caller's connection."""
    site, queuety = empty_site, empty_site.queuety
    execute(site, "CREATE TABLE ledger (run BIGINT, entry VARCHAR(20), attempt INT)")

    def in_transaction(call, *arguments):
        with site.engine.begin() as db:
            assert db.exec_driver_sql("SELECT @@sql_safe_updates").scalar() == 1
            return call(*arguments, connection=db)

    with setting(site, sql_safe_updates=1):
        queuety.migrate()
        assert finding(site, "writes").startswith("ok: ")
        site.start_worker("--pool=threads")
        flow = queuety.workflow("books").must_complete_within(hours=1)
        flow = flow.then(bookkeeping.debit, "debit").compensate_with(bookkeeping.credit)
        flow = flow.for_each("items", bookkeeping.pay_out).wait_for_signal("go", timeout=3600)
        flow = flow.for_each("items", fanning.shout).then(bookkeeping.credit)
        completed, cancelled = (in_transaction(flow.dispatch, {"items": ["a", "b"]}) for _ in range(2))
        site.wait_for_status(cancelled, status="waiting_for_signal")
        for call in (queuety.pause_workflow, queuety.resume_workflow):
            in_transaction(call, cancelled)
        in_transaction(queuety.rewind_workflow, cancelled, "debit")
        site.wait_for_status(cancelled, status="waiting_for_signal")
        in_transaction(queuety.cancel_workflow, cancelled)
        in_transaction(queuety.signal, completed, "go")

        assert site.finish(completed).status == "completed"
        assert site.finish(cancelled).compensation == "completed"
        assert site.count_rows("ledger") == 4 + 6
        tours.check_compensation(site)
        wait_for(lambda: not site.count_rows("queuety_jobs"))
        assert queuety.purge(older_than=0) == 3


@pytest.mark.slow
def test_migrations_take_turns_where_get_lock_is_denied(lab, database):
    site = lab.site(database, migrate=False, settings={"queuety_pool_size": 2})
    command = [sys.executable, "-c", MIGRATE_WITHOUT_GET_LOCK]
    first = site.run(*command)
    assert first.returncode == 0, first.stdout
    execute(site, "DROP TABLE queuety_workers", "UPDATE queuety_version SET version_num = '0001'")

    with site.engine.begin() as db:
        db.exec_driver_sql("SELECT * FROM queuety_migration_lock FOR UPDATE")
        second = site.start("migrate", command)
        waiting = (
            "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT%%'"
        )
        second.wait_until(lambda: db.exec_driver_sql(waiting).first())
        assert "outdated" in problem(site, "schema")
    wait_for(lambda: not second.alive)

    assert second.exit_code == 0
    assert finding(site, "writes").startswith("ok: ")


@pytest.mark.slow_on_mysql
def test_a_packet_limit_below_twice_the_size_limit(empty_site):
    empty_site.queuety.migrate()
    assert finding(empty_site, "packets").startswith("ok: ")

    with setting(empty_site, max_allowed_packet=4 * 2**20):
        found = finding(empty_site, "packets")

    assert found.startswith("warning: max_allowed_packet is 4,194,304 bytes")
    assert "Raise it to 16M" in found


@pytest.mark.slow_on_mysql
def test_connections_against_the_limit_of_the_server_or_the_account(empty_site):
    site = empty_site
    site.queuety.migrate()

    def check(how=finding, **settings):
        for pool, concurrency in [("prefork", 32), ("gevent", 500)]:
            worker = workers.Worker(pool, ["celery"], 2, pool, concurrency)
            with site.engine.begin() as db:
                workers.beat(db, pool, worker)
        return how(site, "connections", **settings)

    assert check().startswith(
        "ok: 2 worker(s) with 34 process(es) need about 76 connections, and may open 340."
    )
    with setting(site, max_connections=151):
        assert check().endswith("Raise max_connections, or lower queuety_pool_size to 4 or less.")
        assert check(queuety_pool_size=4).startswith("ok: ")
    user = ordinary_user(site, "WITH MAX_USER_CONNECTIONS 50")
    assert check(problem, **user).endswith("Raise max_user_connections, or run fewer processes.")


@pytest.mark.slow_on_mysql
def test_a_server_that_other_clients_have_nearly_filled(empty_site):
    site = empty_site
    site.queuety.migrate()
    others = [site.engine.connect() for _ in range(20)]

    with site.engine.connect() as db:
        in_use = int(db.exec_driver_sql("SHOW STATUS LIKE 'Threads_connected'").one()[1])
        with setting(site, max_connections=in_use + 2):
            found = finding(site, "connections")
    for other in others:
        other.close()

    assert found.startswith("warning: ")
    assert found.endswith("close the connections of other clients.")
