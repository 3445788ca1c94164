"""The real engine, relay and recovery in one thread, on SQLite and kombu's in-memory broker.

The caller decides everything else: which message arrives when, how far the clock jumps, and who dies.
A handler is a greenlet that stops at its side effect, so anything can happen while it is in flight.
Playing the broker and the workers takes the engine's own parts, and the other drivers get them from here.
"""

import itertools
import math
import tempfile
import threading
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import greenlet
from celery import Celery
from sqlalchemy import select

from queuety_celery import Queuety
from queuety_celery.engine.core import Engine
from queuety_celery.engine.view import Context
from queuety_celery.maintenance.expired_leases import LeaseRecovery
from queuety_celery.settings import Settings
from queuety_celery.store.db.database import Database
from queuety_celery.store.queries import outbox
from queuety_celery.store.tables import schema
from queuety_celery.transport import probes
from queuety_celery.transport.loop import RelayLoop
from queuety_celery.transport.messages import JOB_TASK
from queuety_celery.transport.relay import Relay
from queuety_celery.values.clock import micros, system_clock
from queuety_celery.worker.delivery import Delivery
from queuety_celery.worker.executor import Executor
from tests.proof import internals, limit_invariants, money, workload
from tests.proof.history import ENDED
from tests.proof.invariants import Evidence

LEASE_SECONDS = 600
# Reads commit too. So many crash points reach past the last write of a task, and of a relay's pass.
TASK_CRASH_POINTS, RELAY_CRASH_POINTS = 6, 24
_queue_numbers, _worker_numbers = itertools.count(), itertools.count()
_delivery = ContextVar("delivery")


class Crash(BaseException):
    pass


class Life(threading.local):
    """Each thread stands for a process of its own."""

    points_left = None
    dead = False


class MortalDatabase(Database):
    """Its process can be made to die just before or just after any commit. A dead one does nothing more."""

    def __init__(self, url, clock):
        super().__init__(url, 60, clock)
        self.life = Life()
        for pool in {self.pools.transactions, self.pools.long_work}:
            self._add_crash_points(pool.dialect)

    def _add_crash_points(self, dialect):
        commit = dialect.do_commit

        def mortal_commit(connection):
            self.crash_point()
            commit(connection)
            self.crash_point()

        dialect.do_commit = mortal_commit

    def crash_point(self):
        if self.life.points_left is not None:
            self.life.dead |= self.life.points_left == 0
            self.life.points_left -= 1
        self.require_life()

    def require_life(self):
        if self.life.dead:
            raise Crash

    def run(self, work):
        self.require_life()
        return super().run(work)

    def run_autocommit(self, work, **options):
        """Its statements commit by themselves, so the dialect sees no commit."""
        self.crash_point()
        result = super().run_autocommit(work, **options)
        self.crash_point()
        return result


class MortalRelay(Relay):
    def send(self, jobs, clock):
        self._database.require_life()
        super().send(jobs, clock)


@dataclass(frozen=True)
class Message:
    task: str
    args: list
    task_id: str


