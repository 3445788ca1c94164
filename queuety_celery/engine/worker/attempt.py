"""One attempt at a claimed job: decide whether it may start, run its handler, and record how it ended."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from ... import log_context
from ...errors import (
    DatabaseUnavailable,
    InvalidPayload,
    PermanentError,
    QueuetyError,
    RetryAfter,
    WorkflowNotFound,
    describe,
)
from ...handlers import backoff, calling
from ...handlers.registry import Handler
from ...model import WorkflowStatus
from ...store.db.database import DatabaseBusy, is_contention
from ...store.tables.job_details import STEP_JOBS
from ...store.tables.records import Job, Run
from ...values.checks import MAX_SECONDS
from ...values.clock import Clock
from ..core import Engine
from ..flow import deadline
from ..flow.fanout import ChordPart
from ..transaction.change import Change, LeaseLost, Outdated, Transaction
from ..transaction.view import View
from . import record, shared_transaction
from .backlog import OutageBacklog, through_outage
from .context import JobContext
from .leases import LeaseKeeper
from .shared_transaction import SharedTransaction, TransactionLost
from .work import WORK, Arguments, Refused

log = log_context.get_logger(__name__)

T = TypeVar("T")

_TRACEBACK_CHARACTERS = 20_000


@dataclass(frozen=True)
class TaskResult:
    """How the Celery task should end."""

    summary: str
    error: Exception | None = None
    retry: bool = False
    chord_part: ChordPart | None = None
    joined_chord: str | None = None


_DISCARDED = TaskResult("discarded: this worker no longer holds the job")

Ending = Callable[[], TaskResult]
"""Records the attempt. It can be called again if the database was away."""


class _Unwanted(Exception):
    """The run has no use for the result, so the handler's writes must not commit."""


def missing_handler_error(name: str) -> str:
    return (
        f"DefinitionError: no worker that took this job has the handler {name!r}. Register it with "
        "@queuety.handler in a module that the workers import, and restart them."
    )


