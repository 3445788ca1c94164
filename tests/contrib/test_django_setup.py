"""``manage.py queuety``, Django's test runner, and ``DATABASES`` settings other than the usual."""

import json
import os
import subprocess
import sys
from importlib import import_module
from urllib.request import urlopen

import pytest
from django.core.management import CommandError
from sqlalchemy import make_url

from queuety_celery.store.db.version import REVISION
from queuety_celery.testing import WorkflowKit
from tests.support.django_shop import EXAMPLE, Shop
from tests.support.lab import Lab
from tests.support.process import Process
from tests.support.server import free_port
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

PASSWORD = "p@ss/w%rd:1"


@pytest.fixture(scope="module")
def shop(session_lab):
    """Migrated, with no worker."""
    with Lab(parent=session_lab) as lab, Shop(lab.site("mariadb")) as shop:
        yield shop


def assert_fails_plainly(result, words, code=1):
    assert result.returncode == code, result.stdout
    assert words in result.stdout
    assert "Traceback" not in result.stdout


def test_without_arguments_it_lists_its_commands(shop):
    assert {"migrate", "status", "doctor"} <= set(shop.call("manage", "queuety").split())


def test_an_unknown_run_is_one_line_and_djangos_options_may_come_last(shop):
    result = shop.manage("queuety", "status", 404, "--settings", "shop.settings")

    assert_fails_plainly(result, "404", code=3)
    assert len(result.stdout.splitlines()) == 1


def test_runs_are_managed_with_the_same_options_and_exit_statuses(shop):
    run = shop.site.queuety.workflow("gate").wait_for_approval().idempotency_key("order-1").dispatch()

    assert "is paused" in shop.call("manage", "queuety", "pause", "key:order-1")
    report = shop.call("manage", "queuety", "cancel", "--name", "gate", "--status", "paused", "-y", "--json")
    assert json.loads(report)["changed"] == [run]
    with pytest.raises(CommandError, match="is cancelled") as raised:
        shop.call("manage", "queuety", "watch", str(run))
    assert raised.value.returncode == 6


def test_a_wrong_command_line_is_a_usage_error(shop):
    with pytest.raises(CommandError, match="not a valid integer") as raised:
        shop.call("manage", "queuety", "status", "abc")

    assert raised.value.returncode == 2


def test_the_doctor_knows_the_projects_handlers_and_fails_a_deploy_without_a_relay(shop):
    shop.site.queuety.workflow("live").then("orders.workflows.ship").dispatch()
    result = shop.manage("queuety", "doctor", "--skip", "consumers")

    assert_fails_plainly(result, "No relay is running")
    assert [line.split()[1] for line in result.stdout.splitlines() if line.startswith("problem")] == ["relay"]


@pytest.mark.parametrize(("module", "option"), [("celery", []), ("jobs", ["-A", "old.jobs"])])
@pytest.mark.slow
def test_it_finds_an_app_that_the_project_does_not_import(shop, tmp_path, module, option):
    (project := tmp_path / "old").mkdir()
    (project / "__init__.py").touch()
    (project / "settings.py").write_text(
        "INSTALLED_APPS = ['queuety_celery.contrib.django']\n"
        f"CELERY_QUEUETY_URL = 'sqlite:///{tmp_path}/runs.db'\n"
    )
    (project / f"{module}.py").write_text(
        "import celery, queuety_celery\n"
        "app = celery.Celery(broker='memory://')\n"
        "app.config_from_object('django.conf:settings', namespace='CELERY')\n"
        "queuety_celery.Queuety(app)\n"
    )
    result = shop.manage("queuety", *option, "migrate", "--settings=old.settings", f"--pythonpath={tmp_path}")

    assert f"{tmp_path}/runs.db are up to date" in result.stdout


@pytest.mark.slow
def test_djangos_password_and_socket_are_used_and_the_password_is_never_shown(shop, session_lab):
    with shop.site.engine.begin() as db:
        db.exec_driver_sql("CREATE USER django@localhost IDENTIFIED BY %s", (PASSWORD,))
        db.exec_driver_sql(f"GRANT ALL ON {make_url(shop.site.database_url).database}.* TO django@localhost")
    socket = session_lab.shared_server("mariadb").directory / "data" / "server.sock"
    login = {"DB_USER": "django", "DB_HOST": str(socket), "DB_PORT": ""}

    accepted = shop.manage("queuety", "migrate", **login, DB_PASSWORD=PASSWORD)
    refused = shop.manage("queuety", "migrate", **login, DB_PASSWORD=f"{PASSWORD}2")

    assert "up to date" in accepted.stdout
    assert_fails_plainly(refused, "Access denied", code=5)
    assert "rd:1" not in accepted.stdout + refused.stdout


