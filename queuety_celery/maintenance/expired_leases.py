"""Taking back the jobs of workers that stopped renewing their leases."""

import time
from functools import partial

from .. import log_context
from ..engine import limits
from ..engine.core import Engine
from ..engine.transaction import Change, Transaction
from ..errors import DatabaseBusy, DatabaseUnavailable, StepTimeout
from ..failure import Doubt, Failure, FailureKind
from ..handlers import backoff
from ..handlers.timeouts import timed_out
from ..store.queries import branches, checkpoints, jobs, outbox
from ..store.tables.job import BatchJob, Job, JobStatus
from ..values import codec
from ..worker import batch, recording
from ..worker.faults import report_error
from ..worker.job_kinds import KINDS
from ..worker.results import Failed, ItemsEnded, Result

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
        if key not in self._due_at:
            touch = partial(outbox.touch_if_expired, run_id=run_id, job_id=job_id, now=now)
            if not self._engine.database.transact(touch, patience=0):
                return
            self._due_at[key] = time.monotonic() + self._second_look_seconds
        if time.monotonic() >= self._due_at[key]:
            self._engine.write_at_once(partial(_take_back, run_id, job_id, claim))


def _take_back(run_id: int, job_id: str, claim: int, tx: Transaction) -> None:
    tx.waits_for_runs = False
    change = tx.try_lock(run_id)
    if change is None:
        log.warning("Workflow %s is gone, so its jobs are dropped.", run_id, extra=log_context.about(run_id))
        jobs.delete_all(tx.db, run_id)
        limits.release_dropped(tx, run_id)
    job = jobs.lock(tx.db, run_id, job_id) if change else None
    if not (change and job and job.claim == claim and job.status is JobStatus.RUNNING):
        return
    if job.check_at > change.clock.reading:
        return
    result = _result_of(change, job)
    about = log_context.about_job(job)
    log.warning("Workflow %s, %s: %s", run_id, job.label, str(result.failure), extra=about)
    # The task id changes because a terminated task's id is revoked for hours.
    job.task_number += 1
    recording.record(change, job, _of_batch(change, job, result) if isinstance(job, BatchJob) else result)


def _result_of(change: Change, job: Job) -> Failed:
    """Whoever claims the job next knows the handler's ``max_attempts``, and fails it if none is left."""
    may_have_acted = job.handler is not None and not change.option(job.handler, "transactional")
    if job.overran and job.is_still_running:
        message = (
            f"the handler is still running on {job.worker}, ten minutes after its timeout of "
            f"{job.overran:g} s, so nothing was undone. Make sure that it has stopped, and then retry or "
            "cancel the run."
        )
        is_being_left = change.run.undo.has_begun or change.run.visit.exit
        doubt = Doubt.STILL_RUNNING if is_being_left else Doubt.TIMED_OUT
        result = Failed(Failure(FailureKind.STEP_TIMEOUT, message, undo=False), None, doubt=doubt)
    elif job.overran:
        pause = backoff.seconds_after(change.option(job.handler, "backoff") or (0,), job.attempt)
        is_final = issubclass(StepTimeout, change.option(job.handler, "no_retry_on") or ())
        result = Failed(
            Failure.of(timed_out(job.overran)), None if is_final else pause, doubt=Doubt.TIMED_OUT
        )
        result.is_permanent = is_final
    else:
        message = f"the worker {job.worker} was lost during attempt {job.attempt}: its lease expired"
        pause = 0 if job.handler else min(max(job.attempt - 1, 0), 30)
        result = Failed(Failure(FailureKind.WORKER_LOST, message), pause, doubt=Doubt.WORKER_LOST)
        result.uses_attempt = not (may_have_acted and _note_new_checkpoint(change, job))
    result.doubt = result.doubt if may_have_acted else None
    return result


def _note_new_checkpoint(change: Change, job: Job) -> bool:
    """Whether the lost attempt got further. One that dies at the same place every time must run out."""
    if (row := checkpoints.read(change.db, job)) is None or row.claim != job.claim:
        return False
    before, job.checkpoint_digest = (
        job.checkpoint_digest,
        change.context.database.conceal(codec.digest(row.content)),
    )
    return job.checkpoint_digest != before


def _of_batch(change: Change, job: BatchJob, result: Failed) -> Result:
    if job.overran and KINDS[BatchJob].is_current(change.run, job):
        # Items with a time-out are recorded one by one, so the first is the only one that began.
        item = branches.items(change.db, job.run_id, job.positions[:1])[job.position]
        return ItemsEnded([(batch.item_of(job, job.position, item), result)])
    # Nobody knows which item is to blame, so none uses an attempt, and each gets a task of its own.
    return Failed(result.failure, retry_in=None, uses_attempt=False, doubt=result.doubt)
