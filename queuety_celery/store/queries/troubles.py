"""What a job's row alone says about why its run stands still."""

from collections import Counter
from typing import Any, Literal, get_args

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.dialects import Now, using_index
from ..tables.job import JobStatus
from ..tables.schema import jobs

Trouble = Literal["worker_lost", "no_relay", "backing_off"]
TROUBLES: tuple[Trouble, ...] = get_args(Trouble)
MOST_COUNTED = 10_000
RELAY_PATIENCE = 5 * SECOND
# Sleeping runs lie beyond this, and they can be many.
_LONGEST_BACK_OFF = 3600 * SECOND
_UNCLAIMED = [JobStatus.PENDING.value, JobStatus.SENT.value]


def conditions(trouble: Trouble, c: Any) -> list[Any]:
    """``c`` has the columns of the table of jobs, or of an alias."""
    if trouble == "worker_lost":
        return [c.status == JobStatus.RUNNING.value, c.check_at < Now()]
    if trouble == "no_relay":
        return [c.status == JobStatus.PENDING.value, c.check_at < Now() - RELAY_PATIENCE]
    return [c.status.in_(_UNCLAIMED), c.check_at < Now() + _LONGEST_BACK_OFF, c.attempt > 0]


def is_due(c: Any) -> list[Any]:
    is_sent = (c.status == JobStatus.SENT.value) & (c.due_at <= Now())
    return [is_sent | ((c.status == JobStatus.PENDING.value) & (c.check_at <= Now()))]


def _first_jobs(*where: Any) -> Any:
    return (
        using_index(select(jobs.c.run_id, jobs.c.queue), jobs, "queuety_jobs_check")
        .where(*where)
        .limit(MOST_COUNTED)
        .subquery()
        .c
    )


def count_runs(db: Connection, trouble: Trouble) -> int:
    return db.execute(
        select(func.count(_first_jobs(*conditions(trouble, jobs.c)).run_id.distinct()))
    ).scalar_one()


def due_by_queue(db: Connection) -> Counter[str]:
    """How many jobs wait for a worker."""
    found = _first_jobs(*is_due(jobs.c))
    rows = db.execute(select(found.queue, func.count().label("jobs")).group_by(found.queue))
    return Counter({row.queue: row.jobs for row in rows})
