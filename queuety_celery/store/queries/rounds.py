"""The rounds that runs have ended, and deleting their history."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, exists, false, func, select, true

from ...values import codec
from ..db.columns import Row
from ..db.dialects import in_batches, using_index
from ..tables import schema
from ..tables.schema import events, links, rounds, runs, signals
from . import blobs, references

_c = rounds.c
_MOST_EVENTS = 2000


def insert(db: Connection, run_id: int, last_event: int, last_visit: int, now: int) -> None:
    db.execute(
        rounds.insert(),
        {"run_id": run_id, "last_event": last_event, "last_visit": last_visit, "ended_at": now},
    )


def last_child(db: Connection, run_id: int) -> int:
    return db.scalar(select(func.max(runs.c.id)).where(runs.c.parent_id == run_id)) or 0


def runs_with_old_rounds(db: Connection, cutoff: int) -> Sequence[int]:
    query = using_index(select(_c.run_id), rounds, "queuety_rounds_ended")
    return db.scalars(query.where(_c.ended_at < cutoff).distinct()).all()


def next_to_purge(db: Connection, run_id: int, cutoff: int) -> Row:
    """The last of the run's oldest rounds that ended before ``cutoff``, and that one transaction can take."""
    query = select(_c.last_event, _c.last_visit, _c.ended_at).where(_c.run_id == run_id)
    first = db.execute(query.order_by(_c.last_event).limit(500)).all()
    old = [
        row for row in first if row.ended_at < cutoff and row.last_event - first[0].last_event < _MOST_EVENTS
    ]
    return old[-1] if old else None


def purge(db: Connection, run_id: int, last: Row, now: int, key_retention: int) -> None:
    """Under the run's lock.

    A signal that is not consumed keeps its event, which has the time of its arrival.
    """
    e, s = events.c, signals.c
    waiting = select(s.number).where(s.run_id == run_id, s.consumed == false(), s.number <= last.last_event)
    kept = set(db.scalars(using_index(waiting, signals, "queuety_signals_waiting")))
    query = select(e.number, e.kind, e.details).where(e.run_id == run_id, e.number <= last.last_event)
    doomed = [row for row in db.execute(query) if row.number not in kept]
    for some in in_batches(row.number for row in doomed):
        db.execute(events.delete().where(e.run_id == run_id, e.number.in_(some)))
    _purge_signals(
        db, run_id, [row.number for row in doomed if row.kind == "signal_received"], now, key_retention
    )
    failures = schema.failures
    db.execute(failures.delete().where(failures.c.run_id == run_id, failures.c.number <= last.last_event))
    for table in (schema.chunks, schema.stray_branches):
        db.execute(table.delete().where(table.c.run_id == run_id, table.c.visit <= last.last_visit))
    # A child that is still there keeps its link, by which it is erased with the run.
    is_gone = ~exists().where(runs.c.id == links.c.target_id)
    old_links = (links.c.run_id == run_id, links.c.visit <= last.last_visit)
    for some in in_batches(db.scalars(select(links.c.target_id).where(*old_links, is_gone))):
        db.execute(links.delete().where(*old_links, links.c.target_id.in_(some)))
    db.execute(rounds.delete().where(_c.run_id == run_id, _c.last_event <= last.last_event))
    if digests := references.found_in([row.details for row in doomed]):
        blobs.delete(db, run_id, digests - references.of_run(db, run_id))


def _purge_signals(
    db: Connection, run_id: int, numbers: Collection[int], now: int, key_retention: int
) -> None:
    """Of one with a ``signal_id``, the id's hash and the reply stay for as long as keys do."""
    s = signals.c
    for some in in_batches(numbers):
        these = (s.run_id == run_id, s.number.in_(some))
        db.execute(signals.delete().where(*these, s.signal_id.is_(None)))
        db.execute(signals.update().where(*these).values(data=codec.encode(None), purged_at=now))
    oldest = using_index(select(s.number, s.purged_at), signals, "queuety_signals_waiting")
    oldest = oldest.where(s.run_id == run_id, s.consumed == true()).order_by(s.number).limit(500)
    while expired := [number for number, at in db.execute(oldest) if at and at <= now - key_retention]:
        db.execute(signals.delete().where(s.run_id == run_id, s.number.in_(expired)))
