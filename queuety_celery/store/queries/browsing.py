"""Reads for pages that must stay quick however many runs there are, and however large one is."""

import zlib
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, LargeBinary, case, func, null, select, type_coerce

from ..db.columns import Document, Now
from ..tables.job_details import JobKind
from ..tables.records import Event, Job, JobStatus, Row
from ..tables.schema import blobs, branches, events, outbox, runs, snapshots
from .jobs import JOB_COLUMNS, has_status, to_job
from .runs import matching

JOBS_LOOKED_AT = 2000
_MOST_CONDITIONS = 50
_LARGEST_BRANCH_EVENT = 8192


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


def page_of_events(
    db: Connection,
    run_id: int,
    limit: int,
    *,
    only: Collection[str] = (),
    without: Collection[str] = (),
    before: int | None = None,
    after: int | None = None,
) -> list[Event]:
    """The first events ``after`` a number, or else the last. Oldest first either way.

    A branch's output is inside its event, so a large one comes without details.
    """
    c = events.c
    is_large = (c.kind == "branch_completed") & (func.length(c.details) > _LARGEST_BRANCH_EVENT)
    details = type_coerce(case((is_large, null()), else_=c.details), Document)
    query = select(c.number, c.kind, c.created_at, details).where(c.run_id == run_id)
    if only:
        query = query.where(c.kind.in_(only))
    if without:
        query = query.where(c.kind.not_in(without))
    if before is not None:
        query = query.where(c.number < before)
    if after is not None:
        query = query.where(c.number > after)
    rows = db.execute(query.order_by(c.number.desc() if after is None else c.number).limit(limit))
    return sorted((Event(*row[:3], row[3] or {}) for row in rows), key=lambda event: event.number)


def active_jobs_first(
    db: Connection, run_id: int, limit: int, without: Collection[JobKind]
) -> list[tuple[Job, str | None]]:
    """Each with its progress: the running, then those that have failed most often, then those due first."""
    c = outbox.c
    query = select(*JOB_COLUMNS, c.progress).where(
        c.run_id == run_id, *(c.kind != kind.value for kind in without)
    )
    order = (c.status != JobStatus.RUNNING.value, c.attempt.desc(), c.due_at, c.id)
    return [(to_job(row[:-1]), row.progress) for row in db.execute(query.order_by(*order).limit(limit))]


def first_jobs(db: Connection, run_id: int, limit: int) -> list[Job]:
    query = select(*JOB_COLUMNS).where(outbox.c.run_id == run_id).order_by(outbox.c.id)
    return [to_job(row) for row in db.execute(query.limit(limit))]


def one_job_per_condition(db: Connection, run_id: int, now: int) -> list[Job]:
    """One of each sort among the run's first jobs, and of all its running jobs the first whose lease ends."""
    c = outbox.c
    flags = {"tried": c.attempt > 0, "timed": c.due_at > 0, "due": c.due_at <= now, "late": c.check_at <= now}
    condition = [c.kind, c.status, c.queue, c.priority, *(flag.label(name) for name, flag in flags.items())]
    first = select(c.id, *condition).where(c.run_id == run_id).order_by(c.id).limit(JOBS_LOOKED_AT).subquery()
    ids = list(db.scalars(select(func.min(first.c.id)).group_by(*list(first.c)[1:]).limit(_MOST_CONDITIONS)))
    # Adding 0 rules out the primary key: a run can have far more jobs than all workers have leases.
    running = select(c.id).where(has_status(JobStatus.RUNNING), c.run_id + 0 == run_id)
    ids += db.scalars(running.order_by(c.check_at).limit(1))
    query = select(*JOB_COLUMNS).where(c.run_id == run_id, c.id.in_(ids))
    return [to_job(row) for row in db.execute(query.order_by(c.id))]


def lease_holders(db: Connection) -> Sequence[Row]:
    """The queue and the worker of the jobs that are running."""
    c = outbox.c
    return db.execute(
        select(c.queue, c.worker).where(has_status(JobStatus.RUNNING), c.check_at > Now()).distinct()
    ).all()


def failed_snapshots(db: Connection, run_id: int, limit: int) -> Sequence[Row]:
    """In the order of undoing."""
    c = snapshots.c
    query = select(c.position, c.handler, c.error).where(c.run_id == run_id, c.status == "failed")
    return db.execute(query.order_by(c.position.desc()).limit(limit)).all()


def branch_outcomes(db: Connection, run_id: int, limit: int) -> list[str]:
    c = branches.c
    outcome = case((c.output.is_not(None), "completed"), (c.error.is_not(None), "failed"), else_="pending")
    return list(db.scalars(select(outcome).where(c.run_id == run_id).order_by(c.position).limit(limit)))


def tally_snapshots(db: Connection, run_id: int) -> Sequence[Row]:
    """A row for each step or hook and status, in the order of undoing. A loop's passes are counted."""
    c = snapshots.c
    group, newest = (c.step_name, c.handler, c.status), func.max(c.position).label("position")
    query = select(*group, newest, func.count().label("passes")).where(c.run_id == run_id)
    return db.execute(query.group_by(*group).order_by(newest.desc())).all()


def blob_beginnings(db: Connection, run_id: int, digests: Collection[str], length: int) -> dict[str, bytes]:
    """Up to ``length`` bytes of each text, without fetching or unpacking the rest. None is encrypted."""
    if not digests:
        return {}
    c = blobs.c
    # Compressed text is never much longer than the text itself.
    start = func.substr(c.content, 1, length + 512, type_=LargeBinary)
    query = select(c.digest, start).where(c.run_id == run_id, c.digest.in_(digests), c.part == 0)
    return {
        digest: zlib.decompressobj().decompress(data, length) if data.startswith(b"x") else data[:length]
        for digest, data in db.execute(query)
    }
