"""Signals, kept after they are consumed so that a repeated ``signal_id`` is still known.

A request has a ``reply``. It is empty until it gets the key ``output``, ``refused`` or ``withdrawn``.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, case, false, func, select
from sqlalchemy.exc import IntegrityError

from ..db import encryption
from ..db.columns import Row
from ..db.dialects import using_index
from ..db.lookups import among, as_stored, forms_of
from ..tables.schema import events, runs, signals

_c = signals.c
_INSERT = signals.insert()
_COLUMNS = (_c.number, _c.name, _c.data, _c.rejects, _c.reply.is_not(None).label("is_request"))


def insert_unless_seen(db: Connection, **values: Any) -> bool:
    if encryption.in_use.get():
        values["match_key"] = None  # it is a hash of the data. Without one, every wait reads the signal.
        if values["signal_id"] and with_id(db, values["run_id"], values["name"], values["id_digest"]):
            return False  # the unique index misses one from before encryption, or under another key
    try:
        db.execute(_INSERT, {**values, "consumed": False})
    except IntegrityError:
        return False
    return True


def with_id(db: Connection, run_id: int, name: str, id_digest: bytes) -> Row:
    its = (among(_c.id_digest, [id_digest]), among(_c.name, [name]))
    query = using_index(select(_c.number, _c.reply), signals, "queuety_signals_once")
    return db.execute(query.where(_c.run_id == run_id, *its).limit(1)).first()


def fate(db: Connection, run_id: int, number: int) -> Row:
    """What has become of a request, and of its run."""
    query = select(_c.reply, _c.consumed, runs.c.finished_at).join(runs, runs.c.id == _c.run_id)
    return db.execute(query.where(_c.run_id == run_id, _c.number == number)).first()


def free_id(db: Connection, run_id: int, number: int) -> None:
    this = signals.update().where(_c.run_id == run_id, _c.number == number)
    db.execute(this.values(signal_id=None, id_digest=secrets.token_bytes(16)))


def has_id(db: Connection, run_id: int, id_digest: bytes, names: Collection[str]) -> bool:
    """A locking read, which sees it from a caller's old snapshot too."""
    query = select(_c.name).where(_c.run_id == run_id, among(_c.id_digest, [id_digest]))
    return any(name in names for name in db.scalars(query.with_for_update(read=True)).all())


def waiting(db: Connection, run_id: int, names: Collection[str], after: int, most: int) -> Sequence[Row]:
    """The oldest of any name, so that no more than ``most`` are read. Other names come without data."""
    data = case((among(_c.name, names), _c.data))
    query = select(_c.number, _c.name, data, _c.rejects).where(_c.run_id == run_id, _c.consumed == false())
    query = using_index(query, signals, "queuety_signals_waiting")
    return db.execute(query.where(_c.number > after).order_by(_c.number).limit(most)).all()


def waiting_under(
    db: Connection, run_id: int, name: str, match_key: int | None, after: int, most: int
) -> Sequence[Row]:
    query = using_index(select(*_COLUMNS), signals, "queuety_signals_match").where(
        _c.run_id == run_id, _c.consumed == false(), _c.match_key == match_key
    )
    query = query.where(_c.number > after).order_by(_c.number).limit(most)
    # One form at a time, so that the index gives them in order.
    pages = [db.execute(query.where(as_stored(_c.name) == form)).all() for form in forms_of(_c.name, name)]
    return sorted((row for page in pages for row in page), key=lambda row: row.number)[:most]


def unconsumed_names(db: Connection, run_id: int) -> list[str]:
    """Of the oldest few."""
    query = using_index(select(_c.name), signals, "queuety_signals_waiting")
    query = query.where(_c.run_id == run_id, _c.consumed == false()).order_by(_c.number).limit(10)
    return list(dict.fromkeys(db.scalars(query)))


def oldest_waiting(db: Connection, run_id: int, names: Collection[str]) -> Row:
    """Of signals that no wait takes, and which therefore have no match key."""
    found = (waiting_under(db, run_id, name, None, 0, 1) for name in names)
    return min((row for rows in found for row in rows), key=lambda row: row.number, default=None)


def read(db: Connection, run_id: int, number: int) -> Row:
    query = select(*_COLUMNS).where(_c.run_id == run_id, _c.number == number)
    return db.execute(query.with_for_update()).one()


def of_run(db: Connection, run_id: int) -> Sequence[Row]:
    """Oldest first. A signal has the number of the event that tells of its arrival."""
    arrival = (events.c.run_id == _c.run_id) & (events.c.number == _c.number)
    query = select(_c.name, _c.data, _c.signal_id, events.c.created_at, _c.consumed, _c.reply).join(
        events, arrival
    )
    return db.execute(query.where(_c.run_id == run_id).order_by(_c.number)).all()


def consume(
    db: Connection, run_id: int, numbers: Collection[int], reply: Mapping[str, Any] | None = None
) -> None:
    these = signals.update().where(_c.run_id == run_id, _c.number.in_(numbers))
    db.execute(these.values(consumed=True, **({"reply": reply} if reply else {})))


def match_afresh(db: Connection, run_id: int, handled: Collection[str]) -> int:
    """Match keys hold for one definition only. Returns how many waiting signals have one of these names."""
    unconsumed = (_c.run_id == run_id, _c.consumed == false())
    db.execute(signals.update().where(*unconsumed).values(match_key=None))
    return db.execute(select(func.count()).where(*unconsumed, among(_c.name, handled))).scalar_one()


def any_consumed(db: Connection, run_id: int, numbers: Collection[int]) -> bool:
    return any(db.scalars(select(_c.consumed).where(_c.run_id == run_id, _c.number.in_(list(numbers)))))
