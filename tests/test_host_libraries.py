"""The host's own libraries and habits: Alembic, drivers, tracing, gevent and newer Pythons."""

import sys
import threading
from types import ModuleType

import psutil
import pytest
import sqlalchemy
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from celery import Celery

from queuety_celery import Queuety, SetupError, step_context, tracing
from queuety_celery.admin import Admin
from queuety_celery.contrib.alembic import include_name
from tests.app import awaiting_together, basic
from tests.support.waiting import wait_for


def test_autogenerate_leaves_the_workflow_tables_alone(site):
    with site.engine.connect() as db:

        def proposed(**options):
            return str(compare_metadata(MigrationContext.configure(db, opts=options), sqlalchemy.MetaData()))

        assert "queuety_" in proposed()
        assert "queuety_" not in proposed(include_name=include_name)


ENV = """
from alembic import context
context.configure(connection=context.config.attributes["db"])
with context.begin_transaction():
    context.run_migrations()
"""
REVISION = """
from alembic import context, op
revision, down_revision = "host1", None
def upgrade():
    context.config.attributes["queuety"].migrate()
    op.execute("CREATE TABLE orders (id INT)")
"""


def test_migrate_works_inside_a_revision_of_the_hosts(lab, database, tmp_path):
    site = lab.site(database, migrate=False)
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions" / "host1.py").write_text(REVISION)
    with site.engine.begin() as db:
        config = Config(attributes={"db": db, "queuety": site.queuety})
        config.set_main_option("script_location", str(tmp_path))
        command.upgrade(config, "head")

    assert (site.count_rows("orders"), site.count_rows("alembic_version")) == (0, 1)
    assert site.queuety.list_workflows() == []


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow_on_mysql
def test_migrate_lets_others_work_while_it_waits_for_a_backup(private_site):
    site, said = private_site, []
    with site.engine.begin() as db:
        db.exec_driver_sql("ALTER TABLE queuety_tickets DROP COLUMN has_yielded")
        db.exec_driver_sql("UPDATE queuety_version SET version_num = '0004'")
    migration = threading.Thread(target=Admin(site.queuety).migrate, args=[said.append])
    with site.engine.begin() as backup:
        backup.exec_driver_sql("SELECT * FROM queuety_tickets").all()
        migration.start()
        wait_for(lambda: said)
        assert site.count_rows("queuety_tickets") == 0  # which would hang behind a waiting ALTER
    migration.join()

    assert "let go of queuety_tickets. The oldest is that of connection" in said[0]
    assert "has_yielded" in {
        one["name"] for one in sqlalchemy.inspect(site.engine).get_columns("queuety_tickets")
    }


@pytest.mark.parametrize("driver", ["asyncmy", "aiomysql", "mysqlconnector"])
def test_a_url_that_names_another_driver_works_or_says_why_not(site, driver):
    url = sqlalchemy.make_url(site.database_url).set(drivername=f"mysql+{driver}")

    assert Queuety(Celery(set_as_current=False), url).find_workflow("none", "none") is None
    with pytest.raises(SetupError, match=f"in place of {driver}.*'pool_name'"):
        Queuety(Celery(set_as_current=False), url.update_query_dict({"pool_name": "a"})).list_workflows()


@pytest.mark.all_databases
def test_a_callers_schema_map_is_for_its_own_tables(site):
    with site.engine.execution_options(schema_translate_map={None: "tenant"}).begin() as db:
        run = (
            site.queuety.workflow("mapped").wait_for_signal("go").idempotency_key("a").dispatch(connection=db)
        )
        site.queuety.signal(run, "go", connection=db)
        assert db.get_execution_options()["schema_translate_map"] == {None: "tenant"}

    assert site.finish(run).status == "completed"


def test_a_tracing_library_that_is_too_old_fails_no_call(desk, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sentry_sdk", ModuleType("sentry_sdk"))
    monkeypatch.delitem(sys.modules, "queuety_celery.tracing.sentry", raising=False)
    monkeypatch.setattr(tracing, "_loaded", {})
    monkeypatch.setattr(tracing, "_have_failed", set())

    assert desk.run(desk.flow("a", "b")).status == "completed"
    assert caplog.text.count("Workflows go on without sentry_sdk") == 1


def test_too_much_baggage_gives_way(desk, monkeypatch):
    monkeypatch.setattr(tracing, "headers", lambda name: {"traceparent": "00-1", "baggage": "x" * 8190})
    flow = desk.flow().then(desk.step("look", lambda state: dict(step_context().headers)))

    assert desk.finish(flow.dispatch(headers={"tenant": "a"})).state == {"traceparent": "00-1", "tenant": "a"}


@pytest.mark.databases("mariadb")
@pytest.mark.slow
def test_a_hundred_async_handlers_run_together_on_gevent(lab, database):
    site = lab.site(database, settings={"queuety_lease_seconds": 30})
    site.start_worker("--pool=gevent", "--concurrency=100")

    runs = site.queuety.workflow("many").then(awaiting_together.meet).dispatch_many([{"count": 100}] * 100)

    assert {site.finish(run, timeout=90).state["attempt"] for run in runs} == {1}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Before 3.14, the definition itself raises.")
def test_an_annotation_that_only_a_type_checker_can_read_is_ignored(desk):
    def step(state: OnlyForTypeCheckers) -> OnlyForTypeCheckers:  # noqa: F821
        return {"got": type(state).__name__}

    @desk.app.task
    def task(got: OnlyForTypeCheckers):  # noqa: F821
        return {"again": got}

    flow = desk.flow().then(desk.queuety.handler(step)).then(desk.queuety.task_step(task))

    assert desk.run(flow).state == {"got": "dict", "again": "dict"}


@pytest.mark.databases("mariadb")
def test_a_step_finishes_when_sigterm_goes_to_the_whole_process_group(private_site):
    site = private_site
    worker = site.start_worker()
    site.gates.hold("report_pid")
    run = site.queuety.workflow("long").then(basic.report_pid).dispatch()
    site.effects.wait_for(run, "report_pid")

    main = psutil.Process(worker.pid)
    for process in (*main.children(), main):
        process.terminate()
    worker.wait_until(lambda: "Warm shutdown" in worker.log())
    site.gates.release("report_pid")

    assert site.finish(run).state["attempt"] == 1
    wait_for(lambda: not worker.alive)