class Attempt:
    def __init__(
        self, engine: Engine, keeper: LeaseKeeper, backlog: OutageBacklog, job: Job, run: Run, clock: Clock
    ) -> None:
        self._engine = engine
        self._keeper = keeper
        self._backlog = backlog
        self._job = job
        self._run = run
        self._clock = clock
        self._work = WORK[job.kind]
        self._trust_run = not self._work.shares_run
        self._in_handler = False
        self._facts: dict[str, Any] = {"attempt": job.attempt, "task_id": job.task_id, "worker": job.worker}
        self._lease = keeper.hold(job)

    def run(self) -> TaskResult:
        try:
            try:
                ending = self._perform()
            except DatabaseUnavailable:
                ending = self._put_back  # the handler had not started: its own errors never get here
            return self._record(ending)
        except BaseException as error:
            self._keeper.release(self._lease)
            if not isinstance(error, Exception):
                self._keeper.surrender(self._lease)
            raise

    def _record(self, ending: Ending) -> TaskResult:
        def end() -> TaskResult:
            outage = False
            try:
                return ending()
            except (LeaseLost, WorkflowNotFound):
                return _DISCARDED
            except DatabaseUnavailable:
                outage = True
                raise
            finally:
                if not outage:
                    self._keeper.release(self._lease)

        while True:
            try:
                return end()
            except DatabaseBusy:
                continue
            except DatabaseUnavailable as error:
                log.warning(
                    "Workflow %s waits to record a result. %s",
                    self._job.run_id,
                    error,
                    extra=log_context.about_job(self._job),
                )
                self._backlog.add(end, first=True)
                return TaskResult("finished; it will be recorded when the database is back")

    def _perform(self) -> Ending:
        job, run, work = self._job, self._run, self._work
        held = run.status is WorkflowStatus.PAUSED or deadline.has_passed(run, self._clock.reading)
        if not work.is_wanted(run, job) or (held and job.kind in STEP_JOBS):
            return self._put_back
        view = View(self._engine.context, run, self._clock, self._read)
        if job.handler is None:
            return self._succeeded(view, None)
        handler = self._engine.context.registry.get(job.handler)
        if handler is None:
            return self._lacks_handler
        if handler.queue and handler.queue != job.queue:
            return self._put_back  # queued by a process that did not know the handler's queue
        if job.attempt > _max_attempts(view, handler):
            return self._out_of_attempts
        return self._call(view, handler)

    def _call(self, view: View, handler: Handler) -> Ending:
        arguments = self._work.arguments(view, self._job)
        if handler.transactional:
            return self._call_in_transaction(view, handler, arguments)
        try:
            value = self._invoke(view, handler, arguments, None)
        except Exception as error:
            return self._failed(view, handler, error)
        return self._succeeded(view, value)

    def _invoke(self, view: View, handler: Handler, arguments: Arguments, shared: Connection | None) -> Any:
        context = JobContext(self._engine, view, self._lease, self._keeper, shared)
        started = time.monotonic()
        self._lease.time(handler.timeout)
        self._in_handler = True
        try:
            return calling.call(handler, *arguments, context)
        finally:
            self._lease.time(None)
            self._in_handler = False
            self._facts["duration"] = round(time.monotonic() - started, 6)

    def _call_in_transaction(self, view: View, handler: Handler, arguments: Arguments) -> Ending:
        """Leaving without the commit undoes the handler's writes, so it can always start again."""
        self._trust_run = False
        with shared_transaction.connect(self._engine.database) as shared:
            try:
                with shared_transaction.guarded(shared.db):
                    value = self._invoke(view, handler, arguments, shared.db)
            except Exception as error:
                deadlocked = isinstance(error, DBAPIError) and is_contention(error)
                return self._put_back if deadlocked else self._failed(view, handler, error)
            try:
                result = self._commit_success(self._work.accept(view, self._job, value), shared)
            except _Unwanted:
                return self._succeeded(view, value)  # only to be dropped
            except (InvalidPayload, Refused) as error:
                return self._failed(view, None, error)
            except (LeaseLost, WorkflowNotFound):
                result = _DISCARDED
            except TransactionLost:
                return self._put_back  # if the COMMIT worked after all, the fence stops this
        return lambda: result

    def _succeeded(self, view: View, value: Any) -> Ending:
        accepted: list[Any] = []

        def ending() -> TaskResult:
            try:
                if not accepted:
                    accepted.append(self._work.accept(view, self._job, value))
            except (InvalidPayload, Refused) as error:
                return self._failed(view, None, error)()
            return self._commit_success(accepted[0])

        return ending

    def _commit_success(self, accepted: Any, shared: SharedTransaction | None = None) -> TaskResult:
        def write(change: Change) -> ChordPart | None:
            if shared and not self._work.is_current(change.run, self._job):
                raise _Unwanted
            return record.success(change, self._job, accepted, self._facts)

        return TaskResult("done", chord_part=self._commit(write, shared))

    def _failed(self, view: View, handler: Handler | None, error: Exception) -> Ending:
        """Without a handler to try again, the failure is final."""
        has_attempts_left = handler is not None and self._job.attempt < _max_attempts(view, handler)
        retry_in = _pause_after(error, handler, self._job.attempt) if handler and has_attempts_left else None
        error = error.error if isinstance(error, calling.AttemptFailed) else error
        failure = record.Failure(
            str(error) if isinstance(error, Refused) else describe(error),
            retry_in,
            "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        )
        job = self._job
        log.warning(
            "Workflow %s, %s: attempt %s failed in task %s. %s",
            job.run_id,
            job.details.label,
            job.attempt,
            job.task_id,
            failure.error,
            extra=log_context.about_job(job),
        )

        def ending() -> TaskResult:
            part = self._commit(lambda change: record.failed_attempt(change, self._job, failure, self._facts))
            return TaskResult("failed", error, retry=retry_in is not None, chord_part=part)

        return ending

    def _put_back(self) -> TaskResult:
        self._commit(lambda change: record.put_back(change, self._job))
        return TaskResult("not started")

    def _lacks_handler(self) -> TaskResult:
        error = missing_handler_error(str(self._job.handler))
        retry = self._commit(lambda change: record.missing_handler(change, self._job, error))
        return TaskResult("not started", QueuetyError(error), retry)

    def _out_of_attempts(self) -> TaskResult:
        """The last attempt died with its worker, so nobody was there to say that it was the last."""
        error = self._job.details.error or "WorkerLost: the job is out of attempts"
        part = self._commit(lambda change: record.give_up(change, self._job, error))
        return TaskResult("failed", QueuetyError(error), chord_part=part)

    def _read(self, work: Callable[[Connection], T], /) -> T:
        """Once the handler is running, sitting out a short outage is better than starting it again."""
        patience = self._engine.context.settings.lease_seconds if self._in_handler else 0
        return through_outage(lambda: self._engine.database.run(work), patience)

    def _commit(self, write: Callable[[Change], Any], shared: SharedTransaction | None = None) -> Any:
        def in_transaction(tx: Transaction) -> Any:
            tx.on_worker = True
            if self._trust_run:
                self._trust_run = False
                return write(Change(tx, self._run, self._clock, locked=False))
            return write(tx.lock(self._job.run_id))

        try:
            return self._engine.write(in_transaction, transact=shared.commit_after if shared else None)
        except Outdated:
            return self._engine.write(in_transaction)


def _max_attempts(view: View, handler: Handler) -> int:
    return handler.max_attempts or view.definition.plan.max_attempts


def _pause_after(error: Exception, handler: Handler, attempt: int) -> float | None:
    if isinstance(error, calling.AttemptFailed):
        return error.retry_in
    if isinstance(error, RetryAfter):
        return min(error.seconds, MAX_SECONDS)
    return None if isinstance(error, PermanentError) else backoff.seconds_after(handler.backoff, attempt)
