import sys

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from queuety_celery.store.tables.schema import metadata
from tests.app import basic
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

MIGRATE_ON_CUE = """
import pathlib
import alembic.command
from tests.support.site_app import queuety
from tests.support.waiting import wait_for

wait_for(pathlib.Path("cue").exists, timeout=90, interval=0.001)
queuety.migrate()
"""


def schema_differences(site):
    with site.engine.connect() as connection:
        options = {"version_table": "queuety_version", "compare_type": True}
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)


def test_migrations_give_the_declared_schema(private_site):
    assert schema_differences(private_site) == []


def test_migrating_again_keeps_the_runs(private_site):
    run = private_site.queuety.workflow("kept").then(basic.look).dispatch({"order": 7})
    private_site.queuety.migrate()

    assert private_site.status(run).state == {"order": 7}


@pytest.mark.slow_on_mysql
def test_migrating_touches_only_prefixed_tables(lab, database):
    site = lab.site(database, migrate=False)
    with site.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32))")
        connection.exec_driver_sql("INSERT INTO alembic_version VALUES ('the_hosts')")
    site.queuety.migrate()

    with site.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("the_hosts",)]
    tables = sqlalchemy.inspect(site.engine).get_table_names()
    assert [table for table in tables if not table.startswith("queuety_")] == ["alembic_version"]


@pytest.mark.slow
def test_several_processes_may_migrate_at_once(lab, database):
    site = lab.site(database, migrate=False)
    processes = [site.start("migrate", [sys.executable, "-c", MIGRATE_ON_CUE], "loaded") for _ in range(3)]
    (site.directory / "cue").touch()
    wait_for(lambda: not any(process.alive for process in processes), timeout=60)

    assert [process.exit_code for process in processes] == [0, 0, 0]
    assert schema_differences(site) == []
    assert site.count_rows("queuety_version") == 1


def test_a_migration_that_stopped_half_way_is_finished_by_the_next(private_site):
    with private_site.engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE queuety_workers")
        connection.exec_driver_sql("UPDATE queuety_version SET version_num = '0001'")
    private_site.queuety.migrate()

    assert schema_differences(private_site) == []
