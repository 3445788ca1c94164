"""Which runs are undone with which. A row is written under its leg's lock, or while its leg is at rest."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, true

from ..db.columns import using_index
from ..db.prepared import Prepared
from ..tables.records import Row, member
from ..tables.schema import legs, runs


class LegStatus(str, Enum):
    """As far as the parent has taken notice."""

    OPEN = "open"
    COUNTED = "counted"
    FAILED = "failed"
    TO_UNDO = "to_undo"
    UNDOING = "undoing"
    UNDONE = "undone"
    STUCK = "stuck"
    """Its compensation has failed."""


class Leg(NamedTuple):
    id: int
    activation: int
    position: int
    undo_window: int
    """How many legs of its step may be undone at a time."""
    status: LegStatus


_c = legs.c
_COLUMNS = (_c.leg_id, _c.activation, _c.position, _c.undo_window, _c.status)
_INSERT = Prepared(legs.insert())
_UPDATE = Prepared(legs.update().where(_c.run_id == bindparam("of_run"), _c.leg_id == bindparam("of_leg")))
_BY_STATUS = "queuety_legs_status"


def _to_legs(rows: Sequence[Row]) -> list[Leg]:
    return [Leg._make([*row[:-1], member(LegStatus, row.status)]) for row in rows]


def insert(db: Connection, run_id: int, leg: Leg, *, has_news: bool = False) -> None:
    place = {"activation": leg.activation, "position": leg.position, "undo_window": leg.undo_window}
    _INSERT.insert(
        db, [{"run_id": run_id, "leg_id": leg.id, **place, "status": leg.status.value, "has_news": has_news}]
    )


def set_status(db: Connection, run_id: int, leg_id: int, status: LegStatus) -> None:
    """This also takes its news as read."""
    _UPDATE.write(db, {"of_run": run_id, "of_leg": leg_id, "status": status.value, "has_news": False})


def mark_news(db: Connection, run_id: int, leg_id: int) -> bool:
    """False if the parent does not list it."""
    return _UPDATE.write(db, {"of_run": run_id, "of_leg": leg_id, "has_news": True}) == 1


def with_news(db: Connection, run_id: int, most: int) -> list[Leg]:
    query = using_index(select(*_COLUMNS), legs, "queuety_legs_news").where(
        _c.run_id == run_id, _c.has_news == true()
    )
    return _to_legs(db.execute(query.order_by(_c.leg_id).limit(most)).all())


def having(
    db: Connection,
    run_id: int,
    status: LegStatus,
    activation: int | None = None,
    position: int | None = None,
    most: int | None = None,
) -> list[Leg]:
    """The newest first."""
    query = using_index(select(*_COLUMNS), legs, _BY_STATUS).where(
        _c.run_id == run_id, _c.status == status.value
    )
    for column, value in ((_c.activation, activation), (_c.position, position)):
        query = query if value is None else query.where(column == value)
    return _to_legs(db.execute(query.order_by(_c.activation.desc(), _c.position.desc()).limit(most)).all())


def newest_activations(db: Connection, run_id: int, statuses: Collection[LegStatus]) -> dict[LegStatus, int]:
    """Of the statuses that any leg has."""
    newest = (
        select(func.max(_c.activation))
        .where(_c.run_id == run_id, _c.status == status.value)
        .scalar_subquery()
        for status in statuses
    )
    return {
        status: found
        for status, found in zip(statuses, db.execute(select(*newest)).one(), strict=True)
        if found
    }


def mark_to_undo(db: Connection, run_id: int, activation: int, status: LegStatus) -> None:
    # By key, since a range would also lock the row after it, which a leg may be writing.
    for leg in having(db, run_id, status, activation):
        _UPDATE.write(db, {"of_run": run_id, "of_leg": leg.id, "status": LegStatus.TO_UNDO.value})


def not_at_rest(db: Connection, run_id: int, activation: int, status: LegStatus) -> list[int]:
    """Those that are live, or whose compensation is running or has failed."""
    is_busy = runs.c.finished_at.is_(None) | runs.c.compensation.in_(["running", "failed"])
    query = select(_c.leg_id).join(runs, runs.c.id == _c.leg_id).where(is_busy)
    return list(
        db.scalars(query.where(_c.run_id == run_id, _c.status == status.value, _c.activation == activation))
    )


def owners(db: Connection, run_ids: Sequence[int]) -> dict[int, int]:
    return {
        row.leg_id: row.run_id
        for row in db.execute(select(_c.leg_id, _c.run_id).where(_c.leg_id.in_(run_ids)))
    }


def exists(db: Connection, run_id: int, leg_id: int) -> bool:
    return db.scalar(select(_c.leg_id).where(_c.run_id == run_id, _c.leg_id == leg_id)) is not None
