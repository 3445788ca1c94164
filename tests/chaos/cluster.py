"""Three prefork workers and two relays, on durable servers of their own."""

import itertools
import math
import os
import re
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import click
import psutil
import redis
import sqlalchemy

from tests.chaos.administrator import Administrator
from tests.chaos.outside import OutsideInFiles
from tests.chaos.proxy import Proxy
from tests.proof import internals, money, workload
from tests.proof.invariants import Halt
from tests.support.lab import Lab
from tests.support.server import HOST
from tests.support.site import CELERY_QUEUETY

LEASE_SECONDS = 3
REPUBLISH_SECONDS = 3
WORKERS, RELAYS = 3, 2
_GRACE_SECONDS = 45
_SETTINGS = {
    "queuety_lease_seconds": LEASE_SECONDS,
    "queuety_republish_seconds": REPUBLISH_SECONDS,
    "queuety_poll_seconds": 0.1,
    "queuety_embedded_relay": False,
}
_KNOWN_EXITS = {
    # Celery 5.7 closes its dead connection twice, and the second time crashes on unacknowledged messages.
    "Celery lost Redis": r"Unrecoverable error: AttributeError.* has no attribute 'hostname'",
    # kombu's consumer writes to Redis, and takes a refusal for fatal.
    "Celery met a full Redis": r"Unrecoverable error: .*OutOfMemoryError",
    # When it reconnects, the queue for its remote control may still belong to a node that has just died.
    "Celery lost its control queue": r"Unrecoverable error: (NotFound|ResourceLocked).*pidbox",
    # It cannot tell an outage from a wrong URL, and says so.
    "relay began in an outage": r"\AError: Cannot reach the database",
}


def server_options(command):
    database = click.option("--database", type=click.Choice(["mysql", "mariadb"]), default="mysql")
    return database(
        click.option("--broker", type=click.Choice(["redis", "rabbitmq"]), default="redis")(command)
    )


@contextmanager
def cluster_on(database, broker, fork_celery=True):
    # These outrank an app's own settings, and would point the faults at someone's real broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    with Lab() as lab, ExitStack() as stack:
        server = lab.server(database, durable=True)
        administrator = Administrator(server)
        proxy = stack.enter_context(Proxy(lab.directory / "proxy", server, administrator))
        yield Cluster(lab, server, administrator, proxy, lab.server(broker, durable=True), fork_celery)


class Cluster:
    def __init__(self, lab, database, administrator, proxy, broker, fork_celery):
        self.administrator = administrator
        self._lab, self.database, self.proxy, self.broker = lab, database, proxy, broker
        self.redis = broker if broker.name == "redis" else lab.shared_server("redis")
        self.redis_client = redis.Redis(HOST, self.redis.port)
        self.site = lab.site(proxy, broker, _SETTINGS)
        self.site.fork_celery = fork_celery
        self.queuety = self.site.queuety
        self.outside = OutsideInFiles(self.site.directory)
        workload.register(self.queuety, self.outside)
        money.register(self.queuety, self.outside)
        workload.payments.create(self.site.engine)
        administrator.grant_table_by_table()
        administrator.close_connections()
        self._uses_django = itertools.cycle([True, False])
        self.halts, self.retiring = [], {}
        self.known_exits, self.unknown_exits = Counter(), []
        self.workers = [self.start_worker() for _ in range(WORKERS)]
        self.relays = [self.start_relay() for _ in range(RELAYS)]
        self.wait_until_ready()

    def start_worker(self, lacking=(), **settings):
        options = ("--include=tests.chaos.handlers", "--loglevel=WARNING")
        settings |= {"lacking_handlers": lacking, "uses_django": next(self._uses_django)}
        return self.site.start_worker(*options, wait=False, settings=settings)

    def start_relay(self):
        return self.site.start("relay", [*CELERY_QUEUETY, "relay"])

    def replace(self, process):
        if process in self.workers:
            self.workers[self.workers.index(process)] = self.start_worker()
        else:
            self.relays[self.relays.index(process)] = self.start_relay()

    def redeploy(self, worker, lacking=()):
        """Start its successor, and ask it for a warm shutdown, which must cost no job an attempt."""
        successor = self.workers[self.workers.index(worker)] = self.start_worker(lacking)
        if worker.alive:
            os.kill(worker.pid, signal.SIGTERM)
        self.retiring[worker] = time.monotonic() + _GRACE_SECONDS
        return successor

    @contextmanager
    def halting(self, process, child=None):
        """Notes that the block kills or freezes the process, which may therefore lose its leases."""
        halt = Halt(f"{process.log_path.stem}@test", child and child.pid, time.time(), math.inf)
        self.halts.append(halt)
        try:
            yield halt
        finally:
            halt.until = time.time()

    def supervise(self, leave=()):
        """Restart what has exited by itself, and kill what will not stop, as a service manager would."""
        for process in (*self.workers, *self.relays):
            if process not in leave and not process.alive:
                self.note_exit(process)
                self.replace(process)
        for worker, kill_at in list(self.retiring.items()):
            if not worker.alive:
                del self.retiring[worker]
                if worker.exit_code:
                    self.note_exit(worker)
            elif time.monotonic() > kill_at:
                del self.retiring[worker]
                with self.halting(worker):
                    worker.kill()
                self.known_exits["killed after a warm shutdown hung"] += 1

    def note_exit(self, process):
        with self.halting(process) as halt:
            halt.since = 0  # nobody saw when it died
        self.note_cause_of_exit(process)

    def note_cause_of_exit(self, process):
        log = process.log()
        if cause := next((cause for cause, sign in _KNOWN_EXITS.items() if re.search(sign, log)), None):
            self.known_exits[cause] += 1
        else:
            self.unknown_exits.append(f"exit: {process.log_path.stem} ended with status {process.exit_code}")

    def is_ready(self, process):
        if not process.alive:
            return False
        if process in self.relays:
            return "The relay is ready" in process.log()
        return (self.site.directory / f"{process.pid}.ready").exists()

    def wait_until_ready(self):
        for process in (*self.workers, *self.relays):
            process.wait_until(lambda process=process: self.is_ready(process))

    def pool_of(self, worker):
        try:
            return psutil.Process(worker.pid).children() if worker.alive else []
        except psutil.NoSuchProcess:  # it has just exited
            return []

    def rows(self, query):
        return internals.connected(self.queuety, lambda db: db.execute(sqlalchemy.text(query)).all())

    def wipe_broker(self):
        self.redis_client.flushall()
        if self.broker is not self.redis:
            with self.site.app.connection_for_write() as connection:
                connection.default_channel.queue_delete(self.site.app.conf.task_default_queue)

    def keep_logs(self):
        kept = self._lab.keep_logs()
        for path in self.site.directory.glob("*.jsonl"):
            shutil.copy(path, kept)
        (kept / "halts.txt").write_text("".join(f"{halt}\n" for halt in self.halts))
        return kept
