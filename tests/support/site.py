import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import redis
import sqlalchemy

from queuety_celery.store.tables.job import BY_KIND, TIME_LIMITS
from queuety_celery.store.tables.schema import jobs, runs
from tests.support.config import SHORT_SETTINGS, SiteConfig
from tests.support.effects import EffectLog
from tests.support.events import EventRecorder
from tests.support.forked_celery import ForkedCelery
from tests.support.process import Process
from tests.support.registration import name_of
from tests.support.switches import Faults, Gates
from tests.support.waiting import wait_for

PROJECT_ROOT = Path(__file__).resolve().parents[2]
APP_OPTION = ["-A", "tests.support.site_app"]
CELERY = [sys.executable, "-m", "celery", *APP_OPTION]
CELERY_QUEUETY = [*CELERY, "queuety"]
QUEUETY = [str(Path(sys.executable).with_name("queuety")), *APP_OPTION]


class Site:
    """One deployment: a database, a broker, a result backend and the processes that use them.

    ``settings``, here and on each process, are Celery settings laid over the site's own.
    """

    fork_celery = False
    """Starts workers and relays sooner. The tests turn it on; what measures memory or time must not."""

    def __init__(self, directory, database_url, broker_url, result_backend=None, settings=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.database_url = database_url
        self.broker_url = broker_url
        self.settings = {
            **SHORT_SETTINGS,
            "queuety_url": database_url,
            "broker_url": broker_url,
            "result_backend": result_backend,
            **(settings or {}),
        }
        self.app, self.queuety = self.config().build()
        self.effects = EffectLog(directory)
        self.gates = Gates(directory)
        self.faults = Faults(directory)
        self.processes = []

    def config(self, settings=None, without_handlers=()):
        names = [name_of(function) for function in without_handlers]
        return SiteConfig(str(self.directory), {**self.settings, **(settings or {})}, names)

    def environment(self, **overrides):
        # Celery lets CELERY_BROKER_URL and its like outrank the app's own settings.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")}
        return {
            **inherited,
            **self.config(**overrides).to_environment(),
            "C_FORCE_ROOT": "1",
            "COLUMNS": "200",
            "PYTHONPATH": str(PROJECT_ROOT),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self.directory),  # a killed worker leaves its files behind
        }

    def start_worker(self, *args, wait=True, **overrides):
        """Start ``celery worker``. Options in ``args`` outrank the defaults."""
        defaults = [f"--hostname=worker{len(self.processes)}@test", "--concurrency=2", "--loglevel=INFO"]
        command = [*CELERY, "worker", "--without-mingle", "--without-gossip", *defaults, *args]
        return self.start("worker", command, "ready" if wait else None, **overrides)

    def start_relay(self, *args, command=CELERY_QUEUETY, **overrides):
        return self.start("relay", [*command, "relay", *args], "loaded", **overrides)

    def start(self, role, command, stage=None, **overrides):
        log_path = self.directory / f"{role}{len(self.processes)}.log"
        env = self.environment(**overrides)
        # Gevent has to patch the standard library before anything else imports it.
        if self.fork_celery and list(command[:3]) == CELERY[:3] and "gevent" not in str(command):
            process = ForkedCelery(command[3:], log_path, env, self.directory)
        else:
            process = Process(command, log_path, env, self.directory)
        self.processes.append(process)
        if stage:
            process.wait_until((self.directory / f"{process.pid}.{stage}").exists)
        return process

    def run(self, *command, **overrides):
        """Run a command to its end, with both of its output streams in ``stdout``."""
        return subprocess.run(
            [str(word) for word in command],
            env=self.environment(**overrides),
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=90,
            check=False,
        )

    def task(self, function):
        return self.app.tasks[name_of(function)]

    def status(self, workflow_id):
        return self.queuety.workflow_status(workflow_id)

    def finish(self, workflow_id, timeout=30):
        return self.queuety.wait_until_finished(workflow_id, timeout=timeout)

    def wait_for_status(self, workflow_id, timeout=30, **expected):
        """Return the run's status once its fields have the ``expected`` values."""

        def matching_status():
            status = self.status(workflow_id)
            return all(getattr(status, name) == value for name, value in expected.items()) and status

        return wait_for(matching_status, timeout, f"run {workflow_id} to show {expected}")

    def jobs(self, *workflow_ids):
        """The rows in the outbox of these runs and of their children."""
        children = sqlalchemy.select(runs.c.id).where(runs.c.parent_id.in_(workflow_ids))
        theirs = jobs.c.run_id.in_(workflow_ids) | jobs.c.run_id.in_(children)
        with self.engine.connect() as connection:
            return connection.execute(jobs.select().where(theirs)).all()

    def wait_until_idle(self, *workflow_ids, held=0):
        """Wait until the runs have no work left but ``held`` jobs, which stand at a gate, and parked ones.

        The commit that ends a job also writes the next ones. So whatever these runs were going to do by
        themselves has been done, and the caller can check that something did not happen.
        """

        def is_idle():
            work = [
                job.status for job in self.jobs(*workflow_ids) if BY_KIND.get(job.kind) not in TIME_LIMITS
            ]
            return [status for status in work if status != "parked"] == ["running"] * held

        wait_for(is_idle, what=f"runs {workflow_ids} to have only {held} job(s)")

    def record_events(self):
        return EventRecorder(self.app)

    @cached_property
    def engine(self):
        """The host application's own way into the database."""
        return sqlalchemy.create_engine(self.database_url, poolclass=sqlalchemy.NullPool)

    def count_rows(self, table):
        with self.engine.connect() as connection:
            return connection.scalar(sqlalchemy.text(f"SELECT COUNT(*) FROM {table}"))

    @cached_property
    def broker(self):
        return redis.Redis.from_url(self.broker_url)

    def queue_length(self, queue="celery"):
        with self.broker.pipeline() as transaction:
            for key in _priority_lists(queue):
                transaction.llen(key)
            return sum(transaction.execute())

    def queued_messages(self, queue="celery"):
        return [message for key in _priority_lists(queue) for message in self.broker.lrange(key, 0, -1)]

    def purge_queue(self, queue="celery"):
        self.broker.delete(*_priority_lists(queue))

    def duplicate_messages(self, queue="celery"):
        for key in _priority_lists(queue):
            for message in self.broker.lrange(key, 0, -1):
                self.broker.lpush(key, message)

    def close(self):
        for process in self.processes:
            process.kill()
        for runtime in self.queuety._built:
            runtime.relay.publisher.close()  # or it would go on trying a broker that is gone
        self.app.close()


def _priority_lists(queue):
    # Kombu keeps a Redis queue as one list per priority step.
    return [queue, *(f"{queue}\x06\x16{step}" for step in (3, 6, 9))]
