"""The kit plays the relay and the worker, one job at a time, on a clock that it can move."""

import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import func, select
from typing_extensions import Self

from ..builder import WorkflowBuilder
from ..builder.base import Payload
from ..client import Queuety
from ..client.base import EVERY_RUN
from ..engine.core import Engine
from ..engine.transaction import Transaction
from ..engine.view import Context
from ..errors import DefinitionError, PermanentError, QueuetyError, describe
from ..handlers.calling import AttemptFailed
from ..handlers.registry import Handler, HandlerRef
from ..maintenance import due_ticks, limits, stalled_slots
from ..model import WorkflowState
from ..settings import Settings
from ..store.db.database import Database
from ..store.queries import allowances, jobs
from ..store.tables import schema
from ..store.tables.job import BRANCH_JOBS, Job, JobStatus, WakeJob
from ..transport.runtime import code_base
from ..values import checks
from ..values.clock import Clock, micros, system_clock, to_datetime
from ..worker.delivery import Delivery
from ..worker.executor import Executor
from .stand_ins import StandIns

T = TypeVar("T")

_MOST_JOBS = 100_000
_PENDING = select(*jobs.JOB_COLUMNS).where(jobs.has_status(JobStatus.PENDING))
_NEXT_TICK = select(func.min(schema.schedules.c.check_at))
_FIRST_PENDING = _PENDING.order_by(schema.jobs.c.check_at).limit(1)


class _NoBroker:
    """Never ready, so every job stays in the outbox for the kit to find."""

    def ready(self) -> bool:
        return False

    def send(self, jobs: list[Job], clock: Clock) -> None: ...

    def send_near_timers(self) -> None: ...


class _KitEngine(Engine):
    drain: Callable[[], int]

    def write(self, work: Callable[[Transaction], T], *, connection: Any = None, **options: Any) -> T:
        # The code under test passes connections to its own database, which is not the kit's.
        bind = getattr(connection, "bind", connection)  # a Session's
        is_ours = getattr(getattr(bind, "engine", None), "url", None) == self.database.url
        return super().write(work, connection=connection if is_ours else None, **options)

    def wait(self, seconds: float) -> None:
        if not self.drain():
            time.sleep(seconds)


