"""What monitoring reads. Only the count of runs grows with history; the rest walk the outbox's due end."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, func, or_, select

from ...model import WorkflowStatus
from ...values.clock import SECOND
from ..db.database import read_clock
from ..tables.job import FORWARD_JOBS, JobStatus
from ..tables.schema import allowances, jobs, runs, tickets
from . import handler_jobs, relays
from .jobs import has_status
from .tickets import TicketStatus

_job, _run = jobs.c, runs.c

# A paused run's job stays in the outbox until a worker parks it, and nobody is waiting for it.
_AWAITED = or_(
    _job.kind.not_in([one.kind for one in FORWARD_JOBS]),
    _job.run_id.not_in(select(_run.id).where(_run.status == WorkflowStatus.PAUSED.value)),
)
_IN_REACH = _job.check_at <= bindparam("until")
_OLDEST = select(_job.check_at).where(_IN_REACH, _AWAITED).order_by(_job.check_at).limit(1)
_LATE_TIMERS = select(func.count()).where(_IN_REACH, _job.due_at.between(1, bindparam("due_by")), _AWAITED)
_EXPIRED_LEASES = select(func.count()).where(has_status(JobStatus.RUNNING), _IN_REACH)
_RUNS = select(_run.name, _run.status, func.count()).group_by(_run.name, _run.status)
_COMPENSATING = select(func.count()).where(_run.compensation == "running")
_FAILED_COMPENSATIONS = (
    select(_run.name, func.count()).where(_run.compensation == "failed").group_by(_run.name)
)
# The first ticket of a line is its oldest, and is queued at the allowance that holds it back.
_WAITING_SINCE = (
    select(allowances.c.limit_name, func.min(tickets.c.since))
    .join_from(allowances, tickets, tickets.c.allowance == allowances.c.id)
    .where(allowances.c.queued > 0, tickets.c.status == TicketStatus.QUEUED.value)
    .group_by(allowances.c.limit_name)
)


@dataclass(frozen=True)
class Health:
    runs: Counter[tuple[str, ...]]
    """By name and status."""
    failed_compensations: Counter[tuple[str, ...]]
    """By name."""
    compensating: int
    unpublished_seconds: float
    unclaimed_seconds: float
    overdue_timers: int
    expired_leases: int
    heartbeat_seconds: float | None
    limit_wait_seconds: dict[str, float]
    """The longest, for each limit that holds something back."""
    missing_handlers: Counter[str]
    running: list[handler_jobs.Attempt]
    read_at: int


def read(db: Connection, republish: int) -> Health:
    run_counts, failed_compensations = _counts(db, _RUNS), _counts(db, _FAILED_COMPENSATIONS)
    now = read_clock(db).reading
    # A sent row's check_at is one republish interval after it was published, or came due if that was later.
    due_until = {JobStatus.PENDING: now, JobStatus.SENT: now + republish}

    def longest_wait(status: JobStatus) -> float:
        oldest = db.scalar(_OLDEST.where(has_status(status)), {"until": due_until[status]})
        return 0 if oldest is None else (due_until[status] - int(oldest)) / SECOND

    def late_timers(status: JobStatus) -> int:
        limits = {"until": now + republish, "due_by": now - republish}
        return db.execute(_LATE_TIMERS.where(has_status(status)), limits).scalar_one()

    return Health(
        runs=run_counts,
        failed_compensations=failed_compensations,
        compensating=db.execute(_COMPENSATING).scalar_one(),
        unpublished_seconds=longest_wait(JobStatus.PENDING),
        unclaimed_seconds=longest_wait(JobStatus.SENT),
        overdue_timers=late_timers(JobStatus.PENDING) + late_timers(JobStatus.SENT),
        expired_leases=db.execute(_EXPIRED_LEASES, {"until": now}).scalar_one(),
        heartbeat_seconds=relays.seconds_since_last_beat(db),
        limit_wait_seconds={name: max(now - since, 0) / SECOND for name, since in db.execute(_WAITING_SINCE)},
        missing_handlers=handler_jobs.missing(db, now, republish, _AWAITED),
        running=handler_jobs.running(db, now),
        read_at=now,
    )


def runs_with_oldest_jobs(db: Connection, republish: int, most: int) -> list[int]:
    """Of the first ``most`` jobs that wait for a relay, that wait for a worker, and that are running."""
    now = read_clock(db).reading
    oldest = select(_job.run_id).order_by(_job.check_at).limit(most)
    queries = (
        oldest.where(has_status(JobStatus.PENDING), _job.check_at <= now),
        oldest.where(has_status(JobStatus.SENT), _job.check_at <= now + republish),
        oldest.where(has_status(JobStatus.RUNNING)),
    )
    return [run_id for query in queries for run_id in db.scalars(query)]


def _counts(db: Connection, query: Any) -> Counter[tuple[str, ...]]:
    counts = Counter[tuple[str, ...]]()
    for *key, count in db.execute(query):
        counts[tuple(key)] += count  # two damaged names can read as the same text
    return counts
