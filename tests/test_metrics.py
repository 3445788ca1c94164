import math
import re
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from queuety_celery import Limit, SetupError
from queuety_celery.inspection import health
from queuety_celery.metrics import QueuetyCollector
from queuety_celery.transport.loop import RelayLoop
from tests.app import basic, order
from tests.support.scraping import LEASES, OLDEST, TIMERS, Scraper, parsed
from tests.support.server import HOST
from tests.support.site import PROJECT_ROOT, QUEUETY
from tests.support.waiting import wait_for

ODD_NAME = 'Ünï "quoted" \\n {a="b"}, <b> 💸 # 1'
UP = "queuety_database_up"
HEARTBEAT = "queuety_relay_heartbeat_age_seconds"
RULES = (PROJECT_ROOT / "docker" / "alerts.yml").read_text(encoding="utf-8")


def relay_pass(site):
    runtime = site.queuety._runtime()
    RelayLoop(runtime.engine, runtime.relay).one_pass()


@pytest.mark.all_databases
def test_runs_and_failed_compensations_rise_and_fall(site):
    scrape, twin = Scraper(site.queuety), ODD_NAME.upper()
    site.gates.hold("ship")
    site.faults.inject("refund", permanent=True)
    run = order.order_saga(site.queuety, ODD_NAME).dispatch()
    site.finish(site.queuety.workflow(twin).then(basic.do_nothing).dispatch())
    site.effects.wait_for(run, "ship")

    def counts(name):
        found = scrape.all()
        by_status = {key[2]: value for key, value in found.items() if key[:2] == ("queuety_runs", name)}
        assert len(by_status) == 7
        return {status: n for status, n in by_status.items() if n}, found[
            "queuety_failed_compensations", name
        ]

    assert counts(ODD_NAME) == ({"running": 1}, 0)
    site.queuety.cancel_workflow(run)
    site.gates.release("ship")
    site.finish(run)
    assert counts(ODD_NAME) == ({"cancelled": 1}, 1)
    assert counts(twin) == ({"completed": 1}, 0)
    site.faults.mend()
    site.queuety.retry_compensation(run)
    site.finish(run)
    assert counts(ODD_NAME) == ({"cancelled": 1}, 0)


@pytest.mark.all_databases
@pytest.mark.slow
def test_due_jobs_and_timers_age_until_they_are_taken_or_paused(lab, database):
    site = lab.site(
        database, settings={"queuety_republish_seconds": 0.2, "queuety_countdown_horizon_seconds": 0}
    )
    scrape, flow = Scraper(site.queuety), site.queuety.workflow("late")
    flow.delay(days=30).must_complete_within(days=60).dispatch()
    flow.wait_for_signal("paid", timeout=3600).dispatch()
    assert scrape.lateness() == [0, 0, 0, 0]
    assert scrape(HEARTBEAT) == math.inf

    run = flow.delay(0.5).dispatch()
    wait_for(lambda: scrape(TIMERS) == 1)
    unpublished, *others = scrape.lateness()
    assert unpublished >= 0.2
    assert others == [0, 1, 0]

    site.queuety.pause_workflow(run)
    assert scrape.lateness() == [0, 0, 0, 0]
    site.queuety.resume_workflow(run)
    relay_pass(site)
    wait_for(lambda: scrape(OLDEST, "unclaimed") > 0.3)
    assert (scrape(OLDEST, "unpublished"), scrape(TIMERS)) == (0, 1)
    site.queuety.pause_workflow(run)
    assert scrape.lateness() == [0, 0, 0, 0]

    # Pausing does not hold a deadline back, so a late one counts.
    site.queuety.pause_workflow(doomed := flow.delay(days=1).must_complete_within(1).dispatch())
    wait_for(lambda: scrape(TIMERS) == 1)
    site.queuety.cancel_workflow(doomed)
    assert scrape.lateness() == [0, 0, 0, 0]


@pytest.mark.databases("mariadb")
def test_a_dead_worker_shows_in_leases_and_heartbeat_until_another_starts(private_site):
    site, scrape = private_site, Scraper(private_site.queuety)
    worker = site.start_worker("--pool=solo")
    site.gates.hold("look", attempt=1)
    run = site.queuety.workflow("orphan").then(basic.look).dispatch()
    site.effects.wait_for(run, "look")
    assert scrape(LEASES) == 0
    worker.kill()

    wait_for(lambda: scrape(LEASES) == 1)
    wait_for(lambda: 2 < scrape(HEARTBEAT) < math.inf)
    site.start_worker("--pool=solo")
    wait_for(lambda: scrape(HEARTBEAT) < 2)
    assert site.finish(run).status == "completed"
    assert scrape.lateness() == [0, 0, 0, 0]


