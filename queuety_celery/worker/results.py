"""The ways in which an attempt can end. ``recording`` writes each of them to the run."""

import logging
import random
import traceback
from typing import Any

from msgspec import Struct

from .. import log_context
from ..errors import PermanentError, RetryAfter, describe
from ..failure import Doubt, Failure, FailureKind
from ..handlers.job_options import JobOptions
from ..privacy import Privacy
from ..store.tables.job import BranchJob, Job
from ..values.clock import micros
from . import faults
from .faults import Fault

log = log_context.get_logger(__name__)

_TRACEBACK_CHARACTERS = 20_000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5


class Returned(Struct):
    """The handler returned. Its value has yet to be checked."""

    value: Any
    duration: float | None = None
    is_cut_short: bool = False
    """It had seen ``cancelled``, so its work may be incomplete."""


class Succeeded(Struct):
    value: Any
    """As the job's kind has accepted it."""
    duration: float | None = None
    is_cut_short: bool = False


class Failed(Struct):
    failure: Failure
    retry_in: float | None
    """None when no attempt is left."""
    error: BaseException | None = None
    traceback: str | None = None
    uses_attempt: bool = True
    duration: float | None = None
    doubt: Doubt | None = None
    is_permanent: bool = False
    """Its error rules out another attempt, however many are left."""
    options: JobOptions | None = None
    """A task's for its next attempt, as are the ``arguments``."""
    arguments: str | None = None


class Interrupted(Struct):
    """The environment stopped the attempt. The job starts again after a pause, with no attempt used."""

    job: Job
    """With a note of the interruption."""
    pause: int
    error: BaseException
    must_be_noted: bool = False
    """The handler of a signal, or of a step with a compensation, had begun."""
    doubt: Doubt | None = None


class Dropped(Struct):
    """The run has no use for the result."""

    duration: float | None = None


class NotStarted:
    """The job may not start now, or not on this worker."""


class HandlerMissing:
    """This process does not have the job's handler."""


class OutOfAttempts:
    """The last attempt died with its worker, so nobody was there to say that it was the last."""


class ItemsEnded(Struct):
    """The first items of a batch have ended, and the rest must be queued again."""

    items: list[tuple[BranchJob, "Result"]]
    alone: bool = False
    """Each of the rest needs a job of its own."""


_Unstarted = NotStarted | HandlerMissing | OutOfAttempts
Result = Returned | Succeeded | Failed | Interrupted | Dropped | ItemsEnded | _Unstarted


class Unacceptable(PermanentError):
    """The run cannot take what the handler returned, or cannot give the handler what it needs."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def failed(
    job: Job,
    error: BaseException,
    failure: Failure,
    retry_in: float | None,
    duration: float | None,
    privacy: Privacy,
) -> Failed:
    """The result for an error, which this also logs."""
    uses_attempt = not isinstance(error, RetryAfter) or error.use_attempt
    level, verb = (logging.WARNING, "failed") if uses_attempt else (logging.INFO, "was postponed")
    facts = (job.run_id, job.label, job.attempt, verb, job.task_id, privacy.for_log(str(failure)))
    log.log(level, "Workflow %s, %s: attempt %s %s in task %s. %s", *facts, extra=log_context.about_job(job))
    lines = privacy.redacted("".join(traceback.format_exception(error)))[-_TRACEBACK_CHARACTERS:]
    return Failed(privacy.failure(failure), retry_in, privacy.exception(error), lines, uses_attempt, duration)


def stopped(reason: str, duration: float | None) -> Failed:
    """The result of a handler that ``save`` has stopped."""
    failure = Failure(FailureKind.EXCEPTION, f"at a checkpoint, because {reason}", exception="Stopped")
    return Failed(failure, 0, uses_attempt=False, duration=duration, doubt=Doubt.CHECKPOINTED)


def interrupted(job: Job, error: BaseException, now: int) -> Interrupted:
    """The result for an error of the environment, which this logs unless it was the reason last time too."""
    behind = faults.database_error_behind(error)
    reason = describe(behind.orig or behind if behind else error)
    if reason != job.interruption:
        message = "Workflow %s, %s: interrupted, and will run again with no attempt used. %s"
        log.warning(message, job.run_id, job.label, reason, extra=log_context.about_job(job))
    pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(job.interruptions, 20), _LONGEST_PAUSE_SECONDS)
    since = job.interrupted_since or now
    noted = job.changed(interruption=reason, interruptions=job.interruptions + 1, interrupted_since=since)
    return Interrupted(noted, micros(pause * random.uniform(0.8, 1)), error)


def of_engine_error(
    job: Job,
    error: Exception,
    now: int,
    privacy: Privacy,
    duration: float | None = None,
    *,
    has_returned: bool = False,
) -> Failed | Interrupted:
    """For an error outside the handler. Another attempt would meet it too, unless it is the environment's."""
    fault = faults.of_engine_error(error)
    if fault is Fault.ENVIRONMENT:
        return interrupted(job, error, now)
    if fault is Fault.OURS:
        faults.report_error(f"finish job {job.id!r}", job.run_id, error)
    failure = (
        error.failure if isinstance(error, Unacceptable) else Failure.of(error, undo=fault is Fault.HANDLER)
    )
    result = failed(job, error, failure, None, duration, privacy)
    result.is_permanent = True
    result.doubt = Doubt.OUTPUT_REFUSED if has_returned and job.handler else None
    return result
