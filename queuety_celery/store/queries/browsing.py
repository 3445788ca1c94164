"""Reads for pages that must stay quick however many runs there are, and however large one is."""

import zlib
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, LargeBinary, case, func, null, select, type_coerce

from ..db.columns import Document
from ..tables.records import Event, JobStatus, Row
from ..tables.schema import blobs, branches, events, outbox, runs, snapshots
from .runs import matching

_LARGEST_BRANCH_EVENT = 8192


def count_runs(db: Connection, most: int, **equal: Any) -> int:
    """Stops counting at ``most``."""
    found = matching(select(runs.c.id), equal).limit(most).subquery()
    return db.execute(select(func.count()).select_from(found)).scalar_one()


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


def event_details(db: Connection, run_id: int, number: int) -> dict[str, Any] | None:
    query = select(events.c.details).where(events.c.run_id == run_id, events.c.number == number)
    found: dict[str, Any] | None = db.scalar(query)
    return found


def active_jobs_first(db: Connection, run_id: int, limit: int) -> Sequence[Row]:
    """Those that are running, then those that have failed most often, then those due first."""
    c = outbox.c
    order = (c.status != JobStatus.RUNNING.value, c.attempt.desc(), c.due_at, c.id)
    return db.execute(select(outbox).where(c.run_id == run_id).order_by(*order).limit(limit)).all()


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
    """Up to ``length`` bytes of each text, without fetching or unpacking the rest."""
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
