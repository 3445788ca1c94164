"""The ways in which an attempt can end, for a job and for an item of a batch alike."""

import logging
import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ... import log_context
from ...errors import RetryAfter, describe
from ...steps.outcomes import Fail
from ...store.tables.records import Job
from ...values.clock import Clock, micros
from ..flow.fanout import ChordPart
from ..transaction.change import Change
from . import faults, record
from .faults import Fault
from .leases import Lease, LeaseKeeper
from .shared_transaction import SharedTransaction
from .work import Refused

log = log_context.get_logger(__name__)

_TRACEBACK_CHARACTERS = 20_000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5


@dataclass(frozen=True)
class TaskResult:
    """How the Celery task should end."""

    summary: str
    error: BaseException | None = None
    retry: bool = False
    chord_part: ChordPart | None = None
    joined_chord: str | None = None


Ending = Callable[[], TaskResult]
"""Records the attempt. It can be called again if the database could not take that."""

DISCARDED = TaskResult("discarded: this worker no longer holds the job")


Write = Callable[[Change], ChordPart | None]


class Endings:
    """A subclass says how they reach the database."""

    def __init__(self, job: Job, keeper: LeaseKeeper, lease: Lease, clock: Clock) -> None:
        self.job = job
        self.facts = record.facts_of(job)
        self.keeper = keeper
        self.lease = lease
        self._clock = clock
        self._has_given_up = False

    def end_with(self, write: Write, shared: SharedTransaction | None = None) -> ChordPart | None:
        raise NotImplementedError

    def end_in_success(self, write: Write, shared: SharedTransaction | None) -> ChordPart | None:
        return self.end_with(write, shared)

    def give_back(self, job: Job, pause: int) -> None:
        raise NotImplementedError

    def after_engine_error(self, error: Exception) -> Ending:
        """Another attempt would meet the same error, unless it is the environment's."""
        fault = faults.of_engine_error(error)
        if fault is Fault.ENVIRONMENT:
            return self.given_back(error)
        self._has_given_up = True
        if fault is Fault.OURS:
            faults.report_error(f"finish job {self.job.id!r}", self.job.run_id, error)
        undo = error.undo if isinstance(error, Refused) else fault is Fault.HANDLER
        return self.failed(error, None, undo=undo)

    def failed(
        self, error: BaseException, retry_in: float | None, *, undo: bool = True, raised: Sequence[str] = ()
    ) -> Ending:
        """``raised`` is as for ``Fail``."""
        uses_attempt = not isinstance(error, RetryAfter) or error.use_attempt
        failure = record.Failure(
            Fail(str(error) if isinstance(error, Refused) else describe(error), undo, raised),
            retry_in,
            "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
            uses_attempt,
        )
        job = self.job
        log.log(
            logging.WARNING if uses_attempt else logging.INFO,
            "Workflow %s, %s: attempt %s %s in task %s. %s",
            job.run_id,
            job.details.label,
            job.attempt,
            "failed" if uses_attempt else "was postponed",
            job.task_id,
            failure.problem.error,
            extra=log_context.about_job(job),
        )

        def write(change: Change) -> ChordPart | None:
            change.tx.raised = error
            return record.failed_attempt(change, self.job, failure, self.facts)

        def ending() -> TaskResult:
            return TaskResult("failed", error, retry=retry_in is not None, chord_part=self.end_with(write))

        return ending

    def given_back(self, error: BaseException, *, is_conflict: bool = False) -> Ending:
        """The job starts again after a pause, with no attempt used."""
        job, details = self.job, self.job.details
        behind = faults.database_error_behind(error)
        reason, count = describe(behind.orig or behind if behind else error), details.interruptions or 0
        if reason != details.interruption:
            message = "Workflow %s, %s: interrupted, and will run again with no attempt used. %s"
            log.warning(message, job.run_id, details.label, reason, extra=log_context.about_job(job))
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(count, 20), _LONGEST_PAUSE_SECONDS) * random.uniform(
            0.8, 1
        )
        job = job.with_details(
            interruption=reason,
            interruptions=count + 1,
            interrupted_since=details.interrupted_since or self._clock.now(),
            conflicts=(details.conflicts or 0) + 1 if is_conflict else details.conflicts,
        )

        def ending() -> TaskResult:
            self.give_back(job, micros(pause))
            return TaskResult("interrupted", error, retry=True)

        return ending
