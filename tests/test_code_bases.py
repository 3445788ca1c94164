"""Two code bases on one broker and one database, as real processes that share no module."""

import json
import re
import sys

import pytest

from queuety_celery.dashboard import create_app
from tests.support.lab import Lab
from tests.support.waiting import wait_for

APP = """
import json, os
from celery import Celery
from queuety_celery import Queuety

app = Celery("{name}")
app.conf.update(json.loads(os.environ["QUEUETY_TEST_SITE"])["settings"], task_default_queue="{name}")
queuety = Queuety(app)
"""
BILLING = """
from queuety_celery import current_queuety, shared_handler, shared_workflow

@shared_handler
def charge(state):
    return {"visited": [*state["visited"], "billing"]}

@shared_handler(queue="ledger")
def book(state, item, index):
    return item

invoice = shared_workflow("invoice").then(charge).wait_for_signal("paid").delay(0.05).then(charge)
current_queuety().register_workflow(invoice.for_each("visited", book, "booked"))
"""
SHOP = """
@queuety.handler
def pack(state):
    return {"visited": [*state["visited"], "shop"]}

order = queuety.workflow("order").then(pack).then("billing.charge").compensate_with("billing.charge")
queuety.register_workflow(order.wait_for_signal("go").then(pack))
"""


@pytest.fixture(scope="module")
def site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        for name, code in (("billing", BILLING), ("shop", SHOP)):
            (site.directory / f"{name}.py").write_text(APP.format(name=name) + code)
        start_worker(site, "shop", "shop")
        site.early = json.loads(command(site, "shop", "run", "order", "--data", '{"visited": []}', "--json"))[
            "workflow_id"
        ]
        wait_for(lambda: site.queuety.explain_workflow(site.early).cause == "handler_missing")
        site.early_doctor = command(site, "shop", "doctor", code=1)
        start_worker(site, "billing", "billing,ledger")
        yield site


def start_worker(site, name, queues):
    options = [
        "--concurrency=1",
        "--without-mingle",
        "--without-gossip",
        f"--hostname={name}@test",
        "-Q",
        queues,
    ]
    worker = site.start(
        "worker", [sys.executable, "-m", "celery", "-A", name, "worker", "--loglevel=INFO", *options]
    )
    worker.wait_until(
        lambda: " ready." in worker.log() and site.count_rows(f"queuety_catalog WHERE queue = '{name}'")
    )


def command(site, name, *words, code=0):
    result = site.run(sys.executable, "-m", "celery", "-A", name, "queuety", *words)
    assert result.returncode == code, result.stdout
    return result.stdout


def workers_of(site, run):
    events = site.queuety.workflow_timeline(run)
    return [event.worker.partition("@")[0] for event in events if event.worker]


def test_one_starts_the_others_workflow_by_name_and_signals_it(site):
    run = json.loads(command(site, "shop", "run", "invoice", "--data", '{"visited": []}', "--json"))[
        "workflow_id"
    ]
    site.wait_for_status(run, status="waiting_for_signal")

    command(site, "shop", "signal", run, "paid")

    assert site.finish(run).state["booked"]["succeeded"] == 2
    assert set(workers_of(site, run)) == {"billing"}


def test_one_uses_the_others_handler_as_a_step_and_as_a_compensation(site):
    run = site.queuety.run_workflow("order", {"visited": []})  # from a third process, which has neither
    site.wait_for_status(run, status="waiting_for_signal")

    site.queuety.cancel_workflow(run)

    assert site.finish(run).compensation == "completed"
    assert workers_of(site, run) == ["shop", "billing", "billing"]


def test_a_step_that_waited_for_the_other_code_base_finds_it(site):
    site.queuety.signal(site.early, "go")

    assert site.finish(site.early).state["visited"] == ["shop", "billing", "shop"]


@pytest.mark.slow
def test_the_doctor_knows_the_others_names(site):
    site.queuety.run_workflow("invoice", {"visited": []})

    assert "billing.charge" in site.early_doctor
    assert [command(site, name, "doctor").count("problem") for name in ("shop", "billing")] == [0, 0]


def test_the_dashboard_starts_a_published_workflow_once(site):
    client = create_app(site.queuety, token="token").test_client()
    form = dict(re.findall(r'name="(csrf_token|key)"[^>]* value="([^"]+)"', client.get("/workflows").text))
    form |= {"template": "order", "payload": '{"visited": []}'}

    first, second = (client.post("/workflows", data=form) for _ in range(2))
    wrong = client.post("/workflows", data={**form, "payload": "[1"})

    assert first.location == second.location == f"/runs/{site.queuety.find_workflow('order', form['key'])}"
    assert (wrong.status_code, "[1" in wrong.text) == (400, True)
