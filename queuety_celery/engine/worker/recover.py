"""Taking back the jobs of workers that stopped renewing their leases."""

import time
from dataclasses import replace
from functools import partial

from ... import log_context
from ...errors import DatabaseUnavailable, WorkerLost, describe
from ...handlers import backoff
from ...handlers.timeouts import timed_out
from ...store.queries import jobs, outbox, runs
from ...store.tables.records import JobStatus
from ..core import Engine
from ..transaction.change import Transaction
from . import record
from .faults import report_error

log = log_context.get_logger(__name__)

# After a database outage every lease looks expired. Living workers renew theirs within this time.
_SECOND_LOOK_SECONDS = 1.5


class LeaseRecovery:
    def __init__(self, engine: Engine, second_look_seconds: float = _SECOND_LOOK_SECONDS) -> None:
        self._engine = engine
        self._second_look_seconds = second_look_seconds
        self._first_seen: dict[tuple[int, str, int], float] = {}

    def forget(self) -> None:
        self._first_seen = {}

    def run(self, now: int) -> None:
        expired = self._engine.database.run(lambda db: outbox.expired_leases(db, now))
        moment = time.monotonic()
        self._first_seen = {key: self._first_seen.get(key, moment) for key in map(tuple, expired)}
        for (run_id, job_id, claim), first_seen in self._first_seen.items():
            if moment - first_seen < self._second_look_seconds:
                continue
            try:
                self._engine.write(partial(_take_back, run_id, job_id, claim))
            except DatabaseUnavailable:
                raise
            except Exception as error:
                report_error(f"recover job {job_id!r}", run_id, error)
                self._first_seen[run_id, job_id, claim] = moment + self._engine.context.settings.lease_seconds


def _take_back(run_id: int, job_id: str, claim: int, tx: Transaction) -> None:
    # A locked run is somebody's work in progress, and must not hold up the others.
    change = tx.try_lock(run_id, wait=False)
    if change is None and runs.status_of(tx.db, run_id) is None:
        log.warning("Workflow %s is gone, so its jobs are dropped.", run_id, extra=log_context.about(run_id))
        jobs.delete_all(tx.db, run_id)
    job = jobs.lock(tx.db, run_id, job_id) if change else None
    if not (change and job and job.claim == claim and job.status is JobStatus.RUNNING):
        return
    if job.check_at > change.clock.reading:
        return
    if timeout := job.details.overran:
        pause = backoff.seconds_after(change.option(job.handler, "backoff") or (0,), job.attempt)
        failure = record.Failure(describe(timed_out(timeout)), pause)
    else:
        lost = WorkerLost(f"the worker {job.worker} was lost during attempt {job.attempt}: its lease expired")
        failure = record.Failure(describe(lost), retry_in=0)
    log.warning(
        "Workflow %s, %s: %s", run_id, job.details.label, failure.error, extra=log_context.about_job(job)
    )
    facts = {"attempt": job.attempt, "task_id": job.task_id, "worker": job.worker}
    job = job.outside_chord()  # Celery may have reported it to its chord as failed
    # Whoever claims it next knows the handler's max_attempts, and fails it if none is left.
    # The task id changes because a terminated task's id is revoked for hours.
    record.failed_attempt(change, replace(job, task_number=job.task_number + 1), failure, facts)
