"""One attempt at a claimed job: decide whether it may start, run its handler, and say how it ended."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection

from ...errors import PermanentError, QueuetyError, RetryAfter, StepTimeout, WorkflowNotFound
from ...handlers import backoff, calling
from ...handlers.registry import Handler, class_names
from ...model import WorkflowStatus
from ...steps.outcomes import Fail
from ...store.tables.job_details import PAUSED_JOBS, JobKind
from ...store.tables.records import Job, Run
from ...values.checks import MAX_SECONDS
from ...values.clock import Clock
from ...values.formats import NewerFormat
from ..core import Engine
from ..flow import deadline
from ..flow.fanout import ChordPart
from ..transaction import needs
from ..transaction.change import Change, LeaseLost
from ..transaction.view import View
from . import faults, record, shared_transaction
from .backlog import through_outage
from .context import JobContext
from .faults import Fault
from .leases import LeaseKeeper
from .recording import DISCARDED, Ending, Recorder, TaskResult
from .shared_transaction import SharedTransaction
from .work import WORK, Arguments, Refused

T = TypeVar("T")

# A job with no handler uses an attempt only by losing its worker.
_ATTEMPTS_WITHOUT_HANDLER = 5


@dataclass(frozen=True)
class Surroundings:
    """What the process that runs a handler has to say about it."""

    call: Callable[[Handler, Callable[[], Any]], Any] = lambda handler, call: call()
    ends_the_process: Callable[[BaseException], bool] = faults.ends_the_process


class _Unwanted(Exception):
    """The run has no use for the result, so the handler's writes must not commit."""


