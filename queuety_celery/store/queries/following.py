"""What a run is doing now, and what it has added since a watcher last looked."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from ..tables.job_details import TIME_LIMITS
from ..tables.records import Event, JobStatus, Row
from ..tables.schema import chunks, events, outbox
from .jobs import JOB_COLUMNS


def jobs_at_work(db: Connection, run_id: int, most: int) -> Sequence[Row]:
    """Running jobs first. A deadline or a time-out is no work until it is due."""
    c = outbox.c
    query = select(*JOB_COLUMNS, c.progress).where(
        c.run_id == run_id, c.kind.not_in([kind.value for kind in TIME_LIMITS])
    )
    order = (c.status != JobStatus.RUNNING.value, c.attempt.desc(), c.id)
    return db.execute(query.order_by(*order).limit(most)).all()


def events_between(db: Connection, run_id: int, after: int, last: int) -> list[Event]:
    """Without the successes of branches, which a fan-out's counts sum up."""
    c = events.c
    query = select(c.number, c.kind, c.created_at, c.details).where(
        c.run_id == run_id, c.number > after, c.number <= last, c.kind != "branch_completed"
    )
    return [Event(*row) for row in db.execute(query.order_by(c.number))]


def streams(db: Connection, run_id: int) -> Sequence[Row]:
    """The step, the activation and the last chunk's number of each pass that has streamed."""
    c = chunks.c
    query = select(c.step, c.activation, func.max(c.number)).where(c.run_id == run_id)
    return db.execute(query.group_by(c.run_id, c.step, c.activation)).all()
