"""Signals that wait for a run with a given key to be dispatched. One that no run got stays until a purge."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, select, type_coerce

from ...values.clock import Clock
from ..db import hash_keys
from ..db.columns import ListedText, Row
from ..db.dialects import Now, delete_listed, using_index
from ..db.lookups import among, as_stored, by_form, forms_of
from ..tables.schema import held_signals, runs
from . import purged_keys

_c = held_signals.c
_NEVER = 2**62
"""The ``check_at`` of one that has expired."""
_FOR_KEY = (
    as_stored(_c.key_digest).in_([bindparam(name, type_=LargeBinary) for name in ("digest", "plain")]),
    _c.workflow == bindparam("of_workflow"),
    _c.check_at < _NEVER,
)
_IDS = using_index(select(_c.id), held_signals, "queuety_held_signals_key").where(*_FOR_KEY)
_CLOCK_AND_ANY = {
    lock: select(
        Now(),
        ids.limit(1).scalar_subquery(),
        purged_keys.HAS_KEY.limit(1).scalar_subquery(),
        hash_keys.OLDEST.scalar_subquery(),
    )
    for lock, ids in ((False, _IDS), (True, _IDS.with_for_update()))
}


def _key(workflow: str, digest: bytes) -> dict[str, Any]:
    forms = forms_of(_c.key_digest, digest)
    return {"digest": forms[0], "plain": forms[-1], "of_workflow": workflow}


def insert(db: Connection, **values: Any) -> None:
    db.execute(held_signals.insert(), values)


def clock_and_any(db: Connection, workflow: str, digest: bytes, *, lock: bool) -> tuple[Clock, bool, bool]:
    """Whether the key has held signals, and whether a purged run had it.

    A dispatch reads the clock anyway, so asking costs it no round trip.
    """
    asked_at = time.monotonic()
    now, held, purged, secret_since = db.execute(_CLOCK_AND_ANY[lock], _key(workflow, digest)).one()
    hash_keys.require_ours(secret_since)
    return Clock(now, asked_at), held is not None, purged is not None


def keys_with_any(db: Connection, workflow: str, digests: Sequence[bytes], *, lock: bool) -> set[bytes]:
    query = using_index(select(_c.key_digest), held_signals, "queuety_held_signals_key")
    query = query.where(among(_c.key_digest, digests), _c.workflow == workflow, _c.check_at < _NEVER)
    given = by_form(_c.key_digest, digests)
    return {given[stored] for stored in db.scalars(query.with_for_update() if lock else query)}


def take(db: Connection, workflow: str, digest: bytes, *, lock: bool) -> list[Row]:
    """Oldest first. Without ``lock`` it takes those that it sees, by key, and so locks no gap."""
    query = select(held_signals).where(*_FOR_KEY).order_by(_c.id)
    query = query.with_for_update() if lock else query
    rows = db.execute(query, _key(workflow, digest)).all()
    return [row for row in rows if delete(db, row.id)]


def lock_if_free(db: Connection, held_id: int) -> bool:
    return db.scalar(select(_c.id).where(_c.id == held_id).with_for_update(skip_locked=True)) is not None


def delete(db: Connection, held_id: int) -> bool:
    return db.execute(held_signals.delete().where(_c.id == held_id)).rowcount == 1


def forget(db: Connection, run_ids: Sequence[int]) -> None:
    """Those that have these runs' keys, and were never delivered."""
    theirs = (runs.c.key_digest == _c.key_digest) & (runs.c.name == _c.workflow)
    for held_id in db.scalars(select(_c.id).join(runs, theirs).where(runs.c.id.in_(run_ids))).all():
        delete(db, held_id)


def due(db: Connection, now: int, most: int) -> Sequence[Row]:
    columns = (
        _c.id,
        _c.workflow,
        _c.key_digest,
        type_coerce(_c.name, ListedText).label("name"),
        _c.held_at,
        _c.expires_at,
    )
    query = select(*columns).where(_c.check_at <= now)
    return db.execute(query.order_by(_c.check_at).limit(most)).all()


def check_again(db: Connection, held_id: int, at: int) -> None:
    db.execute(held_signals.update().where(_c.id == held_id).values(check_at=at))


def expire(db: Connection, held_id: int) -> None:
    check_again(db, held_id, _NEVER)


def put_back_expired(db: Connection, taken: Row) -> None:
    insert(db, **{**taken._asdict(), "check_at": _NEVER})


def expired(db: Connection, since: int, before: int | None, most: int) -> Sequence[Row]:
    """The newest first."""
    texts = (type_coerce(column, ListedText).label(column.name) for column in (_c.name, _c.signal_id))
    query = select(_c.id, _c.workflow, *texts, _c.held_at)
    query = query.where(_c.check_at == _NEVER, _c.expires_at >= since, _c.id < (before or _NEVER))
    return db.execute(query.order_by(_c.id.desc()).limit(most)).all()


def data_of(db: Connection, held_id: int) -> str | None:
    found: str | None = db.scalar(select(_c.data).where(_c.id == held_id))
    return found


def purge(db: Connection, cutoff: int) -> bool:
    """Delete some that expired before ``cutoff``. False if there are none."""
    ids = db.scalars(select(_c.id).where(_c.check_at == _NEVER, _c.expires_at < cutoff).limit(500)).all()
    if ids:
        delete_listed(db, _c.id, ids)
    return bool(ids)
