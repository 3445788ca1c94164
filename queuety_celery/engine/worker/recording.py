"""Getting the end of an attempt into the database, whatever stands in the way."""

import logging
import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ... import log_context
from ...errors import DatabaseUnavailable, RetryAfter, WorkflowNotFound, describe
from ...steps.outcomes import Fail
from ...store.queries import allowances, jobs
from ...store.tables.records import Job, Run
from ...values.clock import Clock, micros
from ...values.formats import NewerFormat
from ..core import Engine
from ..flow.fanout import ChordPart
from ..transaction.change import Change, LeaseLost, Outdated, Transaction
from . import faults, record
from .backlog import Backlog, Waiting
from .faults import Fault
from .leases import LeaseKeeper
from .shared_transaction import SharedTransaction
from .work import WORK, Refused

log = log_context.get_logger(__name__)

T = TypeVar("T")

_TRACEBACK_CHARACTERS = 20_000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5
# Enough to repeat a deadlock's victim, and less than one wait for a lock.
_PATIENCE_SECONDS = 1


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


class Recorder:
    """Keeps the job's lease until its ending is committed, or can never be."""

    def __init__(
        self, engine: Engine, keeper: LeaseKeeper, backlog: Backlog, job: Job, run: Run, clock: Clock
    ) -> None:
        self._engine = engine
        self._keeper = keeper
        self._backlog = backlog
        self._clock = clock
        # As read at the claim. Writing that saves reading it again, unless it has changed.
        self._claimed_run = None if WORK[job.kind].shares_run else run
        self._enters_steps = True
        self._is_waiting = False
        self._has_given_up = False
        self._counted_ticket: int | None = None
        self.job = job
        self.facts = record.facts_of(job)
        self.lease = keeper.hold(job)

    def count_claim(self) -> bool:
        """Against its rates. False if an earlier claim has used up what was reserved for the job."""
        ticket = self.job.details.ticket
        if ticket is None or not ticket.claims:
            return True
        if (
            self._engine.database.run_autocommit(lambda db: allowances.claim(db, ticket.number))
            < ticket.claims
        ):
            return False
        self._counted_ticket = ticket.number
        return True

    def record(self, ending: Ending) -> TaskResult:
        self._ending = ending
        try:
            return self._end()
        except Exception as error:
            if not _passes_with_time(error):
                raise
            self._wait(error)
            return TaskResult("finished; it will be recorded when the database takes it")

    def _end(self) -> TaskResult:
        while True:
            try:
                result = self._ending()
            except (LeaseLost, WorkflowNotFound):
                result = DISCARDED
            except Exception as error:
                if _passes_with_time(error):
                    raise
                if self._settle_for_less(error):
                    continue
                self._keeper.release(self.lease)
                raise
            self._keeper.release(self.lease)
            return result

    def _settle_for_less(self, error: Exception) -> bool:
        """The error may lie in the step that follows, and must not cost this one its result."""
        if self._has_given_up or isinstance(error, NewerFormat):
            return False
        if self._enters_steps and self.job.handler is not None:
            self._enters_steps = False
        else:
            self._ending = self.after_engine_error(error)
        return True

    def _wait(self, error: Exception) -> None:
        job = self.job
        if self._backlog.in_the_way_of(job.run_id) is None:
            message = "Workflow %s waits to record a result. %s"
            log.warning(message, job.run_id, error, extra=log_context.about_job(job))
        # Its task ends now, so it cannot report to a chord.
        self.job, self._is_waiting = job.outside_chord(), True
        if type(error) is not DatabaseUnavailable:  # which would refuse this too, and perhaps slowly
            self._keeper.renew(
                self.lease, details=job.with_details(unrecorded=str(error)).details.to_document()
            )
        self._backlog.add(Waiting(self._end, error, job.run_id))

    def commit(self, write: Callable[[Change], T], shared: SharedTransaction | None = None) -> T:
        def in_transaction(tx: Transaction) -> T:
            tx.on_worker, tx.enters_steps, tx.slots.claimed = True, self._enters_steps, self._counted_ticket
            # One caller may hold many runs, and a wait for each would use up the worker.
            tx.waits_for_runs = not (self._is_waiting or self._backlog.has_met_a_lock)
            run, self._claimed_run = self._claimed_run, None
            if run is not None and tx.waits_for_runs and shared is None:
                return write(Change(tx, run, self._clock, locked=False))
            return write(tx.lock(self.job.run_id))

        own = partial(self._engine.database.transact, patience=0 if self._is_waiting else _PATIENCE_SECONDS)
        with log_context.working_on(self.job.run_id, self.job.details.step, self.job.attempt):
            try:
                return self._engine.write(in_transaction, transact=shared.commit_after if shared else own)
            except Outdated:
                return self._engine.write(in_transaction, transact=own)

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

        def ending() -> TaskResult:
            part = self.commit(lambda change: record.failed_attempt(change, self.job, failure, self.facts))
            return TaskResult("failed", error, retry=retry_in is not None, chord_part=part)

        return ending

    def given_back(self, error: BaseException, *, is_conflict: bool = False) -> Ending:
        """The job starts again after a pause, with no attempt used. That needs no lock on its run."""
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
            # If a COMMIT that went unanswered worked after all, the claim is gone and this does nothing.
            self._engine.database.run_autocommit(lambda db: jobs.give_back_if_mine(db, job, micros(pause)))
            return TaskResult("interrupted", error, retry=True)

        return ending


def _passes_with_time(error: Exception) -> bool:
    return faults.of_engine_error(error) is Fault.ENVIRONMENT and not isinstance(error, NewerFormat)
