"""Writing the result of an attempt to its run."""

from functools import partial
from typing import Any

import msgspec

from .. import log_context
from ..engine import deadline, limits, other_code, queueing, replacing, strays
from ..engine.transaction import Change
from ..engine.visits import fan_out
from ..errors import QueuetyError
from ..failure import Doubt, Failure, FailureKind
from ..steps.base import Branch
from ..steps.outcomes import Replacement
from ..store.tables.job import (
    VISIT_JOBS,
    BatchJob,
    BranchJob,
    CompensationJob,
    Job,
    JoinJob,
    SignalJob,
    StepJob,
)
from ..values.clock import SECOND, micros
from . import results
from .delivery import TaskResult
from .job_kinds import KINDS
from .results import Failed, Result

log = log_context.get_logger(__name__)

MISSING_HANDLER_SECONDS = 3600
MOST_ATTEMPTS_WITHOUT_HANDLER = 5
"""A job that has no handler uses an attempt only by losing its worker."""


def record(change: Change, job: Job, result: Result) -> TaskResult:
    """End the job's claim, and apply the result. The transaction fails unless the claim still holds."""
    change.finish(job)
    if job.ticket:
        limits.release(change.tx, job.run_id, job.ticket)
        if isinstance(result, results.Succeeded) and not result.is_cut_short:
            limits.note_success(change.tx, job.ticket)
    if change.run.signals_waiting and isinstance(job, BranchJob | BatchJob):
        change.proceed_soon()  # the signal may have been waiting for this branch
    return _apply(change, job, result)


def _apply(change: Change, job: Job, result: Result) -> TaskResult:
    kind = KINDS[type(job)]
    match result:
        case results.Succeeded(is_cut_short=True) if kind.is_wanted(change.run, job):
            # The run was retried between the handler's look at it and its return.
            stopped = Failure(
                FailureKind.EXCEPTION, "it returned after it had seen cancelled", exception="CutShort"
            )
            again = Failed(stopped, 0, uses_attempt=False, duration=result.duration, doubt=Doubt.CUT_SHORT)
            return _failed(change, job, again)
        case results.Succeeded() if kind.is_current(change.run, job):
            _note_attempt(change, job)
            if result.is_cut_short or change.run.visit.doubt is Doubt.CUT_SHORT:
                _note_cut_short(change, job, result.is_cut_short)
            facts = _facts(job, result.duration)
            if not result.is_cut_short:
                change.run.visit.retry_arguments.pop(job.id, None)
            if isinstance(result.value, Replacement):
                replacing.start(change, job, result.value, {**kind.about(change, job), **facts})
            else:
                kind.succeed(change, job, result.value, facts)
            return TaskResult("done", is_final=True)
        case results.Succeeded() | results.Dropped():
            change.record("result_dropped", **kind.about(change, job), **_facts(job, result.duration))
            if isinstance(result, results.Succeeded) and isinstance(result.value, Replacement):
                strays.note_doubt_of_job(change, job, Doubt.CUT_SHORT)
            elif isinstance(job, BranchJob) and isinstance(result, results.Succeeded):
                strays.note_late(
                    change, job.visit, job.step, Branch(job.position, job.item, result.value, None)
                )
            return TaskResult("done")
        case Failed():
            return _failed(change, job, result)
        case results.Interrupted():
            if result.must_be_noted:
                _note_attempt(change, job)
            if result.doubt:
                strays.note_doubt_of_job(change, job, result.doubt)
            _put_back(change, result.job, change.now + result.pause)
            return TaskResult("interrupted", result.error, retry=True)
        case results.HandlerMissing():
            return _handler_missing(change, job)
        case results.OutOfAttempts():
            failure = job.failure or Failure(FailureKind.WORKER_LOST, "the job is out of attempts")
            if job.handler is None:
                last = f"That was the last of {MOST_ATTEMPTS_WITHOUT_HANDLER} tries at {job.label}"
                failure = msgspec.structs.replace(failure, message=f"{failure.message}. {last}")
            return TaskResult("failed", QueuetyError(str(failure)), is_final=_give_up(change, job, failure))
        case results.ItemsEnded():
            assert isinstance(job, BatchJob)
            fan_out.split_batch(change, job, len(result.items), alone=result.alone)
            for item, of_item in result.items:
                _apply(change, item, of_item)
            if job.visit == change.run.visit.number:
                fan_out.fill_window(change)
            return TaskResult("done")
        case _:
            assert isinstance(result, results.NotStarted)
            _put_back(change, job)
            return TaskResult("not started")


def _note_attempt(change: Change, job: Job) -> None:
    visit = change.run.visit
    if isinstance(job, VISIT_JOBS) and job.visit == visit.number:
        visit.has_started = True
        if not isinstance(job, JoinJob):
            visit.began_with = None  # nothing changes the state while an attempt runs
    elif isinstance(job, SignalJob):
        change.run.begun_signal = job.number


