"""Adding jobs to a run, and taking them away."""

import secrets

from ..handlers.job_options import NewJob
from ..model import WorkflowStatus
from ..store.db.database import read_clock
from ..store.db.prepared import Packet
from ..store.queries import jobs
from ..store.tables.job import (
    ATTEMPT_JOBS,
    PAUSED_JOBS,
    CompensationJob,
    FollowUpJob,
    Job,
    JobStatus,
    JobTypes,
    StartJob,
    WakeJob,
)
from ..values.clock import micros
from . import limits
from .transaction import Change, Transaction


def add(change: Change, job: Job, due_at: int = 0) -> None:
    """Queue a new job for the current visit. Its label gets the workflow's name in front."""
    job = _addressed(change, job)
    enqueue(change, job, job.options.due_at if job.options else due_at)


def add_time_limit(change: Change, job: Job, due_at: int) -> None:
    """As ``add``, for a job that is published only once it is due."""
    job.due_at = due_at
    _write(change, _addressed(change, job), JobStatus.PENDING, due_at)


def _addressed(change: Change, job: Job) -> Job:
    run = change.run
    job.run_id, job.visit, job.headers = run.id, run.visit.number, run.headers
    job.label = f"{change.definition.plan.name}.{job.label}"
    job.task_number = secrets.randbits(62)
    choose_lane(change, job)
    return job


def choose_lane(change: Change, job: Job) -> None:
    """For a job that is new, or has a new handler."""
    handler, job.options = change.context.registry.get(job.handler) if job.handler else None, None
    if handler and handler.choose_options:
        new = NewJob(str(job.step), change.state_for(job), type(job) is CompensationJob, change.now)
        job.options = handler.choose_options(new)
    job.queue, job.priority = change.lane(job.handler, job.options)


def enqueue(change: Change, job: Job, due_at: int = 0) -> None:
    """Write the job's row. If it may run now, this process publishes it straight after the commit."""
    tx, run, now = change.tx, change.run, change.clock.now()
    job = job.changed(due_at=due_at, ticket=None)
    waits_for_start = run.live and change.waits_to_start and not isinstance(job, StartJob)
    if isinstance(job, PAUSED_JOBS) and (run.status is WorkflowStatus.PAUSED or waits_for_start):
        _write(change, job, JobStatus.PARKED, 0)
    elif run.signals_waiting and _gives_way_to_signal(change, job):
        _write(change, job, JobStatus.PARKED, 0)
        change.proceed_soon()
    elif due_at > now:
        _write(change, job, JobStatus.PENDING, due_at)
        is_near = due_at - now <= micros(change.context.settings.countdown_horizon_seconds)
        if is_near and tx.will_publish and tx.owner.relay.send_near_timers not in tx.after_commit:
            tx.after_commit.append(tx.owner.relay.send_near_timers)
    elif (isinstance(job, StartJob) or change.option(job.handler, "limits")) and limits.acquire(change, job):
        # Written as if it had its slots, which mostly saves writing it again.
        _write(change, job, *tx.status_when_due(change.clock))
    elif tx.claim_inline and (claimed := tx.claim_inline(change, job)):
        change.new_jobs.append(claimed)
    else:
        _write(change, job, *tx.status_when_due(change.clock))
        tx.publish(job)


def _gives_way_to_signal(change: Change, job: Job) -> bool:
    return change.run.takes_signal_first and isinstance(job, ATTEMPT_JOBS)


def _write(change: Change, job: Job, status: JobStatus, check_at: int) -> None:
    job.status, job.check_at = status, check_at
    job.claim = job.worker = job.task_id = None
    change.new_jobs.append(job)


def drop(change: Change, *kinds: type[Job]) -> None:
    """Delete the run's jobs of these kinds that no worker has claimed."""
    jobs.delete_unclaimed(change.db, change.run.id, kinds, by_key=change.tx.borrowed)
    if change.run.slots.has_tickets and change.tx.borrowed:
        follow_up(change)
    elif change.run.slots.has_tickets:
        limits.release_dropped(change.tx, change.run.id)


def queue_again(change: Change, kinds: JobTypes) -> bool:
    """Decide anew where the jobs of these kinds wait. False if a worker has one of them."""
    found = jobs.lock_of_kinds(change.db, change.run.id, kinds)
    queued = [job for job in found if job.status is not JobStatus.RUNNING]
    if queued:
        drop(change, *kinds)
    for job in queued:
        enqueue(change, job, job.due_at)
    return len(queued) == len(found)


def add_without_lock(tx: Transaction, job: Job) -> None:
    """Queue a job that has no handler, for a run that this transaction must not wait for."""
    tx.clock = tx.clock or read_clock(tx.db)
    job.id, job.task_number = random_id(type(job)), secrets.randbits(62)
    job.status, job.check_at = tx.status_when_due(tx.clock)
    jobs.insert(packet := Packet(tx.db), [job])
    packet.send()
    tx.publish(job)


def release_parked(change: Change) -> None:
    for job in jobs.take_parked(change.db, change.run.id):
        enqueue(change, job, job.due_at)


def random_id(kind: type[Job]) -> str:
    return f"{kind.kind}.{secrets.token_hex(8)}"


def wake(change: Change) -> None:
    """Have a worker go on with the run, in a transaction of its own."""
    add(change, WakeJob(id=random_id(WakeJob), label="wake"))


def follow_up(change: Change, *, retries_compensation: bool = False, runs_held: bool = False) -> None:
    """Have a worker bring the run's other rows into line with what a caller's transaction did to it."""
    job = FollowUpJob(
        id=random_id(FollowUpJob),
        label="follow_up",
        retries_compensation=retries_compensation,
        runs_held=runs_held,
    )
    add(change, job)