@pytest.mark.all_databases
def test_unfinished_runs_are_counted_by_cause_up_to_a_bound(private_site, monkeypatch):
    queuety, flow = private_site.queuety, private_site.queuety.workflow("counted")
    scrape = Scraper(queuety)

    def causes():
        return {key[1]: n for key, n in scrape.all().items() if key[0] == "queuety_unfinished_runs" and n}

    for _ in range(4):
        flow.delay(days=1).dispatch()
        waiting = flow.wait_for_signal("paid").dispatch()
    queuety.pause_workflow(flow.delay(days=1).dispatch())
    queuety.cancel_workflow(flow.delay(days=1).dispatch())
    flow.wait_for_workflows([waiting]).dispatch()
    flow.run_workflow("child", flow.then(basic.write_report)).dispatch()
    flow.then(basic.write_report).dispatch()
    others = {"signal": 4, "paused": 1, "workflows": 1, "no_consumer": 3}
    assert causes() == {**others, "sleeping": 4}
    assert scrape("queuety_unfinished_runs", "worker_lost") == 0

    monkeypatch.setattr(health, "RUNS_PER_GROUP", 2)
    assert causes() == {**others, "sleeping": 2, "unexamined": 2}

    with private_site.engine.begin() as db:
        db.exec_driver_sql("UPDATE queuety_runs SET details = X'00' WHERE id = 1")
    assert causes() == {**others, "sleeping": 1, "unreadable": 1, "unexamined": 2}


def test_an_outage_is_reported_and_shows_no_stale_value(lab, caplog):
    server = lab.server("mariadb")
    site = lab.site(server)
    scrape = Scraper(site.queuety, timeout=0.5)
    for fail, recover in [(server.freeze, server.thaw), (server.kill, server.start)]:
        wait_for(lambda: scrape(UP) == 1)
        caplog.clear()
        fail()
        assert scrape.all() == scrape.all() == {(UP,): 0}
        assert caplog.text.count("metrics cannot be read") == 1
        recover()
    wait_for(lambda: scrape(LEASES) == 0)


def test_registering_needs_no_database_and_a_scrape_never_raises(offline_queuety, caplog):
    scrape = Scraper(offline_queuety)
    assert not caplog.records

    assert scrape.all() == {(UP,): 0}
    assert "queuety_url" in caplog.text
    with pytest.raises(SetupError, match="your Queuety"):
        QueuetyCollector(offline_queuety.app)
    with pytest.raises(SetupError, match="timeout"):
        QueuetyCollector(offline_queuety, timeout=0)


def test_the_command_serves_on_loopback_from_before_the_tables_exist(lab):
    site = lab.site(migrate=False)
    exporter = site.start("metrics", [*QUEUETY, "metrics", "--port=0"])
    exporter.wait_until(lambda: "/metrics" in exporter.log())
    url = re.search(rf"http://{HOST}:\d+/metrics", exporter.log())[0]

    def scrape():
        with build_opener(ProxyHandler({})).open(url, timeout=20) as response:
            return parsed(response.read().decode())

    assert scrape() == {(UP,): 0}
    assert "queuety migrate" in exporter.log()
    site.queuety.migrate()
    site.queuety.workflow(ODD_NAME).delay(days=1).dispatch()
    assert scrape()["queuety_runs", ODD_NAME, "running"] == 1
    assert exporter.stop() == 0
    assert "Traceback" not in exporter.log()


@pytest.mark.databases("sqlite")
@pytest.mark.slow
def test_the_command_explains_a_taken_port_and_a_missing_extra(site):
    with socket.create_server((HOST, 0)) as taken:
        refused = site.run(*QUEUETY, "metrics", "--port", taken.getsockname()[1])
    program = (
        "import sys; sys.modules['prometheus_client'] = None; from queuety_celery.cli import main; main()"
    )
    lacking = site.run(sys.executable, "-c", program, *QUEUETY[1:], "metrics")

    for result, remedy in [(refused, "--port"), (lacking, "pip install 'queuety_celery[metrics]'")]:
        assert result.returncode == 1
        assert remedy in result.stdout
        assert "Traceback" not in result.stdout


@pytest.mark.databases("sqlite")
def test_the_alert_rules_use_every_metric_and_only_series_that_exist(bench):
    samples = []

    def scrape(state):
        samples.extend(
            sample for gauge in QueuetyCollector(bench.queuety).collect() for sample in gauge.samples
        )

    bench.work(bench.flow("missing").dispatch())
    bench.work(bench.flow(bench.handler("scrape", Limit("any", concurrency=1), does=scrape)).dispatch())
    selectors = re.findall(r'(queuety_\w+)(?:\{(\w+)="(\w+)"\})?', RULES)

    assert {name for name, _, _ in selectors} == {sample.name for sample in samples} - {
        "queuety_limit_running"
    }
    for name, label, value in selectors:
        assert any(sample.name == name and sample.labels.get(label, "") == value for sample in samples)


def test_every_alert_has_a_section_in_the_runbook():
    runbook = (PROJECT_ROOT / "docs" / "runbook.rst").read_text(encoding="utf-8")
    alerts = re.findall(r"alert: (\w+)", RULES)

    assert alerts
    assert re.findall(r"^(Queuety\w+)\n~+$", runbook, re.MULTILINE) == alerts
