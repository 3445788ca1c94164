"""A run's history. A step's event holds what it changed, never the whole state."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from ..db.columns import in_batches
from ..db.prepared import Packet, Prepared
from ..tables.records import Event, Row
from ..tables.schema import events

_c = events.c
_REWRITE = Prepared(events.update().where(_c.run_id == bindparam("of_run"), _c.number == bindparam("at")))
_INSERT = Prepared(events.insert())


def insert(packet: Packet, run_id: int, new: Sequence[Event]) -> None:
    packet.insert(_INSERT, [{"run_id": run_id, **vars(event)} for event in new])


def of_run(db: Connection, run_id: int, kinds: Collection[str] | None = None) -> list[Event]:
    query = select(_c.number, _c.kind, _c.created_at, _c.details).where(_c.run_id == run_id)
    if kinds is not None:
        query = query.where(_c.kind.in_(kinds))
    return [Event(*row) for row in db.execute(query.order_by(_c.number))]


def rewrite(db: Connection, run_id: int, event: Event) -> None:
    _REWRITE.write(db, {"of_run": run_id, "at": event.number, "details": event.details})


def count(db: Connection, run_id: int) -> int:
    return db.execute(select(func.count()).where(_c.run_id == run_id)).scalar_one()


def last_failure(db: Connection, run_id: int) -> dict[str, Any]:
    """The details of the run's last ``failed`` event."""
    query = select(_c.details).where(_c.run_id == run_id, _c.kind == "failed")
    return db.scalar(query.order_by(_c.number.desc()).limit(1)) or {}


def details(db: Connection, run_id: int, number: int) -> dict[str, Any]:
    return db.scalar(select(_c.details).where(_c.run_id == run_id, _c.number == number)) or {}


def details_of_each(db: Connection, run_id: int, numbers: Iterable[int]) -> Iterator[Row]:
    """Each with its number. A locking read, which sees them from a caller's old snapshot too."""
    for batch in in_batches(numbers):
        query = select(_c.number, _c.details).where(_c.run_id == run_id, _c.number.in_(batch))
        yield from db.execute(query.with_for_update())


def after(db: Connection, run_id: int, number: int, last: int) -> list[Event]:
    query = select(_c.number, _c.kind, _c.created_at, _c.details).where(_c.run_id == run_id)
    return [
        Event(*row)
        for row in db.execute(query.where(_c.number.between(number + 1, last)).order_by(_c.number))
    ]