class WorkflowKit:
    """While it is entered, ``queuety`` stores its runs in the kit, and nothing runs until you say so."""

    def __init__(self, queuety: Queuety, *, max_steps: int = 10_000) -> None:
        """A call raises once it has taken one run through ``max_steps`` steps and attempts."""
        self.queuety = queuety
        self.max_steps = max_steps
        self._skipped = 0
        self._stand_ins = StandIns(queuety._registry)
        self._exit = ExitStack()
        self._entered = False

    def __enter__(self) -> Self:
        folder = self._exit.enter_context(tempfile.TemporaryDirectory(prefix="queuety-kit-"))
        self.url = f"sqlite:///{Path(folder) / 'workflows.db'}"
        self._database = Database(self.url, stall_seconds=60, clock=self._now)
        self._exit.callback(self._database.close)
        with self._database.pools.transactions.begin() as db:
            schema.create_all(db)
            if framework := self.queuety._framework:
                framework.fill_kit(self.queuety, db)
        theirs = Settings.read(self.queuety.app.conf.get)
        kept = ("failure_handler", "redactor", "key_retention", "retention")
        settings = Settings(**{name: getattr(theirs, name) for name in kept})
        engine = _KitEngine(
            Context(settings, self._stand_ins, self._database, code_base(self.queuety.app)), _NoBroker()
        )
        self.queuety._adopt(engine)
        engine.drain = self.drain
        self._executor = Executor(engine)
        self._exit.callback(setattr, self.queuety, "_test_engine", self.queuety._test_engine)
        self.queuety._test_engine = engine
        self._entered = True
        self.queuety._declared.apply(engine)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered = False
        self._exit.close()
        if self._stand_ins.unused and exception[0] is None:
            names = ", ".join(sorted(self._stand_ins.unused))
            warnings.warn(f"The test replaced or failed handlers that never ran: {names}.", stacklevel=2)

    def _require_entered(self) -> None:
        if not self._entered:
            raise QueuetyError("This kit is not open. Use it inside `with WorkflowKit(queuety) as kit:`.")

    def _now(self) -> int:
        return system_clock() + self._skipped

    @property
    def now(self) -> datetime:
        """The workflows' clock. ``time.time()`` in a handler is not moved."""
        return to_datetime(self._now())

    def drain(self) -> int:
        """Run every job that is due, and those that they queue. Returns how many ran."""
        return self._run_until(self._now)

    def skip(self, seconds: checks.Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0) -> int:
        """Let this much time pass, running each job at the moment when it comes due."""
        length = micros(checks.duration("skip", seconds, minutes, hours, days))
        ran = self.drain()
        skipped = self._skipped + length
        ran += self._run_until(lambda: system_clock() + skipped)
        self._skipped = skipped
        if retention := self.queuety._own_engine.context.settings.retention:
            self.queuety.purge(retention)
        return ran

    def finish(self, workflow_id: int) -> WorkflowState:
        """Skip from timer to timer until the run is over, or only a signal could move it.

        Schedules start no runs meanwhile, since there would be no end to their timers.
        """
        self._run_until(
            lambda: self._now() if self.queuety._own_engine.view(workflow_id).run.is_over else 2**63,
            with_ticks=False,
        )
        return self.queuety.workflow_status(workflow_id)

    def run(self, workflow: WorkflowBuilder, payload: Payload = None) -> WorkflowState:
        """Dispatch, then ``finish``."""
        self._require_entered()  # or the run would go to the real database
        return self.finish(workflow._through(self.queuety).dispatch(payload))

    def call(self, handler: HandlerRef, state: Payload = None) -> Any:
        """Run one attempt at a handler, with a ``step_context()``. Returns or raises as it does."""
        self._require_entered()
        name = self.queuety._registry.name_of(handler)
        if self._stand_ins.get(name) is None:
            raise DefinitionError(f"No handler is named {name!r}. Import the module that registers it.")
        outcome: Future[Any] = Future()

        def keep_outcome(call: Callable[[], Any]) -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error.error if isinstance(error, AttemptFailed) else error)
                raise PermanentError(describe(error)) from error

        with self._stand_ins.without_limits(name):
            run_id = self.queuety.workflow("call").then(name, name.rpartition(".")[2]).dispatch(state)
            ((job, _),) = self._database.run(lambda db: jobs.sample(db, run_id, 1))
            self._execute(job, keep_outcome)
        return outcome.result(timeout=0)

    def replace(self, handler: HandlerRef, stand_in: Callable[..., Any]) -> None:
        """Run ``stand_in`` in the handler's place, with its options. A canvas's task can be replaced too."""
        self._stand_ins.replace(handler, stand_in)

    def fail(self, handler: HandlerRef, error: Exception | None = None, *, times: int | None = None) -> None:
        """Make the handler raise instead of running: always, or on its next ``times`` attempts."""
        if error is not None and not isinstance(error, Exception):
            raise checks.wrong("error", 'an exception, such as ValueError("declined")', error)
        times = None if times is None else checks.count("times", times, minimum=0)
        self._stand_ins.fail(handler, error or RuntimeError("failed by the test kit"), times)

    def _run_until(self, limit: Callable[[], int], *, with_ticks: bool = True) -> int:
        self._require_entered()
        steps: Counter[int] = Counter()
        for ran in range(_MOST_JOBS):
            self.queuety._engine_apart(EVERY_RUN)  # a worker would not see what is not committed
            job = self._next_job(limit, with_ticks)
            if job is None or job.check_at > limit():
                return ran
            self._skipped += max(job.check_at - self._now(), 0)
            # Branches and other runs' endings come in numbers that the workflow's input bounds.
            is_bounded = isinstance(job, BRANCH_JOBS) or (isinstance(job, WakeJob) and not job.visit)
            steps[job.run_id] += not is_bounded
            if steps[job.run_id] > self.max_steps:
                raise QueuetyError(
                    f"Workflow {job.run_id} has taken {self.max_steps:,} steps and goes on, now at "
                    f"{job.label}. If its loop is meant to be endless, use dispatch() and "
                    "kit.skip(). If it is only long, raise kit.max_steps."
                )
            self._execute(job)
        raise QueuetyError(f"{_MOST_JOBS:,} jobs have run and more keep coming. Does a loop never end?")

    def _next_job(self, limit: Callable[[], int], with_ticks: bool) -> Job | None:
        """Time passes to whatever a rate releases, or a schedule starts, before it."""
        while True:
            engine = self.queuety._own_engine
            rows, tick_at = self._database.run(
                lambda db: (db.execute(_FIRST_PENDING).all(), db.scalar(_NEXT_TICK))
            )
            job, duties = (
                next(map(jobs.to_job, rows), None),
                list[tuple[int, Callable[[Engine, int], object]]](),
            )
            if self.queuety._registry.limits:
                if (job is None or job.check_at > self._now()) and stalled_slots.look(engine)[0]:
                    continue
                if (release_at := self._database.run(allowances.next_release)) is not None:
                    duties.append((release_at, limits.release_due))
            if with_ticks and tick_at is not None:
                duties.append((tick_at, partial(due_ticks.start, pause=micros(86400))))
            due_at, duty = min(duties, key=lambda one: one[0], default=(0, None))
            if duty is None or due_at > limit() or (job and job.check_at < due_at):
                return job
            self._skipped += max(due_at - self._now(), 0)
            duty(engine, self._now())

    def _execute(self, job: Job, around: Callable[[Callable[[], Any]], Any] = lambda call: call()) -> None:
        def call_handler(handler: Handler, call: Callable[[], Any]) -> Any:
            self._stand_ins.unused.discard(handler.name)
            return around(call)

        # One handler at a time, so that the kit keeps the count of steps and the order of jobs.
        delivery = Delivery(job.run_id, job.id, job.next_task_id, "test-kit", call_handler)
        delivery.may_go_on = lambda: False
        self._executor.execute(delivery)
