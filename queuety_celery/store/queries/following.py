"""What a run has added since a watcher last looked."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, func, select

from ..db.columns import in_batches
from ..tables.records import Event, Row
from ..tables.schema import chunks, events, runs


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


def marks(db: Connection, run_ids: Collection[int]) -> dict[int, tuple[int, ...]]:
    """For each run that exists, numbers that change whenever it has something new."""
    c, found = chunks.c, dict[int, tuple[int, ...]]()
    for some in in_batches(run_ids):
        revisions = db.execute(select(runs.c.id, runs.c.revision).where(runs.c.id.in_(some)))
        found.update((run_id, (revision,)) for run_id, revision in revisions)
        query = select(c.run_id, func.max(c.number)).where(c.run_id.in_(some))
        for run_id, last in db.execute(query.group_by(c.run_id, c.step, c.activation)):
            if run_id in found:
                found[run_id] += (last,)
    return found
