"""A database with commit durability on, Redis, and one prefork worker with default settings."""

import gc
import json
import os
import statistics
import sys
import time
from contextlib import contextmanager

import sqlalchemy
from celery import chain

from benchmarks import floor
from benchmarks.distance import Distance
from benchmarks.workload import FINISHED, SAGA_STEPS, build, order
from tests.support.process import Process
from tests.support.site import PROJECT_ROOT

CONCURRENCY = int(os.environ.get("BENCHMARK_CONCURRENCY", "2"))


class Rig:
    def __init__(self, lab, database="mariadb", start=True, distant=False, settings=None, driver=None):
        self.database = lab.server(database, durable=True)
        self.redis = lab.server("redis")
        self.settings = {
            "queuety_url": self.database.create_database(),
            "broker_url": self.redis.create_database(),
            "result_backend": self.redis.create_database(),
        }
        self.settings.update(settings or {})
        if driver:
            self.settings["queuety_url"] = self.settings["queuety_url"].replace("pymysql", driver)
        self.distance = None
        if distant:
            self.distance = Distance(self.database.directory / "distance", self.database).__enter__()
            self.settings["queuety_url"] = self.distance.before(self.settings["queuety_url"])
        self.app, self.queuety, self.reports = build(self.settings)
        self.queuety.migrate()
        self.sql = sqlalchemy.create_engine(self.settings["queuety_url"])
        with self.sql.begin() as db:
            floor.create_tables(db)
        self.worker = None
        if start:
            self.start_worker()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # A bare chord's results unsubscribe as they go, and would wait for a dead Redis.
        for unread in self.app.backend._pending_results:
            unread.clear()
        gc.collect()
        for process in filter(None, (self.worker, self.redis, self.distance, self.database)):
            process.kill()

    @contextmanager
    def working(self, **options):
        self.start_worker(**options)
        try:
            yield
        finally:
            self.worker.stop()

    def start_worker(self, module="benchmarks.worker", concurrency=CONCURRENCY, pool="prefork"):
        self.worker = self.launch_worker(f"-c{concurrency}", f"--pool={pool}", module=module)
        self.timed(self.bare_chain(2), 2)

    def launch_worker(self, *options, module="benchmarks.worker"):
        return Process(
            [
                sys.executable,
                "-m",
                "celery",
                "-A",
                module,
                "worker",
                *options,
                "--without-mingle",
                "--without-gossip",
            ],
            self.redis.directory / "worker.log",
            env={**os.environ, "BENCHMARK_SETTINGS": json.dumps(self.settings)},
            cwd=PROJECT_ROOT,
        )

    def timed(self, start, expected, runs=1):
        """Seconds from the first ``start()`` to the last report, each of which must be ``expected``."""
        began = time.perf_counter()
        for _ in range(runs):
            start()
        for _ in range(runs):
            if (reported := self.next_report()) != expected:
                raise AssertionError(f"A run reported {reported}, not {expected}.")
        return time.perf_counter() - began

    def next_report(self, timeout=900):
        # Short waits, because the client has a socket time-out of its own.
        for _ in range(timeout):
            if popped := self.reports.blpop([FINISHED], timeout=1):
                return json.loads(popped[1])
        raise TimeoutError(f"No run reported within {timeout} s:\n{self.worker.log()[-3000:]}")

    def scalar(self, sql, column=0):
        with self.sql.connect() as connection:
            return connection.exec_driver_sql(sql).one()[column]

    def database_status(self, name):
        return int(self.scalar(f"SHOW GLOBAL STATUS LIKE '{name}'", column=1))

    def bare_chain(self, steps, suffix=""):
        def start():
            tasks = [self.app.signature(f"count{suffix}") for _ in range(steps - 1)]
            chain(*tasks, self.app.signature(f"report{suffix}"), app=self.app).apply_async((0,))

        return start

    def inline_floor(self, steps):
        return lambda: self.app.signature("inline_floor", (steps,)).apply_async()

    def bare_saga(self):
        tasks = [self.app.signature("saga_step") for _ in range(SAGA_STEPS)]
        return lambda: chain(*(task.clone() for task in tasks), app=self.app).apply_async((order(),))

    def saga(self, inline=False):
        flow = self._workflow("saga", inline).compensate_on_failure()
        for _ in range(SAGA_STEPS):
            flow = flow.then("saga_step").compensate_with("nothing")
        return lambda: flow.dispatch(order())

    def _workflow(self, name, inline):
        return self.queuety.workflow(name).inline() if inline else self.queuety.workflow(name)

    def sequence(self, steps, suffix="", inline=False, **payload):
        flow = self._workflow("sequence", inline)
        for _ in range(steps - 1):
            flow = flow.then(f"count{suffix}")
        flow = flow.then(f"report{suffix}")
        # As a traced dispatcher would send it. This process also dispatches for workers that are not traced.
        headers = {"traceparent": f"00-{'1' * 32}-{'1' * 16}-01"} if self.settings.get("traced") else None
        return lambda: flow.dispatch({"total": 0, **payload}, headers=headers)


def spread(values, digits=2):
    """The median, and the range in brackets."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]
