"""Damaged rows, a refusing queue and foreign messages hold up no other run, and the log names the run."""

import re
from contextlib import suppress

import pytest

from queuety_celery.store.tables import schema
from tests.app import basic
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")

LARGEST = 2**63 - 1
DOCUMENTS = ["x'fffe00'", "'xylophone'", "''", "'null'", "'[1]'", "'{}'"]
JOB_GARBAGE = {
    "id": ["'é'", "''"],
    "kind": ["'what'", "'undo'"],
    "status": ["'what'"],
    "check_at": [-LARGEST],
    "due_at": [-LARGEST, LARGEST],
    "attempt": [-(2**31), 2**31 - 1],
    "queue": ["REPEAT(x'ff', 800)"],
    "priority": ["'what'", "'a,b'"],
    "task_number": [-1, LARGEST],
    "details": [*DOCUMENTS, """'{"label": 1, "visit": "x", "handler": []}'"""],
    "claim": ["NULL", -1],
    "worker": ["x'fffe'"],
    "task_id": ["x'fffe'"],
    "progress": ["x'fffe'"],
}
RUN_GARBAGE = {
    "details": DOCUMENTS,
    "state": DOCUMENTS[:-1],
    "status": ["'what'"],
    "step": [99],
    "definition_hash": ["'what'"],
    "error": ["x'fffe'"],
    "idempotency_key": ["x'fffe'"],
    "created_at": [LARGEST],
}
LINK_GARBAGE = [
    "queue = x'fffe'",
    "priority = 'what'",
    "headers = x'fffe'",
    "headers = '[1'",
]
ABANDONED = "status = 'running', attempt = 1, claim = run_id, worker = 'w1', check_at = 0"


def execute(site, statement):
    with site.engine.begin() as connection:
        assert connection.exec_driver_sql(statement).rowcount > 0


def two_steps(site):
    return site.queuety.workflow("counting").then(basic.increment).then(basic.increment)


def dispatch_as(site, status, payload=None):
    """A run whose first job has this status. No worker may be running."""
    if status == "sent":
        return two_steps(site).dispatch(payload)
    with site.engine.begin() as connection:
        run = two_steps(site).dispatch(payload, connection=connection)
    if status == "running":
        execute(site, f"UPDATE queuety_jobs SET {ABANDONED} WHERE run_id = {run}")
    return run


def healthy_runs(site):
    """One for each thing that the relay does: publish, recover a lease, replace a lost message, time."""
    pending, abandoned, lost = (dispatch_as(site, status) for status in ("pending", "running", "pending"))
    execute(site, f"UPDATE queuety_jobs SET status = 'sent' WHERE run_id = {lost}")
    return [pending, abandoned, lost, two_steps(site).delay(0.2).dispatch()]


def assert_complete(site, runs):
    assert [site.finish(run).state for run in runs] == [{"count": 2}] * len(runs)


def named_in(worker):
    """The runs that the log calls damaged."""
    return set(map(int, re.findall(r"workflow (\d+)[^\n]* (?:damaged|gone)", worker.log(), re.IGNORECASE)))


def assert_completed_or_named(site, worker, damage_by_run):
    def unaccounted():
        with site.engine.connect() as connection:
            done = connection.exec_driver_sql("SELECT id FROM queuety_runs WHERE status = 'completed'")
            known = {*done.scalars(), *named_in(worker)}
        return {run: damage for run, damage in damage_by_run.items() if run not in known}

    with suppress(TimeoutError):
        wait_for(lambda: not unaccounted(), timeout=20, interval=0.2)
    assert unaccounted() == {}
    assert named_in(worker) <= set(damage_by_run)
    assert "The workflow relay is waiting" not in worker.log()


def each(garbage):
    return [f"{column} = {value}" for column, values in garbage.items() for value in values]


