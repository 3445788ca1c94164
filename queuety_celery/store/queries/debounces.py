"""The latest run of each debounce key. The row's lock puts that key's dispatches in order."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from ..db import encryption
from ..db.dialects import insert_or_lock, using_index
from ..db.lookups import as_stored
from ..tables.schema import debounces

_c = debounces.c


def lock(db: Connection, digest: str) -> int | None:
    db.execute(insert_or_lock(db, debounces), {"id": digest})
    found: int | None = db.scalar(select(_c.latest_run).where(_c.id == digest).with_for_update())
    if found is None and encryption.in_use.get():  # the burst may have begun before encryption
        found = db.scalar(select(_c.latest_run).where(as_stored(_c.id) == digest))
        if found is not None:
            set_latest(db, digest, found)
    return found


def set_latest(db: Connection, digest: str, run_id: int) -> None:
    db.execute(debounces.update().where(_c.id == digest).values(latest_run=run_id))


def forget(db: Connection, run_ids: Sequence[int]) -> None:
    """A row that is locked is about to get a newer run."""
    query = using_index(select(_c.id), debounces, "queuety_debounces_run").where(_c.latest_run.in_(run_ids))
    for digest in db.scalars(query.with_for_update(skip_locked=True)).all():
        db.execute(debounces.delete().where(as_stored(_c.id) == digest))