def _note_cut_short(change: Change, job: Job, is_cut_short: bool) -> None:
    """Such a result is undone like any other, but a retry does not build on it."""
    visit = change.run.visit
    if isinstance(job, StepJob | JoinJob):
        visit.doubt = Doubt.CUT_SHORT if is_cut_short else None
    elif isinstance(job, BranchJob) and visit.fan and is_cut_short:
        visit.fan.cut_short.append(job.position)


def _facts(job: Job, duration: float | None) -> dict[str, Any]:
    """For the events of an attempt. Attempts count anew after a retry, but a claim never repeats."""
    attempt = {"attempt": job.attempt, "claim": job.claim, "duration": duration}
    return {**attempt, "task_id": job.task_id, "worker": job.worker}


def _failed(change: Change, job: Job, result: Failed) -> TaskResult:
    kind, failure = KINDS[type(job)], result.failure
    about, facts = kind.about(change, job), _facts(job, result.duration)
    change.tx.raised = result.error
    opened = limits.note_failure(change, job, failure, counts=result.uses_attempt) if job.ticket else None
    if result.uses_attempt:
        facts.update(failure.to_event(), error=str(failure), traceback=result.traceback)
        if opened and not result.is_permanent:
            about["note"] = f"no attempt was used, because the breaker {opened!r} is open"
            result = msgspec.structs.replace(result, uses_attempt=False, retry_in=0)
        change.record("attempt_failed", **about, **facts)
        change.count_failure(_subject(change, job), failure.name)
    else:
        change.record("attempt_postponed", **{"note": str(failure), **about}, **facts)
    _note_attempt(change, job)
    if result.doubt:
        strays.note_doubt_of_job(change, job, result.doubt)
    if result.arguments and job.visit == change.run.visit.number:
        change.run.visit.retry_arguments.update(change.pack({job.id: result.arguments}))
    if result.retry_in is None:
        return TaskResult("failed", result.error, is_final=_give_up(change, job, failure))
    again = job.changed(attempt=job.attempt - (not result.uses_attempt), failure=failure, interruptions=0)
    again.missing_since = again.lacks_key = again.overran = again.unrecorded = again.interruption = None
    again.is_still_running = False
    again.lost += result.uses_attempt and failure.kind is FailureKind.WORKER_LOST
    if result.options:
        again.options = result.options
        again.queue, again.priority = change.lane(job.handler, result.options)
    _queue_again(change, again, change.now + micros(result.retry_in) if result.retry_in else 0)
    return TaskResult("failed", result.error, retry=True)


def _subject(change: Change, job: Job) -> str:
    """Its step. A compensation's failures are told apart from those of the step's own handler."""
    title = change.definition.title_of(job.step) or job.kind
    return f"{title}.compensate" if type(job) is CompensationJob else title


def _give_up(change: Change, job: Job, failure: Failure) -> bool:
    """False if the run no longer cares."""
    kind = KINDS[type(job)]
    if is_current := kind.is_current(change.run, job):
        kind.give_up(change, job, failure)
    return is_current


def _put_back(change: Change, job: Job, due_at: int = 0) -> None:
    """The job never started, so its attempt is given back."""
    queue, priority = change.lane(job.handler, job.options)
    _queue_again(change, job.changed(attempt=job.attempt - 1, queue=queue, priority=priority), due_at)


def _queue_again(change: Change, job: Job, due_at: int) -> None:
    deadline.enforce(change)
    if KINDS[type(job)].is_wanted(change.run, job):
        queueing.enqueue(change, job, due_at)


def missing_handler_failure(name: str) -> Failure:
    message = (
        f"no worker that took this job has the handler {name!r}. Register it with "
        "@queuety.handler in a module that the workers import, and restart them."
    )
    return Failure(FailureKind.DEFINITION_ERROR, message, undo=False)


def _handler_missing(change: Change, job: Job) -> TaskResult:
    """Leave the job for a worker with newer code, unless that has gone on for too long."""
    if other_code.reroute(change, job):
        _put_back(change, job)
        return TaskResult("passed on: another code base has its handler")
    now, failure = change.now, missing_handler_failure(str(job.handler))
    since, error = job.missing_since or now, str(failure)
    if job.missing_since is None:
        about = KINDS[type(job)].about(change, job)
        change.record("handler_missing", **about, worker=job.worker, error=error)
        waits = partial(log.warning, "Workflow %s waits for newer code. %s", job.run_id, error)
        change.tx.after_commit.append(partial(waits, extra=log_context.about_job(job)))
    if goes_on := now - since < MISSING_HANDLER_SECONDS * SECOND:
        waiting = job.changed(missing_since=since, lacks_key=None)
        _put_back(change, waiting, now + pause_while_missing(now - since))
    else:
        _give_up(change, job, failure)
    return TaskResult("not started", QueuetyError(error), goes_on)


def pause_while_missing(so_far: int) -> int:
    return min(max(so_far // 4, SECOND), 30 * SECOND)