def test_garbage_in_any_column_of_a_job(private_site):
    site, damage_by_run = private_site, {}
    assert {"run_id", *JOB_GARBAGE} == set(schema.jobs.c.keys())
    for status in ("pending", "sent", "running"):
        for damage in each(JOB_GARBAGE):
            run = dispatch_as(site, status)
            execute(site, f"UPDATE queuety_jobs SET {damage} WHERE run_id = {run}")
            damage_by_run[run] = (status, damage)
    healthy = healthy_runs(site)
    worker = site.start_worker()

    assert_complete(site, healthy)
    assert_completed_or_named(site, worker, damage_by_run)
    assert_complete(site, [two_steps(site).delay(0.2).dispatch()])
    assert max(len(site.effects.of(run)) for run in damage_by_run) == 2


def test_damaged_and_missing_runs_blobs_and_links(private_site, caplog):
    site, damage_by_run = private_site, {}
    statements = [
        *(f"UPDATE queuety_runs SET {damage} WHERE id = " for damage in each(RUN_GARBAGE)),
        "UPDATE queuety_blobs SET content = 'xylophone' WHERE run_id = ",
        "DELETE FROM queuety_blobs WHERE run_id = ",
        "DELETE FROM queuety_runs WHERE id = ",
    ]
    for status in ("sent", "running"):
        for statement in statements:
            run = dispatch_as(site, status, {"kept_in_a_blob": "long" * 1000})
            execute(site, f"{statement}{run}")
            damage_by_run[run] = (status, statement)
    healthy, waiters = healthy_runs(site), []
    for garbage in LINK_GARBAGE:
        waiters.append(run := site.queuety.workflow("waiter").wait_for_workflow(healthy[0]).dispatch())
        execute(site, f"UPDATE queuety_links SET {garbage} WHERE run_id = {run}")
        damage_by_run[run] = ("link", garbage)
    stopped = site.queuety.workflow("waiter").wait_for_workflow(healthy[0]).dispatch()
    execute(site, f"UPDATE queuety_links SET status = 'what' WHERE run_id = {stopped}")
    damage_by_run[stopped] = ("link", "status")
    worker = site.start_worker()

    assert_complete(site, healthy + waiters)
    assert_completed_or_named(site, worker, damage_by_run)
    assert set(waiters) <= named_in(worker)
    wait_for(lambda: not site.count_rows("queuety_jobs WHERE run_id NOT IN (SELECT id FROM queuety_runs)"))

    listed = []
    while page := site.queuety.list_workflows(limit=1, before=listed[-1] if listed else None):
        listed.append(page[0].workflow_id)
    left_out = set(map(int, re.findall(r"Workflow (\d+) is damaged", caplog.text)))
    assert set(healthy + waiters) <= set(listed)
    assert left_out <= set(damage_by_run)
    assert len({*listed, *left_out}) == site.count_rows("queuety_runs")


@pytest.mark.slow
def test_a_queue_that_redis_refuses_and_foreign_messages(private_site):
    site = private_site
    refusing = [f"reports\x06\x16{step}" for step in (3, 6, 9)]
    site.broker.mset(dict.fromkeys(refusing, "not a list"))
    with site.engine.begin() as connection:
        flow = site.queuety.workflow("report").then(basic.write_report)
        refused = [flow.dispatch(connection=connection) for _ in range(3)]
    refused.append(flow.dispatch())
    healthy = healthy_runs(site)
    foreign = [(), (1,), ("1", "x"), (None, None), ([], {}), (10**30, "x"), (404, "x"), (healthy[0], "é")]
    foreign += [(healthy[0], "x" * 500), (1, 2, 3), ("", "normal", "soon"), ([], {}, None)]
    for name in ("queuety.job", "queuety.probe"):
        site.app.send_task(name, kwargs={"surprise": 1})
        for arguments in foreign:
            site.app.send_task(name, arguments)
    worker = site.start_worker()

    assert_complete(site, healthy)
    assert [len(site.effects.of(run)) for run in healthy] == [2] * len(healthy)
    wait_for(lambda: any(f"of workflow {run} on the queue 'reports'" in worker.log() for run in refused))
    assert {job.run_id for job in site.jobs(*refused)} == set(refused)

    site.broker.delete(*refusing)
    site.app.control.add_consumer("reports")
    assert [site.finish(run).status for run in refused] == ["completed"] * len(refused)
    assert [site.effects.names(run) for run in refused] == [["write_report"]] * len(refused)
