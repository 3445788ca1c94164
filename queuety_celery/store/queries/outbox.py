"""The outbox: jobs as the relay sees them. Every query walks the (status, check_at) index from its due end,
so sleeping and finished runs cost nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, and_, bindparam, func, or_, select

from ... import log_context
from ...values.clock import SECOND, Clock
from ...values.formats import Damaged
from ..db.columns import Row
from ..db.dialects import Now, using_index
from ..tables import schema
from ..tables.job import TIME_LIMITS, Job, JobStatus
from ..tables.schema import allowances, held_signals, schedules, tickets
from . import relays
from .jobs import IS_THIS, JOB_COLUMNS, LARGEST, has_status, key_of, lock, to_job

log = log_context.get_logger(__name__)

_SET_ASIDE = 300 * SECOND
_LOOK_AHEAD = 400
_jobs = schema.jobs
_c = _jobs.c
_PENDING, _SENT, _RUNNING = (has_status(s) for s in (JobStatus.PENDING, JobStatus.SENT, JobStatus.RUNNING))

_NEXT_CHECKS = select(
    Now(),
    *(
        select(func.min(_c.check_at)).where(status).scalar_subquery()
        for status in (_PENDING, _SENT, _RUNNING)
    ),
    select(func.min(held_signals.c.check_at)).scalar_subquery(),
    select(func.min(allowances.c.check_at)).scalar_subquery(),
    select(func.min(tickets.c.run_id)).scalar_subquery(),
    select(func.min(schedules.c.check_at)).scalar_subquery(),
    relays.COUNT_ALIVE,
).with_for_update()  # it locks nothing, but a proxy sends it to the primary
_TAKE = (
    select(*JOB_COLUMNS)
    .where(_PENDING, _c.check_at <= bindparam("until"))
    .order_by(_c.check_at)
    .limit(bindparam("most"))
    .with_for_update(skip_locked=True)
)
_SOONEST = (
    using_index(select(_c.run_id, _c.id, _c.kind, _c.due_at, _c.check_at), _jobs, "queuety_jobs_check")
    .where(_PENDING, _c.check_at <= bindparam("until"))
    .order_by(_c.check_at)
    .limit(_LOOK_AHEAD)
    .subquery()
)
# A pending row that is already due but has a later check_at is being left to somebody else for now.
# Most deadlines and time-outs never come: published only when due, they leave no stale countdowns in workers.
_NEXT_TIMERS = (
    select(_SOONEST.c.run_id, _SOONEST.c.id, _SOONEST.c.check_at)
    .where(_SOONEST.c.due_at > bindparam("now"), *(_SOONEST.c.kind != one.kind for one in TIME_LIMITS))
    .order_by(_SOONEST.c.check_at)
    .limit(bindparam("most"))
)
_TAKE_BY_KEY = using_index(select(*JOB_COLUMNS), _jobs, "PRIMARY").with_for_update(skip_locked=True)
_MARK = _jobs.update().where(*IS_THIS)
_UNSEND = _jobs.update().where(*IS_THIS, _SENT).values(status="pending", check_at=bindparam("at"))
_COUNTDOWNS_OUT = select(func.count()).where(_SENT, _c.check_at > bindparam("after"))
_LEASES = select(_c.run_id, _c.id, _c.claim).where(_RUNNING).order_by(_c.check_at)
_EXPIRED = _LEASES.where(_c.check_at <= bindparam("now")).limit(1000)
_OVERDUE = (_SENT, _c.check_at <= bindparam("now"))
_LANES = select(_c.queue, _c.priority, func.count()).where(_SENT).group_by(_c.queue, _c.priority)
_OVERDUE_LANES = _LANES.having(func.min(_c.check_at) <= bindparam("now"))
_IN_LANE = (_c.queue == bindparam("of_queue"), _c.priority == bindparam("of_priority"))
_OVERDUE_IN_LANE = select(_c.run_id, _c.id).where(*_OVERDUE, *_IN_LANE).with_for_update(skip_locked=True)
# A new task id, because a worker discards a revoked one for hours.
_RESEND = _MARK.values(status="pending", check_at=Now(), task_number=_c.task_number % LARGEST + 1)
_UNKNOWN_STATUSES = (
    select(_c.run_id, _c.id).where(_c.status.not_in([one.value for one in JobStatus])).limit(20)
)


@dataclass(frozen=True)
class NextChecks:
    """The earliest ``check_at`` of each status, or None."""

    clock: Clock
    pending: int | None
    sent: int | None
    running: int | None
    held_signal: int | None
    allowance: int | None
    run_with_ticket: int | None
    schedule: int | None
    relay_count: int


def next_checks(db: Connection) -> NextChecks:
    asked_at = time.monotonic()
    now, *moments = db.execute(_NEXT_CHECKS).one()
    return NextChecks(Clock(now, asked_at), *moments)


def lock_due(db: Connection, now: int, most: int) -> list[Job]:
    return _readable(db, _TAKE, {"until": now, "most": most})


def lock_timers(db: Connection, now: int, until: int, most: int) -> list[Job]:
    """Among the rows that are due soonest. A timer behind many time-outs is taken as they clear."""
    found = db.execute(_NEXT_TIMERS, {"now": now, "until": until, "most": most}).all()
    if not found:
        return []
    unchanged = or_(*(and_(_c.run_id == run, _c.id == job, _c.check_at == at) for run, job, at in found))
    return _readable(db, _TAKE_BY_KEY.where(_PENDING, unchanged), {})


def _readable(db: Connection, query: Any, parameters: dict[str, Any]) -> list[Job]:
    """A damaged row is set aside for a while, so that it holds up no other."""
    try:
        return [to_job(row) for row in db.execute(query, parameters).all()]
    except Damaged:
        keys = db.execute(query.with_only_columns(_c.run_id, _c.id), parameters).all()
    found = []
    for run_id, job_id in keys:
        try:
            if job := lock(db, run_id, job_id):
                found.append(job)
        except Damaged as error:
            report_damage(run_id, job_id, error)
            db.execute(_MARK.values(check_at=Now() + _SET_ASIDE), {"of_run": run_id, "job_id": job_id})
    return found


def report_damage(run_id: int, job_id: str, error: Damaged) -> None:
    message = "Job %r of workflow %s is damaged (%s). Mend its row in queuety_jobs."
    log.error(message, job_id, run_id, error, extra=log_context.about(run_id))


def report_unknown_statuses(db: Connection) -> None:
    """No other query finds a row whose status is unknown."""
    for run_id, job_id in db.execute(_UNKNOWN_STATUSES):
        report_damage(run_id, job_id, Damaged("bad status"))


def mark_sent(db: Connection, jobs: Sequence[Job], now: int, republish: int) -> None:
    rows = [{**key_of(job), "status": "sent", "check_at": max(job.due_at, now) + republish} for job in jobs]
    if rows:
        db.execute(_MARK, rows)


def mark_unsent(db: Connection, run_id: int, job_id: str, at: int) -> None:
    db.execute(_UNSEND, {"of_run": run_id, "job_id": job_id, "at": at})


def countdowns_out(db: Connection, now: int, republish: int) -> int:
    return db.execute(_COUNTDOWNS_OUT, {"after": now + republish}).scalar_one()


def expired_leases(db: Connection, now: int) -> Sequence[Row]:
    return db.execute(_EXPIRED, {"now": now}).all()


def touch_if_expired(db: Connection, run_id: int, job_id: str, now: int) -> bool:
    """Write to the job's row, which shows that its worker could do so too. False if the row is locked."""
    key, expired = {"of_run": run_id, "job_id": job_id}, (*IS_THIS, _RUNNING, _c.check_at <= now)
    if db.scalar(select(_c.id).where(*expired).with_for_update(skip_locked=True), key) is None:
        return False
    db.execute(_MARK.values(check_at=_c.check_at + 1), key)
    return True


def overdue_lanes(db: Connection, now: int) -> Sequence[Row]:
    """Each queue and priority that has an overdue message, and how many messages it should have in all."""
    return db.execute(_OVERDUE_LANES, {"now": now}).all()


def resend_overdue(db: Connection, queue: str, priority: str, overdue_at: int) -> int:
    """Hand one batch back to the relay, and say how many rows it had."""
    lane = {"now": overdue_at, "of_queue": queue, "of_priority": priority}
    found = db.execute(_OVERDUE_IN_LANE.limit(500), lane).all()
    if found:
        db.execute(_RESEND, [{"of_run": run_id, "job_id": job_id} for run_id, job_id in found])
    return len(found)


def queues(db: Connection) -> list[str]:
    return list(db.scalars(select(_c.queue).distinct()))
