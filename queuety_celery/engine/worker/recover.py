"""Taking back the jobs of workers that stopped renewing their leases."""

import time
from dataclasses import replace
from functools import partial

from ... import log_context
from ...errors import DatabaseBusy, DatabaseUnavailable, WorkerLost, describe
from ...handlers import backoff
from ...handlers.timeouts import timed_out
from ...steps.outcomes import Fail
from ...store.queries import jobs, outbox
from ...store.tables.job_details import JobKind
from ...store.tables.records import JobStatus
from ..core import Engine
from ..transaction.change import Transaction
from . import batch, record
from .faults import report_error
from .work import WORK

log = log_context.get_logger(__name__)

# After an outage every lease looks expired. Once writes work, living workers renew theirs within this time.
_SECOND_LOOK_SECONDS = 1.5


class LeaseRecovery:
    def __init__(self, engine: Engine, second_look_seconds: float = _SECOND_LOOK_SECONDS) -> None:
        self._engine = engine
        self._second_look_seconds = second_look_seconds
        self._due_at: dict[tuple[int, str, int], float] = {}
        self._reported: set[tuple[int, str, int]] = set()

    def forget(self) -> None:
        self._due_at = {}

    def run(self, now: int) -> None:
        database = self._engine.database
        expired = [tuple(row) for row in database.run(lambda db: outbox.expired_leases(db, now))]
        self._due_at = {key: self._due_at[key] for key in expired if key in self._due_at}
        self._reported &= set(expired)
        for key in expired:
            try:
                self._look_at(key, now)
            except DatabaseBusy:
                continue  # somebody's work in progress, which must not hold up the others
            except Exception as error:
                if type(error) is DatabaseUnavailable:
                    raise
                if key not in self._reported:
                    self._reported.add(key)
                    report_error(f"recover job {key[1]!r}", key[0], error)
                self._due_at.pop(key, None)

    def _look_at(self, key: tuple[int, str, int], now: int) -> None:
        run_id, job_id, claim = key
        transact = partial(self._engine.database.transact, patience=0)
        if key not in self._due_at:
            if not transact(lambda db: outbox.touch_if_expired(db, run_id, job_id, now)):
                return
            self._due_at[key] = time.monotonic() + self._second_look_seconds
        if time.monotonic() >= self._due_at[key]:
            self._engine.write(partial(_take_back, run_id, job_id, claim), transact=transact)


def _take_back(run_id: int, job_id: str, claim: int, tx: Transaction) -> None:
    tx.waits_for_runs = False
    change = tx.try_lock(run_id)
    if change is None:
        log.warning("Workflow %s is gone, so its jobs are dropped.", run_id, extra=log_context.about(run_id))
        jobs.delete_all(tx.db, run_id)
        tx.slots.to_check.add(run_id)
    job = jobs.lock(tx.db, run_id, job_id) if change else None
    if not (change and job and job.claim == claim and job.status is JobStatus.RUNNING):
        return
    if job.check_at > change.clock.reading:
        return
    if timeout := job.details.overran:
        pause = backoff.seconds_after(change.option(job.handler, "backoff") or (0,), job.attempt)
        failure = record.Failure(Fail(describe(timed_out(timeout))), pause)
    else:
        lost = WorkerLost(f"the worker {job.worker} was lost during attempt {job.attempt}: its lease expired")
        failure = record.Failure(
            Fail(describe(lost)), retry_in=0 if job.handler else min(max(job.attempt - 1, 0), 30)
        )
    log.warning(
        "Workflow %s, %s: %s",
        run_id,
        job.details.label,
        failure.problem.error,
        extra=log_context.about_job(job),
    )
    if job.kind is JobKind.BATCH:
        if timeout and WORK[job.kind].is_current(change.run, job):
            batch.fail_first_item(change, job.outside_chord(), failure)
            return
        # Nobody knows which item is to blame, so none uses an attempt, and each gets a task of its own.
        failure = record.Failure(failure.problem, retry_in=None, uses_attempt=False)
    job = job.outside_chord()  # Celery may have reported it to its chord as failed
    # Whoever claims it next knows the handler's max_attempts, and fails it if none is left.
    # The task id changes because a terminated task's id is revoked for hours.
    record.failed_attempt(
        change, replace(job, task_number=job.task_number + 1), failure, record.facts_of(job)
    )