class World(workload.Outside):
    only_worker = None
    """Set it, and a worker of that name takes every message."""

    def __init__(self, url=None, **settings):
        settings = Settings(**{"lease_seconds": LEASE_SECONDS, **settings})
        self._folder = tempfile.TemporaryDirectory(prefix="queuety-world-")
        self._skipped = self._set_back = 0
        self.messages, self.in_flight, self.effects, self.mended = [], [], [], set()
        self.calls, self.excesses, self.account = [], [], []
        app = Celery("world", broker="memory://", set_as_current=False)
        app.conf.task_default_queue = f"world{next(_queue_numbers)}"
        self.queuety = Queuety(app)
        workload.register(self.queuety, self)
        money.register(self.queuety, self)
        self.database = MortalDatabase(url or f"sqlite:///{Path(self._folder.name) / 'world.db'}", self._now)
        with self.database.pools.transactions.begin() as db:
            schema.create_all(db)
            workload.payments.create(db)
        self._relay = MortalRelay(app, self.database, settings)
        engine = Engine(Context(settings, self.queuety._registry, self.database), self._relay)
        self.queuety._test_engine = engine
        self._executor = Executor(engine)
        self._connection = app.connection_for_read()
        self._queue = self._relay.host.queue("").bind(self._connection.default_channel)
        self._queue.declare()

    def close(self):
        while self.in_flight:
            self.kill(self.in_flight[0])
        self._connection.release()
        self._relay.publisher.close()
        self.database.close()
        self._folder.cleanup()

    def _now(self):
        return system_clock() + self._skipped

    def jump(self, seconds):
        self._skipped += micros(seconds)
        self._set_back += max(-micros(seconds), 0)

    def seconds_to_next_timer(self):
        checks = self.database.run(outbox.next_checks)
        moments = [
            moment
            for moment in (checks.pending, checks.sent, checks.running, checks.allowance)
            if moment is not None
        ]
        return (min(moments) - checks.clock.reading) / 1e6 if moments else None

    def open_runs(self):
        """The id, status and parent of each run that has jobs, has not ended or may be retried."""
        runs = schema.runs.c
        query = select(runs.id, runs.status, runs.parent_id).where(
            runs.status.not_in(ENDED)
            | (runs.compensation == "running")
            | (runs.status == "failed") & runs.compensation.is_(None)
            | runs.id.in_(select(schema.jobs.c.run_id))
        )
        return self.database.run(lambda db: db.execute(query).all())

    def expire_leases(self, run_id):
        jobs = schema.jobs.c
        expire = schema.jobs.update().where(jobs.run_id == run_id, jobs.status == "running")
        self.database.run(lambda db: db.execute(expire.values(check_at=0)))

    def evidence(self, expected_states, halts=None):
        return Evidence(self.queuety, self.effects, self.calls, expected_states, halts)

    def now(self):
        return self._now() / 1e6

    def task(self):
        return _delivery.get().task_id, _delivery.get().worker

    def moment_of_claim(self):
        return internals.moment_of_claim() + self._set_back / 1e6

    def happen(self, effect):
        self.effects.append(effect)
        if effect.action != "pay":  # it holds SQLite's only write lock
            greenlet.getcurrent().parent.switch()

    def post(self, entry):
        self.account.append(entry)
        greenlet.getcurrent().parent.switch()

    def post_by_hand(self, entry):
        self.account.append(entry)

    def has_charged(self, run_id, step):
        return any((entry.run_id, entry.step) == (run_id, step) for entry in self.account)

    def note(self, call):
        self.calls.append(call)
        if call.stage == "entered" and call.handler in workload.LIMITS:
            self.excesses += self.database.run(limit_invariants.leases_over_a_limit)

    def is_broken(self, run_id):
        return run_id not in self.mended

    @contextmanager
    def process(self, crash_at=None):
        """Whatever runs inside dies at its crash point with this number."""
        self.database.life.points_left = crash_at
        try:
            with suppress(Crash):
                yield
        finally:
            self.database.life.points_left, self.database.life.dead = None, False
            self._collect_messages()

    def _collect_messages(self):
        while message := self._queue.get(no_ack=True):
            self.messages.append(Message(message.headers["task"], message.payload[0], message.headers["id"]))

    def relay_pass(self, crash_at=None):
        engine = self.queuety._engine
        with self.process(crash_at):
            loop = RelayLoop(engine, self._relay, LeaseRecovery(engine, second_look_seconds=0))
            loop._audit_at = math.inf  # it would mend a leak before the invariants saw it
            loop.one_pass()

    def deliver(self, message, crash_at=None):
        """Run a worker's task until its handler is in flight, or to its end."""
        worker = greenlet.greenlet(lambda: self._task(message))
        self.in_flight.append(worker)
        self.proceed(worker, crash_at)

    def proceed(self, worker, crash_at=None):
        with self.process(crash_at):
            worker.switch()
        if worker.dead:
            self.in_flight.remove(worker)

    def kill(self, worker):
        self.in_flight.remove(worker)
        with self.process():
            self.database.life.dead = True
            worker.throw(Crash)

    def _task(self, message):
        if message.task != JOB_TASK:
            probes.arrived(self.database, *message.args)
            return
        run_id, job_id = message.args
        # A worker of its own, so that the timeline tells two deliveries of one message apart.
        worker = self.only_worker or f"worker {next(_worker_numbers)}"
        _delivery.set(Delivery(run_id, job_id, message.task_id, worker))
        self._executor.execute(_delivery.get())
