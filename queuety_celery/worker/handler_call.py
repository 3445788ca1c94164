"""Calling a handler once, and saying how that ended."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec
from sqlalchemy import Connection

from .. import tracing
from ..engine.core import Engine
from ..engine.view import View
from ..errors import PermanentError, Refused, RetryAfter, StepTimeout, describe, members_of, message_of
from ..failure import Doubt, Failure, FailureKind
from ..handlers import annotations, backoff, calling, error_groups, timeouts
from ..handlers.registry import Handler, class_names
from ..privacy import Privacy
from ..store.tables.job import VISIT_JOBS, BranchJob, Job, SignalJob, StepJob
from ..store.tables.run import Run
from ..values import codec
from ..values.checks import MAX_SECONDS
from ..values.formats import Damaged
from ..values.records import Mismatch
from ..values.state import LazyState
from . import faults, results
from .backlog import through_outage
from .context import JobContext
from .delivery import Delivery
from .faults import Fault
from .job_kinds import Arguments, Refusal
from .leases import Lease
from .results import Failed, NotStarted, Result, Returned, Unacceptable
from .shared_transaction import SharedTransaction

T = TypeVar("T")


class HandlerCaller:
    """Calls handlers under one lease: a job's, or those of a batch's items."""

    def __init__(self, engine: Engine, lease: Lease, delivery: Delivery) -> None:
        self._engine = engine
        self._is_in_handler = False
        self.lease = lease
        self.delivery = delivery
        self.duration: float | None = None
        """Of the last call."""
        self.has_returned = False
        self._given: tuple[Any, tuple[Any, ...], str | None] = ({}, (), None)
        self.shared: SharedTransaction | None = None
        """Open from the return of a transactional handler until ``close``, for the commit of its result."""

    def close(self) -> None:
        """Undo whatever a transactional handler wrote and is not committed."""
        shared, self.shared = self.shared, None
        if shared:
            shared.close()

    def privacy(self, run: Run) -> Privacy:
        """For an error of the last call. It reads nothing, since the database may be what has failed."""
        state, extra, name = self._given
        values = [state.loaded() if isinstance(state, LazyState) else state, {name: extra[:1]}]
        # The handler may have taken values out of its own copy.
        with suppress(Damaged):
            values.append(
                {key: codec.decode(one) for key, one in run.entries.items() if isinstance(one, str)}
            )
        return Privacy(self._engine.context.settings, values)

    def read(self, work: Callable[[Connection], T], /) -> T:
        """Once the handler is running, sitting out a short outage is better than starting it again."""
        patience = self._engine.context.settings.lease_seconds if self._is_in_handler else 0
        return through_outage(partial(self._engine.database.run_autocommit, work), patience)

    def call(self, view: View, job: Job, handler: Handler, arguments: Arguments) -> Result:
        state, extra, method = arguments
        if job.options and job.options.time_limit:
            handler = replace(handler, timeout=job.options.time_limit)
        self._given = (
            state,
            extra,
            getattr(view.step, "items_key", None) if isinstance(job, BranchJob) else job.step,
        )
        if isinstance(job, StepJob) and view.step.may_stream and handler.is_streaming_class:
            method = "stream"
        try:
            if any(classes := annotations.classes(handler.target, method)):
                state, extra = annotations.convert(*classes, state, extra)
        except Mismatch as problem:
            failure = Failure(FailureKind.INVALID_STATE, f"in {handler.name}, {problem}.")
            raise Unacceptable(failure) from problem.__cause__
        self.shared = self._begin() if handler.transactional else None
        context = JobContext(
            self._engine, view, job, self.lease, self.shared.db if self.shared else None, self.delivery
        )
        chain = (
            tracing.middleware(lambda error: self.privacy(view.run).exception(error))
            + view.context.registry.middleware
        )
        untimed = partial(calling.call, handler, method, state, extra, context, chain)
        call = partial(self._timed, handler, context, untimed)
        started, self._is_in_handler = time.monotonic(), True
        try:
            with self.shared.guarded() if self.shared else nullcontext():
                try:
                    value = self.delivery.call(handler, call)
                    if isinstance(job, StepJob) and view.step.asks_yes_or_no:
                        value = bool(value)
                finally:
                    self.duration, self._is_in_handler = round(time.monotonic() - started, 6), False
        except BaseException as error:
            has_committed = self.shared is not None and self.shared.has_ended_early
            self.close()
            if (checkpoint := context.checkpoint_in_use) and checkpoint.stopped_because:
                return results.stopped(checkpoint.stopped_because, self.duration)
            result = self._raised(view, job, handler, error)
            if has_committed and isinstance(result, Failed):
                result.doubt = Doubt.COMMITTED
            if checkpoint and checkpoint.is_saved and isinstance(result, Failed | results.Interrupted):
                result.doubt = result.doubt or Doubt.CHECKPOINTED
            return result
        if (checkpoint := context.checkpoint_in_use) and checkpoint.stopped_because:
            return results.stopped(checkpoint.stopped_because, self.duration)  # it has caught the exception
        if context.has_seen_cancelled and (self.shared or isinstance(job, SignalJob)):
            self.close()  # what it did may be incomplete, and can still be taken back whole
            return NotStarted()
        self.has_returned = True
        return Returned(value, self.duration, context.has_seen_cancelled)

    def _begin(self) -> SharedTransaction:
        engine = self._engine
        return (engine.begin_step and engine.begin_step()) or SharedTransaction(engine.database)

    def _timed(self, handler: Handler, context: JobContext, call: Callable[[], Any]) -> Any:
        pid = os.getpid()
        if handler.timeout:
            self.lease.start_timeout(handler.timeout)
        try:
            value = call()
            if os.getpid() != pid:
                raise SystemExit
            if handler.timeout and context.has_seen_timeout:
                raise timeouts.timed_out(handler.timeout)  # it gave up, so its result does not count
            return value
        except BaseException as error:
            if os.getpid() != pid:
                _end_forked_child(error)
            raise
        finally:
            if handler.timeout:
                self.lease.start_timeout(None)

    def _raised(self, view: View, job: Job, handler: Handler, error: BaseException) -> Result:
        if not isinstance(error, Exception) and self.delivery.ends_the_process(error):
            raise error
        if unreadable := faults.unreadable_behind(error):  # a branch reads its state as it goes
            raise unreadable
        if isinstance(error, calling.NotInThisProcess):
            return results.HandlerMissing()
        of_task = error if isinstance(error, calling.AttemptFailed) else None
        raised = of_task.error if of_task else error
        cause = error_groups.agreed(raised)
        if isinstance(job, SignalJob) and isinstance(cause, Refused):
            shown = self.privacy(view.run).redacted(describe(cause))
            return Returned(Refusal(message_of(cause), shown), self.duration)
        fault = faults.of_handler_error(cause, job, view.now, transactional=handler.transactional)
        if fault is Fault.ENVIRONMENT:
            if behind := faults.database_error_behind(cause):
                self._engine.database.reconnect_after(behind)
            result = results.interrupted(job, cause, view.now)
            result.job.conflicts += faults.is_conflict(cause)
            is_undoable = isinstance(job, VISIT_JOBS) and view.step.compensation is not None
            result.must_be_noted = (is_undoable or isinstance(job, SignalJob)) and not handler.transactional
            return result
        has_attempts = job.attempt < (handler.max_attempts or view.definition.plan.max_attempts)
        has_attempts |= bool(of_task and handler.retries_itself)
        is_free = isinstance(cause, RetryAfter) and not cause.use_attempt
        is_final = all(isinstance(one, handler.no_retry_on) for one in members_of(cause) or [cause])
        goes_on = is_free or (has_attempts and not is_final)
        # No error route catches a time-out by its class, because the step's effect may have happened.
        failure = Failure.of(cause, raised=() if isinstance(cause, StepTimeout) else class_names(type(cause)))
        if of_task and of_task.details:
            failure = msgspec.structs.replace(failure, details=of_task.details)
        pause = _pause_after(cause if error is raised else error, handler, job.attempt) if goes_on else None
        failed = results.failed(job, cause, failure, pause, self.duration, self.privacy(view.run))
        doubt = Doubt.OUTPUT_REFUSED if of_task and of_task.has_returned else faults.doubt_after(raised)
        failed.doubt = None if handler.transactional else doubt
        failed.is_permanent = is_final or isinstance(cause, PermanentError)
        if of_task:
            failed.options, failed.arguments = of_task.options, of_task.arguments
        return failed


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


def _pause_after(error: BaseException, handler: Handler, attempt: int) -> float | None:
    if isinstance(error, calling.AttemptFailed):
        return error.retry_in
    if isinstance(error, RetryAfter):
        return min(error.seconds, MAX_SECONDS)
    return None if isinstance(error, PermanentError) else backoff.seconds_after(handler.backoff, attempt)
