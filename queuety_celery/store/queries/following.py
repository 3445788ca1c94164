"""What a run has added since a watcher last looked."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from ..tables.records import Event, Row
from ..tables.schema import chunks, events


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
