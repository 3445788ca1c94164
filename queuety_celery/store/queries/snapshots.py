"""Compensations and hooks that a run may owe, each with the state that it will get."""

from sqlalchemy import Connection, select

from ...values.state import Entries
from ..db.columns import using_index
from ..db.prepared import Packet, Prepared
from ..tables.records import Row
from ..tables.schema import snapshots
from . import deleting

_c = snapshots.c
_UNDOES_NOTHING = (_c.position < 0) & _c.step_name.in_(["on_failure", "on_complete"])
_INSERT = Prepared(snapshots.insert())


def insert(packet: Packet, run_id: int, position: int, step_name: str, handler: str, state: Entries) -> None:
    values = {"run_id": run_id, "position": position, "step_name": step_name, "handler": handler}
    packet.insert(_INSERT, [{**values, "state": state, "status": "stored"}])


def newest_stored(db: Connection, run_id: int, below: int | None) -> Row | None:
    query = select(_c.position, _c.step_name, _c.handler).where(_c.run_id == run_id, _c.status == "stored")
    query = using_index(query, snapshots, "queuety_snapshots_owed")
    if below is not None:
        query = query.where(_c.position < below)
    return db.execute(query.order_by(_c.position.desc()).limit(1)).first()


def has_step(db: Connection, run_id: int) -> bool:
    """As opposed to hooks alone."""
    return db.scalar(select(_c.position).where(_c.run_id == run_id, _c.position > 0).limit(1)) is not None


def state_of(db: Connection, run_id: int, position: int) -> Entries:
    query = select(_c.state).where(_c.run_id == run_id, _c.position == position)
    entries: Entries = db.execute(query.with_for_update()).scalar_one()
    return entries


def settle(db: Connection, run_id: int, position: int, error: str | None) -> None:
    statement = snapshots.update().where(_c.run_id == run_id, _c.position == position)
    db.execute(statement.values(status="done" if error is None else "failed", error=error))


def failures(db: Connection, run_id: int) -> list[str]:
    query = select(_c.error).where(_c.run_id == run_id, _c.status == "failed")
    return list(db.scalars(query.order_by(_c.position.desc()).limit(10)))


def has_failed_undo(db: Connection, run_id: int) -> bool:
    query = select(_c.position).where(_c.run_id == run_id, _c.status == "failed", ~_UNDOES_NOTHING)
    return db.scalar(query.limit(1)) is not None


def forget_failed_notices(db: Connection, run_id: int) -> None:
    deleting.delete(db, snapshots, _c.run_id == run_id, _c.status == "failed", _UNDOES_NOTHING, by_key=True)


def reopen_failed(db: Connection, run_id: int) -> None:
    statement = snapshots.update().where(_c.run_id == run_id, _c.status == "failed")
    db.execute(statement.values(status="stored", error=None))
