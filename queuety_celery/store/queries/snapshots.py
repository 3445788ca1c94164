"""The compensations and hooks that a run may owe, each with the state that it will get."""

from dataclasses import dataclass

import msgspec
from sqlalchemy import Connection, select

from ...failure import Failure
from ...values.state import Entries
from ..db.columns import Row
from ..db.dialects import using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import snapshots
from . import deleting

NOTICES = ("on_failure", "on_complete")
"""The hooks that only report an ending, and are no part of undoing a run."""

_c = snapshots.c
_IS_NOTICE = _c.hook.is_not(None) & _c.hook.in_(NOTICES)
_INSERT = Prepared(snapshots.insert())


@dataclass(frozen=True)
class Snapshot:
    position: int
    step_name: str
    handler: str
    state: Entries
    hook: str | None = None
    failure: Failure | None = None
    """For ``on_failure``, which may run after a retry has cleared the run's own."""


def insert(packet: Packet, run_id: int, new: Snapshot) -> None:
    row = {**vars(new), "failure": msgspec.to_builtins(new.failure)}
    packet.insert(_INSERT, [{**row, "run_id": run_id, "status": "stored"}])


def read(db: Connection, run_id: int, position: int) -> Snapshot:
    query = select(_c.step_name, _c.handler, _c.state, _c.hook, _c.failure)
    row = db.execute(query.where(_c.run_id == run_id, _c.position == position).with_for_update()).one()
    failure = row.failure and msgspec.convert(row.failure, Failure)
    return Snapshot(position, row.step_name, row.handler, row.state, row.hook, failure)


def next_owed(db: Connection, run_id: int, *, hooks_only: bool) -> Row | None:
    query = select(_c.position, _c.step_name, _c.handler, _c.hook).filter_by(run_id=run_id, status="stored")
    query = using_index(query, snapshots, "queuety_snapshots_owed")
    if hooks_only:
        query = query.where(_c.position < 1)  # a range of the index, since hooks lie below the first visit
    return db.execute(query.order_by(_c.position.desc()).limit(1)).first()


def has_step(db: Connection, run_id: int) -> bool:
    """Whether the run has a step's snapshot, and not hooks alone."""
    return db.scalar(select(_c.position).where(_c.run_id == run_id, _c.hook.is_(None)).limit(1)) is not None


def settle(db: Connection, run_id: int, position: int, error: str | None) -> None:
    statement = snapshots.update().where(_c.run_id == run_id, _c.position == position)
    db.execute(statement.values(status="done" if error is None else "failed", error=error))


def errors(db: Connection, run_id: int) -> list[str]:
    query = select(_c.error).where(_c.run_id == run_id, _c.status == "failed")
    return list(db.scalars(query.order_by(_c.position.desc()).limit(10)))


def has_failed_undo(db: Connection, run_id: int) -> bool:
    query = select(_c.position).where(_c.run_id == run_id, _c.status == "failed", ~_IS_NOTICE)
    return db.scalar(query.limit(1)) is not None


def forget_failed_notices(db: Connection, run_id: int) -> None:
    deleting.delete(db, snapshots, _c.run_id == run_id, _c.status == "failed", _IS_NOTICE, by_key=True)


def reopen_failed(db: Connection, run_id: int) -> None:
    statement = snapshots.update().where(_c.run_id == run_id, _c.status == "failed")
    db.execute(statement.values(status="stored", error=None))
