import pytest
import sqlalchemy
from celery import Celery

import queuety_celery
from queuety_celery import Queuety, QueuetyError, WorkflowStatus
from tests.app import basic
from tests.support.waiting import wait_for


def bare_app(**options):
    return Celery("bare", broker="memory://", set_as_current=False, **options)


def dispatch(queuety):
    return queuety.workflow("first").then("some.handler").dispatch()


def test_the_statuses_are_the_documented_strings():
    assert set(WorkflowStatus) == {
        *("running", "completed", "failed", "paused", "cancelled"),
        *("waiting_for_signal", "waiting_for_workflows"),
    }


def test_every_exported_error_is_a_queuety_error():
    names = "DefinitionError InvalidPayload WorkflowNotFound InvalidTransition PermanentError RetryAfter"

    assert all(issubclass(getattr(queuety_celery, name), QueuetyError) for name in names.split())


def test_settings_are_read_late_and_under_djangos_namespace(tmp_path):
    app = bare_app()
    queuety = Queuety(app)
    app.config_from_object({"CELERY_QUEUETY_URL": f"sqlite:///{tmp_path}/late.db"}, namespace="CELERY")
    queuety.migrate()

    assert (tmp_path / "late.db").exists()


@pytest.mark.parametrize("given_as", [str, sqlalchemy.create_engine], ids=["url", "engine"])
def test_the_constructors_database_wins_and_is_not_opened_early(tmp_path, given_as):
    app = bare_app()
    app.conf.queuety_url = f"sqlite:///{tmp_path}/setting.db"
    queuety = Queuety(app, given_as(f"sqlite:///{tmp_path}/argument.db"))

    assert list(tmp_path.iterdir()) == []
    queuety.migrate()
    assert [path.name for path in tmp_path.glob("*.db")] == ["argument.db"]


def test_other_apps_in_the_process_get_none_of_the_tasks(offline_queuety):
    assert [name for name in bare_app().tasks if "queuety" in name] == []


def test_a_missing_url_names_the_setting():
    with pytest.raises(QueuetyError, match="queuety_url"):
        dispatch(Queuety(bare_app()))


def test_a_wrong_setting_is_named(lab):
    site = lab.site(settings={"queuety_lease_seconds": -1}, migrate=False)

    with pytest.raises(QueuetyError, match=r"queuety_lease_seconds.*-1"):
        dispatch(site.queuety)


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_missing_tables_say_to_migrate(lab, database):
    queuety = lab.site(database, migrate=False).queuety

    with pytest.raises(QueuetyError, match=r"missing.*queuety migrate"):
        dispatch(queuety)
    queuety.migrate()
    assert queuety.workflow_status(dispatch(queuety)).status == "running"


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_outdated_tables_say_to_migrate(private_site):
    with private_site.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE queuety_version SET version_num = '0000'")
    _, queuety = private_site.config().build()

    with pytest.raises(QueuetyError, match=r"outdated.*queuety migrate"):
        dispatch(queuety)
    queuety.migrate()
    assert queuety.workflow_status(dispatch(queuety)).status == "running"


def test_an_unreachable_database_is_named_without_its_password(lab):
    server = lab.server("mariadb")
    url = server.create_database().replace("root@", "root:hunter2@")
    server.kill()

    with pytest.raises(QueuetyError, match=rf"{server.port}.*queuety_url") as raised:
        dispatch(Queuety(bare_app(), url))
    assert "hunter2" not in str(raised.value)


@pytest.mark.databases("mariadb")
@pytest.mark.slow
def test_a_worker_started_before_the_migration_says_so_once_and_then_works(lab, database):
    site = lab.site(database, migrate=False)
    worker = site.start_worker()
    wait_for(lambda: "queuety migrate" in worker.log())

    assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
    site.queuety.migrate()
    assert site.finish(site.queuety.workflow("late").then(basic.increment).dispatch()).state == {"count": 1}
    assert worker.log().count("queuety migrate") == 1
    assert "Traceback" not in worker.log()


def test_a_worker_without_a_url_says_so_and_serves_the_host(lab):
    site = lab.site()
    worker = site.start_worker(settings={"queuety_url": None})
    wait_for(lambda: "queuety_url" in worker.log())

    assert site.task(basic.add).delay(2, 3).get(timeout=20) == 5
    assert "Traceback" not in worker.log()


@pytest.mark.databases("sqlite")
def test_a_worker_never_imports_a_name_that_it_is_given(site):
    run = site.queuety.workflow("unregistered").then("builtins.dict").dispatch()

    assert "builtins.dict" in wait_for(lambda: site.status(run).error)
    assert site.status(run).status == "running"
    site.queuety.cancel_workflow(run)
