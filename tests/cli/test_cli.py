import json
import sys

import pytest

from tests.app.order import CHARGED, order_saga
from tests.support.site import CELERY_QUEUETY, QUEUETY

pytestmark = pytest.mark.databases("mariadb")
both_ways = pytest.mark.parametrize("command", [CELERY_QUEUETY, QUEUETY], ids=["celery", "queuety"])


def assert_one_line_error(result, text):
    assert result.returncode != 0
    [line] = result.stdout.splitlines()
    assert text in line


@both_ways
@pytest.mark.slow
def test_migrate_creates_the_tables(lab, database, command):
    site = lab.site(database, migrate=False)

    assert_one_line_error(site.run(*command, "status", 1), "queuety migrate")
    assert site.run(*command, "migrate").returncode == 0
    assert site.queuety.list_workflows() == []


@both_ways
def test_status_shows_a_run(site, command):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order_saga(site.queuety).dispatch({"note": "[bold]as typed"})).workflow_id
    result = site.run(*command, "status", run)

    assert result.returncode == 0
    for text in ("order", "failed", "ship was refused", "P-1", "[bold]as typed"):
        assert text in result.stdout


def test_status_prints_json_for_scripts(site):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order_saga(site.queuety).dispatch()).workflow_id
    shown = json.loads(site.run(*QUEUETY, "status", run, "--json").stdout)

    assert (shown["workflow_id"], shown["status"], shown["state"]) == (run, "failed", CHARGED)


def test_an_unknown_run_is_one_line(site):
    assert_one_line_error(site.run(*QUEUETY, "status", 987654321), "987654321")


def test_a_missing_url_is_one_line(site):
    assert_one_line_error(site.run(*CELERY_QUEUETY, "migrate", settings={"queuety_url": None}), "queuety_url")


def test_a_missing_app_names_the_option(site):
    result = site.run(QUEUETY[0], "migrate")

    assert result.returncode != 0
    assert "queuety -A" in result.stdout


def test_other_celery_commands_do_not_import_the_library(site):
    result = site.run(sys.executable, "-v", "-m", "celery", "--version")

    assert "import 'queuety_celery_plugin'" in result.stdout
    assert "import 'queuety_celery'" not in result.stdout
