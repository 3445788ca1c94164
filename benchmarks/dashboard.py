"""How long the dashboard's pages take over HTTP, with a million runs and a run of 50,000 branches."""

import json
import os
import re
import sys
import time
from urllib.request import Request, urlopen

import psutil

from benchmarks import history
from benchmarks.rig import Rig, spread
from tests.support.browser import address_of, token_of
from tests.support.lab import Lab
from tests.support.process import Process
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

BRANCHES = 50_000
REQUESTS = 20


class Dashboard:
    def __init__(self, rig):
        command = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "benchmarks.worker",
            "queuety",
            "dashboard",
            "--port=0",
        ]
        environment = {**os.environ, "BENCHMARK_SETTINGS": json.dumps(rig.settings)}
        self.process = Process(
            command, rig.redis.directory / "dashboard.log", env=environment, cwd=PROJECT_ROOT
        )
        self._address = address_of(self.process)
        self._login = {"Authorization": f"Bearer {token_of(self.process)}"}
        self._servers = [psutil.Process(process.pid) for process in (self.process, rig.database.process)]

    def _cpu_seconds(self):
        return sum(sum(server.cpu_times()[:2]) for server in self._servers)

    def measure(self, label, path, expected):
        """The first request counts too. ``expected`` shows that the page is the one that was meant."""
        times, cpu_before = [], self._cpu_seconds()
        for _ in range(REQUESTS):
            began = time.perf_counter()
            with urlopen(Request(self._address + path, headers=self._login)) as response:
                page = response.read().decode()
            times.append((time.perf_counter() - began) * 1000)
            if not re.search(expected, page):
                raise AssertionError(f"{path} does not show {expected!r}.")
        cpu = (self._cpu_seconds() - cpu_before) / REQUESTS * 1000
        print(f"{label}: {spread(times, 0)} ms; {cpu:.0f} ms of CPU in the dashboard and the database")


def fill(rig):
    """Copies of real runs. Some are then relabelled, as children and as failed compensations."""
    history.fill(rig, finished=900_000, sleeping=100_000)
    with rig.sql.begin() as db:
        db.exec_driver_sql("UPDATE queuety_runs SET parent_id = 1 WHERE id BETWEEN 100001 AND 150000")
        db.exec_driver_sql(
            "UPDATE queuety_runs SET status = 'failed', compensation = 'failed' WHERE id BETWEEN 3 AND 2002"
        )


def lists(rig, dashboard):
    rig.queuety.workflow("order").idempotency_key("order-1234").wait_for_approval().dispatch()
    for label, path, expected in [
        *(
            (f"The overview of the last {one}", f"/?period={one}", "sequence")
            for one in ("hour", "day", "week")
        ),
        ("All runs", "/runs", r"10,000\+"),
        ("By status, far back", "/runs?status=completed&before=500000", "#499999"),
        ("By name, far back", "/runs?name=sequence&before=500000", "#499999"),
        ("By name and status", "/runs?name=sequence&status=failed", "#2002<"),
        ("By name and status, no match", "/runs?name=sequence&status=paused", "No run matches"),
        ("By key", "/runs?key=order-1234", "waiting for signal</span>"),
        ("By failed compensation", "/runs?compensation=failed", "#2002<"),
        ("An ordinary run", "/runs/500000", "Completed"),
        ("A run with 50,000 children", "/runs/1", r"10,000\+ in all"),
        ("Its children by status, no match", "/runs?parent=1&status=failed", "No runs here"),
    ]:
        dashboard.measure(label, path, expected)


def start_fan_out(rig):
    """A real run, whose last item fails until it is retried."""
    rig.reports.sadd("bad", BRANCHES - 1)
    flow = rig.queuety.workflow("import").for_each("items", "checked_item").then("count")
    return flow.dispatch({"items": list(range(BRANCHES)), "total": 0})


def fan_out(rig, dashboard, run_id):
    queuety, url = rig.queuety, f"/runs/{run_id}"
    wait_for(lambda: rig.reports.hlen("starts") > BRANCHES * 0.8, timeout=1800, interval=1)
    dashboard.measure("50,000 branches, running, the worker flat out", url, "In flight")
    queuety.wait_until_finished(run_id)
    dashboard.measure("50,000 branches, failed at the last", url, f"item {BRANCHES - 1} is bad")
    rig.reports.delete("bad")
    queuety.retry_workflow(run_id)
    queuety.wait_until_finished(run_id)
    dashboard.measure("50,000 branches, completed", url, r"Show all \d\.\d MB")
    dashboard.measure("  the middle of its timeline", f"{url}?events=all&after=25000", "branch completed")
    dashboard.measure("  only its problems", f"{url}?events=problems", "attempt failed")


def main():
    with Lab() as lab, Rig(lab) as rig:
        dashboard = Dashboard(rig)
        try:
            fill(rig)
            lists(rig, dashboard)
            fan_out(rig, dashboard, start_fan_out(rig))
        finally:
            dashboard.process.kill()


if __name__ == "__main__":
    main()