def make_user(site, name, password):
    with site.engine.begin() as db:
        db.exec_driver_sql(f"CREATE OR REPLACE USER {name}@'127.0.0.1' IDENTIFIED BY %s", (password,))
        db.exec_driver_sql(f"GRANT ALL ON {site.engine.url.database}.* TO {name}@'127.0.0.1'")
        db.exec_driver_sql(f"KILL USER {name}")


@pytest.mark.slow
def test_each_new_connection_gets_djangos_current_token(shop, tmp_path):
    backend = json.dumps({"ENGINE": "tests.support.django_project.token_backend"})
    token = tmp_path / "token"
    with Shop(shop.site, DB_USER="rotating", SHOP_DATABASE=backend, SHOP_TOKEN=str(token)) as rotating:
        for password in ("first", "second"):
            token.write_text(password)
            make_user(shop.site, "rotating", password)
            assert "up to date" in rotating.call("manage", "queuety", "migrate")


@pytest.mark.parametrize("driver", ["pymysql", "mysqlclient"])
@pytest.mark.slow
def test_the_whole_login_may_come_from_an_option_file(shop, tmp_path, driver):
    url, options = shop.site.engine.url, tmp_path / "my.cnf"
    blank = dict.fromkeys(["NAME", "USER", "PASSWORD", "HOST", "PORT"], "")
    settings = json.dumps({**blank, "OPTIONS": {"read_default_file": str(options)}})
    run = shop.site.queuety.workflow("from a file").wait_for_approval().dispatch()
    with Shop(shop.site, driver, SHOP_DATABASE=settings) as filed:
        for password in ("first", "second"):
            login = {
                "host": url.host,
                "port": url.port,
                "database": url.database,
                "user": "filed",
                "password": password,
            }
            options.write_text("[client]\n" + "".join(f"{key} = {value}\n" for key, value in login.items()))
            make_user(shop.site, "filed", password)
            assert "from a file" in filed.call("manage", "queuety", "status", str(run))


@pytest.mark.slow
def test_postgresql_is_refused_until_a_url_is_set(shop, tmp_path):
    postgresql = json.dumps({"ENGINE": "django.db.backends.postgresql", "HOST": str(tmp_path)})

    refused = shop.manage("queuety", "migrate", SHOP_DATABASE=postgresql)
    accepted = shop.manage(
        "queuety", "migrate", SHOP_DATABASE=postgresql, SHOP_QUEUETY_URL=shop.site.database_url
    )

    assert_fails_plainly(
        refused, "is PostgreSQL, and workflows need MySQL or MariaDB. Set CELERY_QUEUETY_URL"
    )
    assert "up to date" in accepted.stdout


@pytest.mark.slow
def test_sqlite_serves_for_development(lab):
    site = lab.site("sqlite", migrate=False)
    with Shop(site, SHOP_DATABASE=json.dumps({"ENGINE": "django.db.backends.sqlite3"})) as shop:
        shop.call("manage", "migrate")
        before, _, after = shop.call("roll_back_inner_block", "teapot")
        shop.call("dispatch_and_roll_back", "teapot")
        shop.start_worker()

        assert [site.finish(run).state["counts"] for run in (before, after)] == [[2], [2]]
        assert len(site.queuety.list_workflows()) == 2
        assert shop.call("do_everything_and_roll_back", "kettle")[0][:3] == ["running", "cancelled", "other"]


@pytest.mark.slow
def test_on_sqlite_a_call_never_waits_for_its_own_blocks_lock(lab):
    with Shop(lab.site("sqlite"), SHOP_DATABASE=json.dumps({"ENGINE": "django.db.backends.sqlite3"})) as shop:
        shop.call("manage", "migrate", "orders")
        before_writing, after_writing = shop.call("dispatch_apart", "teapot")

    assert (before_writing, "write lock" in str(after_writing)) == (1, True)


@pytest.mark.slow
def test_with_a_database_of_their_own_a_call_in_a_block_is_refused(shop, lab):
    own = lab.site("sqlite", migrate=False)
    with Shop(shop.site, SHOP_QUEUETY_URL=own.database_url) as apart:
        apart.call("manage", "migrate")
        refused, *runs = apart.call("dispatch_in_each_way", "teapot")

    assert all(words in str(refused) for words in ("on_commit", "connection=False"))
    assert sorted(run.workflow_id for run in own.queuety.list_workflows()) == runs