class Attempt:
    def __init__(
        self,
        engine: Engine,
        keeper: LeaseKeeper,
        recorder: Recorder,
        run: Run,
        clock: Clock,
        surroundings: Surroundings,
    ) -> None:
        self._engine = engine
        self._keeper = keeper
        self._recorder = recorder
        self._run = run
        self._clock = clock
        self._surroundings = surroundings
        self._work = WORK[recorder.job.kind]
        self._in_handler = False

    def run(self) -> TaskResult:
        recorder = self._recorder
        try:
            try:
                ending = self._perform()
            except NewerFormat:
                raise
            except Exception as error:  # never the handler's own
                ending = recorder.after_engine_error(error)
            return recorder.record(ending)
        except BaseException as error:
            self._keeper.release(recorder.lease)
            if not isinstance(error, Exception):
                self._keeper.surrender(recorder.lease)
            raise

    def _perform(self) -> Ending:
        job, run, work = self._recorder.job, self._run, self._work
        held = run.status is WorkflowStatus.PAUSED or deadline.has_passed(run, self._clock.reading)
        if not work.is_wanted(run, job) or (held and job.kind in PAUSED_JOBS):
            return self._put_back
        view = View(self._engine.context, run, self._clock, self._read)
        if job.handler is None:
            if job.attempt > _ATTEMPTS_WITHOUT_HANDLER:
                return self._out_of_attempts
            return self._succeeded(view, None) if self._recorder.count_claim() else self._put_back
        handler = self._engine.context.registry.get(job.handler)
        if handler is None:
            return self._lacks_handler
        if handler.queue and handler.queue != job.queue:
            return self._put_back  # queued by a process that did not know the handler's queue
        if job.attempt > _max_attempts(view, handler):
            return self._out_of_attempts
        if not _has_slots(view, job, handler):
            return self._put_back
        arguments = work.arguments(view, job)
        if not self._recorder.count_claim():
            return self._put_back
        if handler.transactional:
            return self._call_in_transaction(view, handler, arguments)
        try:
            value = self._invoke(view, handler, arguments, None)
        except BaseException as error:
            return self._raised(view, handler, error)
        return self._succeeded(view, value)

    def _invoke(self, view: View, handler: Handler, arguments: Arguments, shared: Connection | None) -> Any:
        lease = self._recorder.lease
        context = JobContext(self._engine, view, lease, self._keeper, shared)
        started = time.monotonic()

        def call() -> Any:
            pid = os.getpid()
            self._keeper.time(lease, handler.timeout)
            try:
                value = calling.call(handler, *arguments, context)
                if os.getpid() != pid:
                    raise SystemExit
                return value
            except BaseException as error:
                if os.getpid() != pid:
                    _end_forked_child(error)
                raise
            finally:
                self._keeper.time(lease, None)

        self._in_handler = True
        try:
            value = self._surroundings.call(handler, call)
            return view.step.returned(value) if self._recorder.job.kind is JobKind.STEP else value
        finally:
            self._in_handler = False
            self._recorder.facts["duration"] = round(time.monotonic() - started, 6)

    def _call_in_transaction(self, view: View, handler: Handler, arguments: Arguments) -> Ending:
        """Leaving without the commit undoes the handler's writes, so it can always start again."""
        with shared_transaction.connect(self._engine.database) as shared:
            try:
                with shared_transaction.guarded(shared.db):
                    value = self._invoke(view, handler, arguments, shared.db)
            except BaseException as error:
                return self._raised(view, handler, error)
            try:
                result = self._commit_success(self._work.accept(view, self._recorder.job, value), shared)
            except _Unwanted:
                return self._succeeded(view, value)  # only to be dropped
            except (LeaseLost, WorkflowNotFound):
                result = DISCARDED
        return lambda: result

    def _succeeded(self, view: View, value: Any) -> Ending:
        accepted = cache(lambda: self._work.accept(view, self._recorder.job, value))
        return lambda: self._commit_success(accepted())

    def _commit_success(self, accepted: Any, shared: SharedTransaction | None = None) -> TaskResult:
        recorder = self._recorder

        def write(change: Change) -> ChordPart | None:
            if shared and not self._work.is_current(change.run, recorder.job):
                raise _Unwanted
            return record.success(change, recorder.job, accepted, recorder.facts)

        return TaskResult("done", chord_part=recorder.commit(write, shared))

    def _raised(self, view: View, handler: Handler, error: BaseException) -> Ending:
        if not isinstance(error, Exception) and self._surroundings.ends_the_process(error):
            raise error
        job, transactional = self._recorder.job, handler.transactional
        cause = error.error if isinstance(error, calling.AttemptFailed) else error
        if (
            faults.of_handler_error(cause, job.details, view.now, transactional=transactional)
            is Fault.ENVIRONMENT
        ):
            if behind := faults.database_error_behind(cause):
                self._engine.database.reconnect_after(behind)
            return self._recorder.given_back(cause, is_conflict=faults.is_conflict(cause))
        if isinstance(cause, RetryAfter) and not cause.use_attempt:
            goes_on = True
        else:
            goes_on = job.attempt < _max_attempts(view, handler) and not isinstance(
                cause, handler.no_retry_on
            )
        pause = _pause_after(error, handler, job.attempt) if goes_on else None
        return self._recorder.failed(
            cause, pause, raised=() if isinstance(cause, StepTimeout) else class_names(type(cause))
        )

    def _put_back(self) -> TaskResult:
        self._recorder.commit(lambda change: record.put_back(change, self._recorder.job))
        return TaskResult("not started")

    def _lacks_handler(self) -> TaskResult:
        job = self._recorder.job
        error = record.missing_handler_error(str(job.handler))
        retry = self._recorder.commit(lambda change: record.missing_handler(change, job, error))
        return TaskResult("not started", QueuetyError(error), retry)

    def _out_of_attempts(self) -> TaskResult:
        """The last attempt died with its worker, so nobody was there to say that it was the last."""
        job = self._recorder.job
        error = job.details.error or "WorkerLost: the job is out of attempts"
        if job.handler is None:
            error += f". That was the last of {_ATTEMPTS_WITHOUT_HANDLER} tries at {job.details.label}"
        part = self._recorder.commit(lambda change: record.give_up(change, job, Fail(error)))
        return TaskResult("failed", QueuetyError(error), chord_part=part)

    def _read(self, work: Callable[[Connection], T], /) -> T:
        """Once the handler is running, sitting out a short outage is better than starting it again."""
        patience = self._engine.context.settings.lease_seconds if self._in_handler else 0
        return through_outage(lambda: self._engine.database.run_autocommit(work), patience)


def _end_forked_child(error: BaseException) -> NoReturn:
    """The claim, the connections and the task are the parent's, so no clean-up above the handler may run."""
    code = error.code if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code or 0 if isinstance(code, int | None) else 1)


def _has_slots(view: View, job: Job, handler: Handler) -> bool:
    """It lacks them after a back-off, or if it was queued by a caller or by a process with other code."""
    held = job.details.ticket.allowances if job.details.ticket else {}
    if all(limit.name in held for limit in handler.limits):
        return True
    if isinstance(problem := needs.of_job(view, job), Fail):
        raise Refused(problem.error, problem.undo)
    return False


def _max_attempts(view: View, handler: Handler) -> int:
    return handler.max_attempts or view.definition.plan.max_attempts


def _pause_after(error: BaseException, handler: Handler, attempt: int) -> float | None:
    if isinstance(error, calling.AttemptFailed):
        return error.retry_in
    if isinstance(error, RetryAfter):
        return min(error.seconds, MAX_SECONDS)
    return None if isinstance(error, PermanentError) else backoff.seconds_after(handler.backoff, attempt)
