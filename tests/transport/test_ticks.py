"""Schedules and retention, as real workers' relays see to them."""

import sys
from datetime import timedelta
from itertools import pairwise

import pytest

from queuety_celery import ScheduleNotFound
from queuety_celery.transport.loop import RelayLoop
from tests.app import basic
from tests.support.waiting import wait_for

DEPLOY = """
from tests.app import basic
from tests.support.site_app import app, queuety

flow = queuety.workflow("ticking").then(basic.do_nothing).version({version!r})
queuety.schedule("ticking", flow, every=0.2)
queuety.register_workflow(queuety.workflow("endless").wait_for_signal("next").restart().version({version!r}))
"""


def deploy(site, version):
    (site.directory / f"deploy_{version}.py").write_text(DEPLOY.format(version=version))
    command = [
        sys.executable,
        "-B",
        "-m",
        "celery",
        "-A",
        f"deploy_{version}",
        "worker",
        "-c1",
        "--without-mingle",
    ]
    return site.start("worker", command, "ready")


def ticks(site, name="ticking"):
    runs = site.queuety.list_workflows(name=name, limit=1000)[::-1]
    return [(site.status(run.workflow_id).state["scheduled_for"], run) for run in runs]


def test_no_tick_is_lost_doubled_or_early_through_a_kill_and_a_deploy(private_site):
    site = private_site
    assert site.queuety.list_schedules() == []
    old = [deploy(site, "one"), deploy(site, "one")]
    wait_for(lambda: len(ticks(site)) >= 3)
    endless = site.queuety.run_workflow("endless")
    for worker in old:
        worker.kill()
    before = len(ticks(site))
    wait_for(lambda: site.queuety.list_schedules()[0].behind >= 3)
    deploy(site, "two")
    found = wait_for(lambda: len(now := ticks(site)) > before + 4 and now)

    assert {later[0] - earlier[0] for earlier, later in pairwise(found)} == {timedelta(seconds=0.2)}
    assert all(tick <= run.created_at for tick, run in found)
    assert {run.definition_version for _, run in found[before:]} == {"two"}
    site.queuety.signal(endless, "next")  # this process has neither version
    assert site.wait_for_status(endless, round=2).definition_version == "two"


@pytest.mark.all_databases
def test_a_schedule_commits_with_its_caller_and_its_runs_get_its_headers(bench):
    queuety, flow = bench.queuety, bench.flow(bench.handler("work"))
    loop = RelayLoop(bench.engine, queuety._runtime().relay)
    with bench.site.engine.connect() as db:
        queuety.set_schedule("undone", flow, every=0.1, connection=db)
        db.rollback()
        queuety.set_schedule("kept", flow, every=0.1, connection=db, headers={"tenant": "acme"})
        queuety.pause_schedule("kept", connection=db)
        queuety.resume_schedule("kept", connection=db)
        db.commit()
    with pytest.raises(ScheduleNotFound):
        queuety.trigger_schedule("undone")

    def work():
        loop.one_pass()
        bench.drain()
        return len(bench.calls) >= 3

    wait_for(work)
    first = ticks(bench.site, "limited")[0][0]
    assert (
        queuety.backfill_schedule("kept", first - timedelta(seconds=0.2), first + timedelta(seconds=0.15))
        == 2
    )
    wait_for(lambda: work() and min(tick for tick, _ in ticks(bench.site, "limited")) < first)
    assert "acme" in queuety.export_workflow(bench.calls[0].run)["run"]["headers"]
    queuety.delete_schedule("kept")


def test_with_retention_the_relay_purges_runs_and_rounds(lab):
    site = lab.site("mariadb", settings={"queuety_retention": 0.2})
    site.start_worker()
    endless = site.queuety.workflow("endless").wait_for_signal("next").restart().dispatch()
    site.queuety.signal(endless, "next")
    site.queuety.workflow("short").then(basic.do_nothing).dispatch()

    wait_for(lambda: [run.workflow_id for run in site.queuety.list_workflows()] == [endless])
    wait_for(lambda: site.queuety.workflow_timeline(endless)[0].kind == "restarted")