@pytest.mark.slow
def test_manage_py_check_reports_a_mistake(shop, tmp_path):
    (app := tmp_path / "mistaken").mkdir()
    (app / "workflows.py").write_text(
        "from queuety_celery import current_queuety, shared_workflow\n"
        "current_queuety().register_workflow(shared_workflow('typo').then('orders.workflows.shipp'))\n"
    )
    (tmp_path / "more.py").write_text("from shop.settings import *\nINSTALLED_APPS += ['mistaken']\n")

    assert shop.manage("check").returncode == 0
    result = shop.manage("check", "--settings=more", f"--pythonpath={tmp_path}")
    assert_fails_plainly(result, "Did you mean orders.workflows.ship?")


@pytest.mark.parametrize("where", ["mariadb", "sqlite", "a database of their own"])
@pytest.mark.slow
def test_under_djangos_runner_nothing_reaches_the_real_database_or_broker(lab, where):
    site = lab.site("sqlite" if where == "sqlite" else "mariadb")
    variables = (
        {"SHOP_DATABASE": json.dumps({"ENGINE": "django.db.backends.sqlite3"})} if where != "mariadb" else {}
    )
    variables |= {"SHOP_QUEUETY_URL": site.database_url} if "own" in where else {}
    with Shop(site, **variables) as shop:
        result = shop.manage("test", "--noinput", "tests.support.django_project.runner_cases")

    assert result.returncode == 0, result.stdout
    assert f"Ran {11 if 'own' in where else 18} tests" in result.stdout
    assert (site.count_rows("queuety_runs"), site.broker.keys()) == (0, [])


@pytest.mark.slow
def test_the_examples_own_tests_pass_under_pytest_django(tmp_path):
    (early := tmp_path / "test_early.py").write_text(
        "from orders.workflows import fulfil\nfulfil.dispatch()\n"
    )
    command = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", "-c", "pytest.ini"]
    env = {**os.environ, "SHOP_FOLDER": str(tmp_path)}
    for path, words in [(".", " 5 passed"), (early, "no tests ran")]:
        result = subprocess.run(
            [*command, path], cwd=EXAMPLE, env=env, capture_output=True, text=True, check=False
        )

        assert words in result.stdout, result.stdout
        assert list(tmp_path.iterdir()) == [early]


def test_each_revision_of_the_schema_has_a_django_migration():
    """Or ``migrate --check`` would let a deploy skip it."""
    names = [path.stem for path in (PROJECT_ROOT / "queuety_celery/contrib/django/migrations").glob("0*.py")]

    assert max(names).endswith(f"_revision_{REVISION}")


@pytest.mark.slow
def test_the_example_runs_with_no_server(tmp_path):
    port = free_port()
    env = {**os.environ, "SHOP_FOLDER": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    example = Process([sys.executable, EXAMPLE / "run.py", str(port)], tmp_path / "log", env, tmp_path)

    def ask(path, data=None):
        with urlopen(f"http://127.0.0.1:{port}/orders/{path}", data, timeout=30) as response:
            return json.load(response)

    try:
        example.wait_until(lambda: "Starting" in example.log())
        ask("", b"item=teapot")
        ask("1/payment/", b"reference=pay-1")
        wait_for(lambda: ask("1/") == {"status": "shipped", "workflow": "completed"}, timeout=60)
    finally:
        example.stop()


@pytest.mark.slow
def test_async_handlers_in_one_process_do_not_queue_for_the_orm(lab):
    site = lab.site("mariadb")
    with Shop(site) as shop:
        shop.call("manage", "migrate")
        shop.start_worker("--pool=threads", "--concurrency=2")
        runs = [site.queuety.workflow("meeting").then("meet").dispatch({"item": "teapot"}) for _ in range(2)]

        assert [(run.status, run.error) for run in map(site.finish, runs)] == [("completed", None)] * 2


@pytest.mark.slow
def test_on_gevent_plain_handlers_use_the_orm_and_async_ones_still_run(lab):
    site = lab.site("mariadb")
    with Shop(site, "pymysql") as shop:
        shop.call("manage", "migrate")
        shop.start_worker("--pool=gevent")
        run = site.queuety.workflow("green").then("count").then("without_orm").dispatch({"item": "teapot"})

        assert site.finish(run).state == {"item": "teapot", "counts": [0], "awaited": True}


def test_async_handlers_run_where_django_is_imported_and_not_configured(offline_queuety):
    import_module("django.db")

    @offline_queuety.handler
    async def answer(state):
        return {"answer": 42}

    with WorkflowKit(offline_queuety) as kit:
        assert kit.run(offline_queuety.workflow("plain").then(answer)).state == {"answer": 42}
