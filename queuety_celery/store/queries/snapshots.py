"""The compensations and hooks that a run may owe, each with the state that it will get."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Any

import msgspec
from sqlalchemy import Connection, exists, select

from ...failure import Doubt, Failure
from ...values.state import Entries
from ..db.columns import Row, member
from ..db.dialects import in_batches, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import snapshots, stray_branches
from . import deleting

NOTICES = ("on_failure", "link_error", "on_complete")
"""The hooks that only report an ending, and are no part of undoing a run."""


class SnapshotStatus(str, Enum):
    STORED = "stored"
    DONE = "done"
    FAILED = "failed"
    """It ran out of attempts."""
    HELD = "held"
    """Its step is in doubt, so it has not run."""
    UNSURE = "unsure"
    """It has run, and may have missed some branches of its fan-out."""
    WAIVED = "waived"
    """A person has settled it, or a copy of the run has taken it over."""


UNSETTLED = (SnapshotStatus.FAILED, SnapshotStatus.HELD, SnapshotStatus.UNSURE)
"""Those that wait for a person."""

_c = snapshots.c
_IS_NOTICE = _c.hook.is_not(None) & _c.hook.in_(NOTICES)
_IS_UNSETTLED = _c.status.in_([status.value for status in UNSETTLED])
_HAS_BRANCH_IN_DOUBT = exists().where(
    stray_branches.c.run_id == _c.run_id,
    stray_branches.c.visit == _c.position,
    stray_branches.c.output.is_(None),
)
_IS_IN_DOUBT = (_c.status == SnapshotStatus.STORED.value) & (
    _c.doubt.is_not(None) | (_c.is_partial.is_(None) & _HAS_BRANCH_IN_DOUBT)
)
_INSERT = Prepared(snapshots.insert())
_MOST_ERRORS = 10


@dataclass(frozen=True)
class Snapshot:
    position: int
    step_name: str
    handler: str
    state: Entries
    hook: str | None = None
    failure: Failure | None = None
    """For ``on_failure``, which may run after a retry has cleared the run's own."""
    doubt: Doubt | None = None
    """Set if it must be held when its turn comes."""
    is_partial: bool | None = None
    aggregate_key: str | None = None
    """Where its state has the aggregate of a ``for_each``, unless something else has replaced that."""


def insert(packet: Packet, run_id: int, new: Snapshot) -> None:
    row = {**vars(new), "failure": msgspec.to_builtins(new.failure), "doubt": new.doubt and new.doubt.value}
    packet.insert(_INSERT, [{**row, "run_id": run_id, "status": SnapshotStatus.STORED.value}])


def read(db: Connection, run_id: int, position: int) -> Snapshot:
    query = select(*(_c[field.name] for field in fields(Snapshot))).filter_by(
        run_id=run_id, position=position
    )
    row = db.execute(query.with_for_update()).one()
    failure = row.failure and msgspec.convert(row.failure, Failure)
    return replace(Snapshot(*row), failure=failure, doubt=row.doubt and member(Doubt, row.doubt))


def next_owed(db: Connection, run_id: int, *, hooks_only: bool) -> Row | None:
    query = select(_c.position, _c.step_name, _c.handler, _c.hook, _c.doubt)
    query = using_index(query.filter_by(run_id=run_id, status="stored"), snapshots, "queuety_snapshots_owed")
    if hooks_only:
        query = query.where(_c.position < 1)  # a range of the index, since hooks lie below the first visit
    return db.execute(query.order_by(_c.position.desc()).limit(1)).first()


def has_step(db: Connection, run_id: int) -> bool:
    """Whether the run has a step's snapshot, and not hooks alone."""
    return db.scalar(select(_c.position).where(_c.run_id == run_id, _c.hook.is_(None)).limit(1)) is not None


def positions(db: Connection, run_id: int) -> set[int]:
    return set(db.scalars(select(_c.position).where(_c.run_id == run_id)))


def settle(
    db: Connection, run_id: int, position: int, status: SnapshotStatus, error: str | None = None
) -> None:
    statement = snapshots.update().where(_c.run_id == run_id, _c.position == position)
    db.execute(statement.values(status=status.value, error=error))


def unsettled(db: Connection, run_id: int) -> Sequence[Row]:
    """The first few: those in doubt before those that failed, and then in the order of undoing."""
    query = select(_c.status, _c.hook, _c.step_name, _c.handler, _c.error).where(
        _c.run_id == run_id, _IS_UNSETTLED
    )
    order = (_c.status == SnapshotStatus.FAILED.value, _c.position.desc())
    return db.execute(query.order_by(*order).limit(_MOST_ERRORS)).all()


def has_unsettled_undo(db: Connection, run_id: int) -> bool:
    return (
        db.scalar(select(_c.position).where(_c.run_id == run_id, _IS_UNSETTLED, ~_IS_NOTICE).limit(1))
        is not None
    )


def forget_failed_notices(db: Connection, run_id: int) -> None:
    deleting.delete(db, snapshots, _c.run_id == run_id, _c.status == "failed", _IS_NOTICE, by_key=True)


def reopen(db: Connection, run_id: int, *, held: bool) -> None:
    """Those that failed and, with ``held``, those that are held, which then run as with ``partial=True``."""
    statement = snapshots.update().where(_c.run_id == run_id).values(status="stored", error=None)
    db.execute(statement.where(_c.status == SnapshotStatus.FAILED.value))
    if held:
        db.execute(
            statement.where(_c.status == SnapshotStatus.HELD.value).values(doubt=None, is_partial=True)
        )


def waive(db: Connection, run_id: int, statuses: Collection[SnapshotStatus]) -> list[str]:
    """Returns the names of their steps and hooks, in the order of undoing."""
    return _waive(db, _c.run_id == run_id, _c.status.in_([status.value for status in statuses]))


def _waive(db: Connection, *which: Any) -> list[str]:
    names = db.scalars(select(_c.step_name).where(*which).order_by(_c.position.desc())).all()
    db.execute(snapshots.update().where(*which).values(status=SnapshotStatus.WAIVED.value))
    return list(dict.fromkeys(names))


def one_in_doubt(db: Connection, run_ids: Collection[int]) -> Row:
    """A compensation of one of these runs that would be held or leave a doubt, or None."""
    query = select(_c.run_id, _c.step_name, _c.doubt).where(_IS_IN_DOUBT).limit(1)
    found = (db.execute(query.where(_c.run_id.in_(some))).first() for some in in_batches(run_ids))
    return next(filter(None, found), None)


def waive_those_in_doubt(db: Connection, run_id: int) -> list[str]:
    return _waive(db, _c.run_id == run_id, _IS_IN_DOUBT)


def delete_steps(db: Connection, run_id: int) -> None:
    db.execute(snapshots.delete().where(_c.run_id == run_id, _c.hook.is_(None)))
