import re

import pytest
from sqlalchemy import make_url, text

from queuety_celery.store.db.version import VERSION_TABLE
from queuety_celery.store.queries import relays, workers
from queuety_celery.transport.doctor import CHECKS
from queuety_celery.values.clock import SECOND, system_clock
from queuety_celery.values.formats import FORMAT
from tests.app import basic
from tests.support.doctor import PASSWORD, examine, problem
from tests.support.server import HOST, free_port
from tests.support.site import CELERY_QUEUETY
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")


@pytest.mark.slow
def test_a_deployment_passes_once_its_queues_have_workers(private_site):
    site = private_site
    assert "No relay is running. Start a worker" in problem(site, "relay")
    idle = problem(site, "consumers")
    queues = idle.split("-Q ")[1].rstrip("`.")
    assert {"celery", "reports"} <= set(queues.split(","))

    site.start_worker("--pool=threads", f"--queues={queues}")
    wait_for(lambda: site.count_rows("queuety_relays") and site.count_rows("queuety_workers"))
    result = site.run(*CELERY_QUEUETY, "doctor")

    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", check] for check in CHECKS]
    assert result.returncode == 0


@pytest.mark.databases("sqlite", "mysql")
def test_the_database_is_named_and_a_warning_does_not_fail(private_site, database):
    code, findings = examine(private_site, "database")

    assert code == 0
    assert findings["database"].startswith({"sqlite": "warning: sqlite", "mysql": "ok: MySQL "}[database])


def test_bad_settings(private_site):
    assert "set queuety_url" in problem(private_site, "settings", queuety_url=None)
    assert "queuety_lease_seconds" in problem(private_site, "settings", queuety_lease_seconds=-1)
    assert "queuety_kit" in problem(private_site, "settings", task_always_eager=True)
    assert "result_backend" in problem(private_site, "settings", result_backend=f"rdis://:{PASSWORD}@{HOST}")


def test_servers_that_are_down_hide_the_checks_that_need_them(private_site):
    nobody = f"shop:{PASSWORD}@{HOST}:{free_port()}"
    redis_url = f"redis://{nobody}/0"
    urls = {
        "queuety_url": f"mysql+pymysql://{nobody}/shop",
        "broker_url": redis_url,
        "result_backend": redis_url,
    }
    code, findings = examine(private_site, *CHECKS, **urls)

    assert (code, list(findings)) == (1, ["settings", "database", "broker", "chords", "horizon", "workflows"])
    for check, setting in [
        ("database", "queuety_url"),
        ("broker", "broker_url"),
        ("chords", "result_backend"),
    ]:
        assert findings[check].startswith("problem: Cannot reach")
        assert setting in findings[check]


def test_a_wrong_password_is_not_printed(private_site):
    url = make_url(private_site.database_url).set(password=PASSWORD).render_as_string(hide_password=False)

    assert "Access denied" in problem(private_site, "database", queuety_url=url)


def test_missing_and_outdated_tables(lab, database):
    site = lab.site(database, migrate=False)
    assert "queuety migrate" in problem(site, "schema")
    site.queuety.migrate()
    assert examine(site, "schema")[0] == 0
    with site.engine.begin() as db:
        db.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '0000'"))
    assert "outdated" in problem(site, "schema")


def test_a_horizon_past_the_visibility_timeout(private_site):
    short = {"broker_transport_options": {"visibility_timeout": 40}}

    assert "queuety_countdown_horizon_seconds to 20" in problem(private_site, "horizon", **short)
    assert examine(private_site, "horizon", queuety_countdown_horizon_seconds=20, **short)[0] == 0


def test_a_horizon_past_rabbitmqs_consumer_timeout(private_site):
    # This check reads only the settings.
    rabbit = {"broker_url": f"amqp://{HOST}:{free_port()}//"}
    long = {**rabbit, "queuety_countdown_horizon_seconds": 1800}

    assert re.search("consumer_timeout .* to 900 or less", problem(private_site, "horizon", **long))
    assert examine(private_site, "horizon", queuety_countdown_horizon_seconds=900, **rabbit)[0] == 0
    assert examine(private_site, "horizon", task_default_queue_type="quorum", **long)[0] == 0


def test_a_relay_that_stopped_beating(private_site):
    private_site.queuety._engine.database.run(
        lambda db: relays.beat(db, "gone", system_clock() - 600 * SECOND)
    )

    assert "the last was seen" in problem(private_site, "relay")


def test_what_cannot_be_checked_or_is_not_needed_does_not_fail(private_site):
    settings = {"worker_enable_remote_control": False, "result_backend": None}
    code, findings = examine(private_site, "chords", "consumers", **settings)

    assert code == 0
    assert findings["chords"].startswith("ok: The result backend is not Redis")
    assert findings["consumers"].startswith("warning: Workers cannot be asked")


def test_handlers_that_live_runs_need(private_site):
    site = private_site
    run = site.queuety.workflow("w").wait_for_signal("go").then(basic.look).dispatch()
    assert examine(site, "handlers")[0] == 0

    assert f"basic.look (run {run}). No other" in problem(site, "handlers", without_handlers=[basic.look])
    site.queuety.cancel_workflow(run)
    assert examine(site, "handlers", without_handlers=[basic.look])[0] == 0


@pytest.mark.databases("sqlite")
def test_sqlite_is_written_to_and_has_no_limits(private_site):
    code, findings = examine(private_site, "writes", "packets", "connections")

    assert (code, [found.partition(":")[0] for found in findings.values()]) == (0, ["ok"] * 3)


def test_workers_of_another_format_are_named(private_site):
    site, database = private_site, private_site.queuety._engine.database
    for number, expected in [
        (FORMAT, "ok: Found 1 worker(s)"),
        (FORMAT - 1, "problem: These workers run an older release: one@shop."),
        (FORMAT + 1, "warning: These workers run a newer release: one@shop."),
    ]:
        worker = workers.Worker("one@shop", ["celery"], number, "solo", 1)
        database.run(lambda db, worker=worker: workers.beat(db, "one", worker))

        code, findings = examine(site, "versions", worker_enable_remote_control=False)
        assert (code, findings["versions"][: len(expected)]) == (int(number < FORMAT), expected)
