"""On macOS, a pool process is a new interpreter that inherits nothing."""

import sys

APP = """
import billiard
from celery import Celery
billiard.set_start_method("spawn", force=True)
app = Celery("shop", broker={broker!r})
import shop_steps
"""
FLOWS = """
from queuety_celery import Queuety
from shop import app
queuety = Queuety(app, {database!r})
"""
STEPS = """
import os
import shop
from shop_flows import queuety

@queuety.handler
def greet(state):
    return {"spawned": "FORKED_BY_MULTIPROCESSING" in os.environ}
"""


def test_an_app_without_tasks_of_its_own_runs_on_spawned_processes(lab):
    site = lab.site("mariadb")
    (site.directory / "shop.py").write_text(APP.format(broker=site.broker_url))
    (site.directory / "shop_flows.py").write_text(FLOWS.format(database=site.database_url))
    (site.directory / "shop_steps.py").write_text(STEPS)
    site.fork_celery = False
    site.start("worker", [sys.executable, "-m", "celery", "-A", "shop", "worker", "--concurrency=1"])

    run = site.queuety.workflow("hello").then("shop_steps.greet").dispatch()

    assert site.finish(run, timeout=90).state == {"spawned": True}
