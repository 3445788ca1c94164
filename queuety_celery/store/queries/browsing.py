"""Reads for pages that must stay quick however many runs there are, and however large one is."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, LargeBinary, case, func, select, type_coerce

from ...values.formats import Damaged
from ..db.columns import Row
from ..db.dialects import Now, in_batches, using_index
from ..tables.job import Job, JobStatus, JobTypes
from ..tables.schema import branches, jobs, runs, snapshots
from .jobs import JOB_COLUMNS, has_status, to_job
from .runs import matching

JOBS_LOOKED_AT = 2000
_MOST_CONDITIONS = 50


def count_runs(db: Connection, most: int, **equal: Any) -> int:
    """Stops counting at ``most``."""
    found = matching(select(runs.c.id), equal).limit(most).subquery()
    return db.execute(select(func.count()).select_from(found)).scalar_one()


def oldest_ids(db: Connection, most: int, equal: dict[str, Any]) -> list[int]:
    return list(db.scalars(matching(select(runs.c.id), equal).order_by(runs.c.id).limit(most)))


def tally_newest_runs(db: Connection, most: int, **equal: Any) -> Sequence[Row]:
    """How many of the newest ``most`` have each status and compensation. For filters with no status index."""
    newest = matching(select(runs.c.status, runs.c.compensation), equal).order_by(runs.c.id.desc())
    found = newest.limit(most).subquery()
    return db.execute(select(*found.c, func.count().label("runs")).group_by(*found.c)).all()


def active_jobs_first(
    db: Connection, run_id: int, limit: int, without: JobTypes
) -> list[tuple[Job, str | None]]:
    """Each with its progress: the running, then those that have failed most often, then those due first."""
    c = jobs.c
    kinds = jobs.c.kind.not_in([one.kind for one in without])
    query = select(*JOB_COLUMNS, c.progress).where(c.run_id == run_id, kinds)
    order = (c.status != JobStatus.RUNNING.value, c.attempt.desc(), c.due_at, c.id)
    return [(to_job(row[:-1]), row.progress) for row in db.execute(query.order_by(*order).limit(limit))]


def one_job_per_condition(db: Connection, run_id: int, now: int) -> list[Job]:
    """One of each sort among the run's first jobs, and of all its running jobs the first whose lease ends."""
    c = jobs.c
    flags = {"tried": c.attempt > 0, "timed": c.due_at > 0, "due": c.due_at <= now, "late": c.check_at <= now}
    condition = [c.kind, c.status, c.queue, c.priority, *(flag.label(name) for name, flag in flags.items())]
    first = select(c.id, *condition).where(c.run_id == run_id).order_by(c.id).limit(JOBS_LOOKED_AT).subquery()
    ids = list(db.scalars(select(func.min(first.c.id)).group_by(*list(first.c)[1:]).limit(_MOST_CONDITIONS)))
    # Adding 0 rules out the primary key: a run can have far more jobs than all workers have leases.
    running = select(c.id).where(has_status(JobStatus.RUNNING), c.run_id + 0 == run_id)
    ids += db.scalars(running.order_by(c.check_at).limit(1))
    query = select(*JOB_COLUMNS).where(c.run_id == run_id, c.id.in_(ids))
    return [to_job(row) for row in db.execute(query.order_by(c.id))]


def jobs_that_have_failed(db: Connection, run_ids: Collection[int]) -> list[Job]:
    details = type_coerce(jobs.c.details, LargeBinary)
    # A breaker's job may have failed with no attempt used, and a failure may be compressed or encrypted.
    may_have = (
        (jobs.c.attempt > 0)
        | (jobs.c.status == JobStatus.LIMITED.value)
        | (func.instr(details, b'"failure"') > 0)
    )
    query, found = using_index(select(*JOB_COLUMNS), jobs, "PRIMARY").where(may_have), []
    for some in in_batches(run_ids):
        with suppress(Damaged):
            found += [
                job
                for job in map(to_job, db.execute(query.where(jobs.c.run_id.in_(some))).all())
                if job.failure
            ]
    return found


def lease_holders(db: Connection) -> Sequence[Row]:
    """The queue and the worker of the jobs that are running."""
    c = jobs.c
    query = select(c.queue, c.worker).where(has_status(JobStatus.RUNNING), c.check_at > Now())
    return db.execute(query.distinct()).all()


def branch_outcomes(db: Connection, run_id: int, limit: int) -> list[str]:
    c = branches.c
    outcome = case((c.output.is_not(None), "completed"), (c.error.is_not(None), "failed"), else_="pending")
    return list(db.scalars(select(outcome).where(c.run_id == run_id).order_by(c.position).limit(limit)))


def tally_snapshots(db: Connection, run_id: int) -> Sequence[Row]:
    """A row for each step or hook and status, in the order of undoing. A loop's passes are counted."""
    c = snapshots.c
    group, newest = (c.step_name, c.handler, c.hook, c.status), func.max(c.position).label("position")
    query = select(*group, newest, func.count().label("passes")).where(c.run_id == run_id)
    return db.execute(query.group_by(*group).order_by(newest.desc())).all()
