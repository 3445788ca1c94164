"""Writing down how a claimed job ended. Every function finishes the job, so every one is fenced."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ... import log_context
from ...steps.outcomes import Fail
from ...store.tables.job_details import OWN_JOBS
from ...store.tables.records import Job
from ...values.clock import SECOND, micros
from ..flow import deadline
from ..flow.fanout import ChordPart
from ..transaction.change import Change
from .work import WORK

log = log_context.get_logger(__name__)

MISSING_HANDLER_SECONDS = 3600
_OF_ONE_ATTEMPT = ("missing_since", "lacks_key", "overran", "unrecorded", "interruption", "interruptions")


@dataclass(frozen=True)
class Failure:
    problem: Fail
    retry_in: float | None
    """None when no attempt is left."""
    traceback: str | None = None
    uses_attempt: bool = True


def facts_of(job: Job) -> dict[str, Any]:
    """For the events of a claimed job. Attempts count anew after a retry, but a claim never repeats."""
    return {"attempt": job.attempt, "task_id": job.task_id, "worker": job.worker, "claim": job.claim}


def success(change: Change, job: Job, result: Any, facts: dict[str, Any]) -> ChordPart | None:
    work = WORK[job.kind]
    change.finish(job)
    if work.is_current(change.run, job):
        _note_start(change, job)
        return work.succeed(change, job, result, facts)
    change.record("result_dropped", **work.about(change, job), **facts)
    return None


def failed_attempt(change: Change, job: Job, failure: Failure, facts: dict[str, Any]) -> ChordPart | None:
    work = WORK[job.kind]
    error = failure.problem.error
    if failure.uses_attempt:
        change.record(
            "attempt_failed", **work.about(change, job), **facts, error=error, traceback=failure.traceback
        )
    else:
        change.record("attempt_postponed", **{"note": error, **work.about(change, job)}, **facts)
        job = replace(job, attempt=job.attempt - 1)
    _note_start(change, job)
    if failure.retry_in is None:
        return give_up(change, job, failure.problem)
    due_at = change.now + micros(failure.retry_in) if failure.retry_in else 0
    _requeue(change, job.with_details(error=error, **dict.fromkeys(_OF_ONE_ATTEMPT)), due_at)
    return None


def give_up(change: Change, job: Job, problem: Fail) -> ChordPart | None:
    work = WORK[job.kind]
    change.finish(job)
    return work.give_up(change, job, problem) if work.is_current(change.run, job) else None


def missing_handler_error(name: str) -> str:
    return (
        f"DefinitionError: no worker that took this job has the handler {name!r}. Register it with "
        "@queuety.handler in a module that the workers import, and restart them."
    )


def put_back(change: Change, job: Job, due_at: int = 0) -> None:
    """The job never started, so its attempt is given back."""
    queue, priority = change.lane(job.handler)
    _requeue(change, replace(job, attempt=job.attempt - 1, queue=queue, priority=priority), due_at)


def missing_handler(change: Change, job: Job, error: str) -> bool:
    """Leave the job for a worker with newer code. False once that has gone on for too long."""
    now = change.clock.now()
    since = job.details.missing_since
    if since is None:
        since = now
        change.record("handler_missing", **WORK[job.kind].about(change, job), worker=job.worker, error=error)
        waits = partial(log.warning, "Workflow %s waits for newer code. %s", job.run_id, error)
        change.tx.after_commit.append(partial(waits, extra=log_context.about_job(job)))
    if now - since >= MISSING_HANDLER_SECONDS * SECOND:
        give_up(change, job.outside_chord(), Fail(error, undo=False))
        return False
    put_back(
        change, job.with_details(missing_since=since, lacks_key=None), now + pause_while_missing(now - since)
    )
    return True


def pause_while_missing(so_far: int) -> int:
    return min(max(so_far // 4, SECOND), 30 * SECOND)


def _note_start(change: Change, job: Job) -> None:
    if job.kind in OWN_JOBS and WORK[job.kind].is_current(change.run, job):
        change.run.visit.started = True


def _requeue(change: Change, job: Job, due_at: int) -> None:
    change.finish(job)
    deadline.enforce(change)
    if WORK[job.kind].is_wanted(change.run, job):
        change.enqueue(job, due_at)
