"""One attempt at a claimed job: decide whether it may start, have it run, and have that recorded."""

from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from ...errors import QueuetyError
from ...handlers.registry import Handler
from ...steps.outcomes import Fail
from ...store.tables.job_details import JobKind
from ...store.tables.records import Job
from ...values.formats import Unreadable
from ..core import Engine
from ..transaction import needs
from ..transaction.view import View, WorkerView
from . import record
from .backlog import through_outage
from .batch import Batch
from .delivery import Claimed, TaskInHand
from .endings import Ending, TaskResult
from .handler_call import HandlerCall, max_attempts
from .recording import Recorder
from .work import WORK, Refused

T = TypeVar("T")

# A job with no handler uses an attempt only by losing its worker.
_ATTEMPTS_WITHOUT_HANDLER = 5


class Attempt:
    def __init__(self, engine: Engine, recorder: Recorder, claimed: Claimed, task: TaskInHand) -> None:
        self._engine = engine
        self._recorder = recorder
        self._claimed = claimed
        self._task = task
        self._in_handler = False

    def run(self) -> TaskResult:
        recorder = self._recorder
        try:
            try:
                ending = self._perform()
            except Unreadable:
                raise
            except Exception as error:  # never the handler's own
                ending = recorder.after_engine_error(error)
            self._in_handler = False
            return recorder.record(ending)
        except BaseException as error:
            recorder.keeper.release(recorder.lease)
            if not isinstance(error, Exception):
                recorder.keeper.surrender(recorder.lease)
            raise

    def _perform(self) -> Ending:
        (job, run, clock), recorder = self._claimed, self._recorder
        work = WORK[job.kind]
        if not work.may_start(run, job, clock.reading):
            return self._put_back
        view = WorkerView(self._engine.context, run, clock, self._read)
        call = HandlerCall(self._engine, recorder, self._task.surroundings)
        if job.handler is None:
            if job.attempt > _ATTEMPTS_WITHOUT_HANDLER:
                return self._out_of_attempts
            return call.succeeded(view, None) if recorder.count_claim() else self._put_back
        handler = self._engine.context.registry.get(job.handler)
        if handler is None:
            return self._lacks_handler
        if handler.queue and handler.queue != job.queue:
            return self._put_back  # queued by a process that did not know the handler's queue
        if job.kind is JobKind.BATCH:
            self._in_handler = True
            return Batch(self._engine, recorder, self._task).run(view, handler)
        if job.attempt > max_attempts(view, handler):
            return self._out_of_attempts
        if not _has_slots(view, job, handler):
            return self._put_back
        arguments = work.arguments(view, job)
        if not recorder.count_claim():
            return self._put_back
        self._in_handler = True
        return call.run(view, handler, arguments)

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


def _has_slots(view: View, job: Job, handler: Handler) -> bool:
    """It lacks them after a back-off, or if it was queued by a caller or by a process with other code."""
    held = job.details.ticket.allowances if job.details.ticket else {}
    if all(limit.name in held for limit in handler.limits):
        return True
    if isinstance(problem := needs.of_job(view, job), Fail):
        raise Refused(problem.error, problem.undo)
    return False
