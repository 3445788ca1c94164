"""A run's jobs as plain values."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ..engine.view import View
from ..store.queries import browsing, jobs
from ..store.tables import job as kinds
from ..store.tables.job import BRANCH_JOBS, TIME_LIMITS, Job, JobStatus, JobTypes
from ..values import codec
from ..values.clock import to_datetime

Role = Literal["step", "compensation", "hook", "signal", "start", "time_limit", "wake"]
Status = Literal["running", "lost", "parked", "limited", "scheduled", "queued", "unpublished"]
_FEW = 8
_ROLES: dict[Role, JobTypes] = {
    "step": kinds.VISIT_JOBS,
    "hook": (kinds.HookJob,),
    "compensation": (kinds.CompensationJob,),
    "signal": (kinds.SignalJob,),
    "start": (kinds.StartJob,),
    "time_limit": TIME_LIMITS,
}


@dataclass(frozen=True)
class JobSummary:
    name: str
    """As Flower lists it."""
    role: Role
    step: str | None
    branch: int | None
    handler: str | None
    status: Status
    attempts: int
    queue: str
    task_id: str
    worker: str | None
    due_at: datetime | None
    error: str | None
    handler_missing: bool
    progress: Any


def summarize(view: View, job: Job, default_queue: str, progress: str | None = None) -> JobSummary:
    return JobSummary(
        name=job.label,
        role=_role(job),
        step=job.step,
        branch=job.position if isinstance(job, BRANCH_JOBS) else None,
        handler=job.handler,
        status=_status(view, job),
        attempts=job.attempt,
        queue=job.queue or default_queue,
        task_id=job.task_id or job.next_task_id,
        worker=job.worker,
        due_at=to_datetime(job.due_at) if job.due_at else None,
        error=str(job.failure) if job.failure else None,
        handler_missing=job.missing_since is not None and job.status is not JobStatus.RUNNING,
        progress=None if progress is None else view.context.settings.redactor.value(codec.decode(progress)),
    )


def _role(job: Job) -> Role:
    return next((role for role, types in _ROLES.items() if isinstance(job, types)), "wake")


def _status(view: View, job: Job) -> Status:
    if job.status is JobStatus.RUNNING:
        return "running" if job.check_at > view.clock.reading else "lost"
    if job.status is JobStatus.PARKED:
        return "parked"
    if job.status is JobStatus.LIMITED:
        return "limited"
    if job.due_at > view.now:
        return "scheduled"
    return "queued" if job.status is JobStatus.SENT else "unpublished"


def busiest(view: View, default_queue: str, most: int, *, time_limits: bool) -> list[JobSummary]:
    """Those that are running, then those that have failed most often."""
    without = () if time_limits else TIME_LIMITS
    found = view.query(lambda db: browsing.active_jobs_first(db, view.run.id, most, without))
    return [summarize(view, job, default_queue, progress) for job, progress in found]


def representative(view: View) -> list[Job]:
    """All of the run's jobs or, of a fan-out's many, one in each condition."""
    found = view.query(lambda db: jobs.sample(db, view.run.id, _FEW + 1))
    if len(found) <= _FEW:
        return [job for job, _ in found]
    return view.query(lambda db: browsing.one_job_per_condition(db, view.run.id, view.now))
