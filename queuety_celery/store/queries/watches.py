"""Which runs wait for which. A row holds what it takes to wake the waiter without locking it."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select, type_coerce

from ..db.columns import BYTES, insert_if_absent
from ..db.prepared import Prepared
from ..tables.records import Row
from ..tables.schema import watches

_c = watches.c
_INSERT = insert_if_absent(watches)
_ON = Prepared(select(_c.run_id, type_coerce(_c.wake, BYTES)).where(_c.target_id == bindparam("target_id")))


def insert(db: Connection, run_id: int, target_ids: Sequence[int], wake: dict[str, Any]) -> None:
    if target_ids:
        db.execute(_INSERT, [{"run_id": run_id, "target_id": target, "wake": wake} for target in target_ids])


def on(db: Connection, target_id: int) -> Sequence[Row]:
    """Each waiter's id and its ``wake``, still packed."""
    return _ON.read(db, {"target_id": target_id})


def delete(db: Connection, run_id: int) -> None:
    db.execute(watches.delete().where(_c.run_id == run_id))
