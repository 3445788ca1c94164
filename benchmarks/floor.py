"""Bare Celery tasks that send a step's statements, as ready-made text, and run none of this library's code.

They write to copies of our tables. No tuning of our Python can pass them.
"""

import itertools
import os
from functools import cache

import pymysql
from pymysql.constants import CLIENT
from sqlalchemy import make_url

from queuety_celery.store.db.dialects import Now

TABLES = ("runs", "jobs", "events")
_TEXT = "X'" + "20" * 110 + "'"  # about as long as the details of a run, a job or an event


def create_tables(db):
    for name in TABLES:
        db.exec_driver_sql(f"CREATE TABLE floor_{name} LIKE queuety_{name}")


class _Process:
    """It plays one endless run."""

    def __init__(self, url):
        url, self._id, self._numbers = make_url(url), os.getpid(), itertools.count(1)
        address = {"host": url.host, "port": url.port, "user": url.username, "database": url.database}
        options = {"client_flag": CLIENT.MULTI_STATEMENTS}
        self._claims = pymysql.connect(**address, **options, autocommit=True).cursor()
        self._commits = pymysql.connect(**address, **options).cursor()
        self._now, self._job = str(Now()), 0
        run = f"{self._id}, 'floor', 'running', 0, 0, 10, '', '{self._id}', '', '', 0"
        columns = "id, name, status, revision, step, total_steps, definition_hash, key_digest, state, details"
        self._claims.execute(f"INSERT INTO floor_runs ({columns}, created_at) VALUES ({run})")
        job = f"{self._id}, '0', 'step', 'sent', 0, 0, 0, '', 'normal', 0, '', NULL, NULL, NULL, NULL"
        self._claims.execute(f"INSERT INTO floor_jobs VALUES ({job})")

    def _send(self, cursor, *statements):
        cursor.execute(";".join(statements))
        while cursor.nextset():
            cursor.fetchall()

    def claim(self):
        mine = f"run_id = {self._id} AND o.id = '{self._job}'"
        self._send(
            self._claims,
            f"UPDATE floor_jobs o SET status = 'running', check_at = {self._now}, claim = 1 WHERE {mine}",
            "SELECT o.details, state, r.details FROM floor_jobs o JOIN floor_runs r ON r.id = run_id "
            f"WHERE {mine}",
        )

    def record(self, status):
        run, done, self._job = self._id, self._job, next(self._numbers)
        self._send(
            self._commits,
            f"UPDATE floor_runs SET revision = {self._job}, state = '{done}', details = {_TEXT} "
            f"WHERE id = {run}",
            f"UPDATE floor_jobs SET id = '{self._job}', status = '{status}', check_at = {self._now}, "
            f"details = {_TEXT} WHERE run_id = {run} AND id = '{done}'",
            f"INSERT INTO floor_events VALUES ({run}, {self._job}, 'step_completed', 0, {_TEXT})",
        )
        self._commits.connection.commit()


def add_tasks(app, url, report):
    process = cache(lambda: _Process(url))

    def step():
        process().claim()
        process().record("sent")

    @app.task(name="count_floor", ignore_result=True, shared=False)
    def count(total):
        step()
        return total + 1

    @app.task(name="report_floor", ignore_result=True, shared=False)
    def report_total(total):
        step()
        report(total + 1)

    @app.task(name="item_floor", shared=False)
    def item(value):
        step()
        return value

    @app.task(name="inline_floor", ignore_result=True, shared=False)
    def inline(steps):
        process().claim()
        for _ in range(steps):
            process().record("running")
        report(steps)
