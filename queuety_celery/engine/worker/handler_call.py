"""Running a handler once, and saying how that ended."""

import os
import sys
import time
import traceback
from typing import Any, NoReturn

from sqlalchemy import Connection

from ... import tracing
from ...errors import PermanentError, RetryAfter, StepTimeout, WorkflowNotFound
from ...handlers import annotations, backoff, calling
from ...handlers.registry import Handler, class_names
from ...store.tables.job_details import JobKind
from ...values.checks import MAX_SECONDS
from ...values.records import Mismatch
from ..core import Engine
from ..flow.fanout import ChordPart
from ..transaction.change import Change, LeaseLost
from ..transaction.view import View
from . import faults, record, shared_transaction
from .context import JobContext
from .delivery import Surroundings
from .endings import DISCARDED, Ending, Endings, TaskResult
from .faults import Fault
from .shared_transaction import SharedTransaction
from .work import WORK, Arguments, Refused


class _Unwanted(Exception):
    """The run has no use for the result, so the handler's writes must not commit."""


class HandlerCall:
    def __init__(self, engine: Engine, endings: Endings, surroundings: Surroundings) -> None:
        self._engine = engine
        self._endings = endings
        self._surroundings = surroundings
        self._work = WORK[endings.job.kind]

    def run(self, view: View, handler: Handler, arguments: Arguments) -> Ending:
        method, state, extra = arguments
        if self._endings.job.kind is JobKind.STEP and view.step.may_stream:
            method = calling.streaming_method(handler)
        try:
            arguments = (method, *annotations.convert(handler.target, method, state, extra))
        except Mismatch as problem:
            raise Refused(f"InvalidState: in {handler.name}, {problem}.") from problem.__cause__
        if handler.transactional:
            return self._call_in_transaction(view, handler, arguments)
        try:
            value = self._invoke(view, handler, arguments, None)
        except BaseException as error:
            return self._raised(view, handler, error)
        return self.succeeded(view, value)

    def _invoke(self, view: View, handler: Handler, arguments: Arguments, shared: Connection | None) -> Any:
        lease = self._endings.lease
        context = JobContext(self._engine, view, self._endings, shared)
        chain = tracing.middleware() + self._engine.context.registry.middleware
        started = time.monotonic()

        def call() -> Any:
            pid = os.getpid()
            self._endings.keeper.time(lease, handler.timeout)
            try:
                value = calling.call(handler, *arguments, context, chain)
                if os.getpid() != pid:
                    raise SystemExit
                return value
            except BaseException as error:
                if os.getpid() != pid:
                    _end_forked_child(error)
                raise
            finally:
                self._endings.keeper.time(lease, None)

        try:
            value = self._surroundings.call(handler, call)
            return view.step.returned(value) if self._endings.job.kind is JobKind.STEP else value
        finally:
            self._endings.facts["duration"] = round(time.monotonic() - started, 6)

    def _call_in_transaction(self, view: View, handler: Handler, arguments: Arguments) -> Ending:
        """Leaving without the commit undoes the handler's writes, so it can always start again."""
        with shared_transaction.connect(self._engine.database) as shared:
            try:
                with shared_transaction.guarded(shared.db):
                    value = self._invoke(view, handler, arguments, shared.db)
            except BaseException as error:
                return self._raised(view, handler, error)
            try:
                result = self._commit_success(self._work.accept(view, self._endings.job, value), shared)
            except _Unwanted:
                return self.succeeded(view, value)  # only to be dropped
            except (LeaseLost, WorkflowNotFound):
                result = DISCARDED
        return lambda: result

    def succeeded(self, view: View, value: Any) -> Ending:
        accepted: list[Any] = []

        def ending() -> TaskResult:
            if not accepted:
                accepted.append(self._work.accept(view, self._endings.job, value))
            return self._commit_success(accepted[0])

        return ending

    def _commit_success(self, accepted: Any, shared: SharedTransaction | None = None) -> TaskResult:
        endings = self._endings

        def write(change: Change) -> ChordPart | None:
            if shared and not self._work.is_current(change.run, endings.job):
                raise _Unwanted
            return record.success(change, endings.job, accepted, endings.facts)

        return TaskResult("done", chord_part=endings.end_in_success(write, shared))

    def _raised(self, view: View, handler: Handler, error: BaseException) -> Ending:
        if not isinstance(error, Exception) and self._surroundings.ends_the_process(error):
            raise error
        if unreadable := faults.unreadable_behind(error):  # a branch reads its state as it goes
            raise unreadable
        job, transactional = self._endings.job, handler.transactional
        cause = error.error if isinstance(error, calling.AttemptFailed) else error
        if (
            faults.of_handler_error(cause, job.details, view.now, transactional=transactional)
            is Fault.ENVIRONMENT
        ):
            if behind := faults.database_error_behind(cause):
                self._engine.database.reconnect_after(behind)
            return self._endings.given_back(cause, is_conflict=faults.is_conflict(cause))
        if isinstance(cause, RetryAfter) and not cause.use_attempt:
            goes_on = True
        else:
            goes_on = job.attempt < max_attempts(view, handler) and not isinstance(cause, handler.no_retry_on)
        pause = _pause_after(error, handler, job.attempt) if goes_on else None
        return self._endings.failed(
            cause, pause, raised=() if isinstance(cause, StepTimeout) else class_names(type(cause))
        )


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


def max_attempts(view: View, handler: Handler) -> int:
    return handler.max_attempts or view.definition.plan.max_attempts


def _pause_after(error: BaseException, handler: Handler, attempt: int) -> float | None:
    if isinstance(error, calling.AttemptFailed):
        return error.retry_in
    if isinstance(error, RetryAfter):
        return min(error.seconds, MAX_SECONDS)
    return None if isinstance(error, PermanentError) else backoff.seconds_after(handler.backoff, attempt)
