"""Schedules, and the ticks that backfills have queued. A schedule's lock guards those too."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, case, false, func, select, true
from sqlalchemy.exc import IntegrityError

from ...values.clock import SECOND
from ...values.formats import Damaged
from ..db.dialects import Now, in_batches, insert_if_absent, using_index
from ..db.lookups import among, by_form
from ..db.prepared import Packet, Prepared
from ..tables.schedule import Schedule
from ..tables.schema import backfills, runs, schedules
from .runs import key_digest

_c, _b = schedules.c, backfills.c
_ALL = select(*(_c[name] for name in Schedule.__struct_fields__))
_IS_THIS = _c.id == bindparam("of_schedule")
_UPDATE = Prepared(schedules.update().where(_IS_THIS))
_WAKE = schedules.update().where(_IS_THIS).values(check_at=case((_c.is_waiting, Now()), else_=_c.check_at))
_DUE = using_index(select(_c.id), schedules, "queuety_schedules_check").order_by(_c.check_at)
# A tick waits for an earlier run, or has waited a minute for a relay.
_IS_BEHIND = _c.is_waiting | (_c.check_at < Now() - 60 * SECOND)
_PROGRESS = ("progress", "is_waiting", "check_at")


def _read(db: Connection, query: Any) -> list[Schedule]:
    try:
        return [msgspec.convert(row, Schedule, from_attributes=True) for row in db.execute(query)]
    except msgspec.ValidationError as error:
        raise Damaged(f"a schedule is not valid: {error}") from None


def _values(one: Schedule, names: Sequence[str] = Schedule.__struct_fields__[1:]) -> dict[str, Any]:
    return {name: msgspec.to_builtins(getattr(one, name)) for name in names}


def id_of(db: Connection, key: str, *, lock: bool = False) -> int | None:
    query = select(_c.id).where(among(_c.key_digest, [key_digest(key)]))
    found: int | None = db.scalar(query.with_for_update() if lock else query)
    return found


def lock(db: Connection, ids: Collection[int], *, wait: bool = True) -> list[Schedule]:
    query = using_index(_ALL, schedules, "PRIMARY").where(_c.id.in_(ids))
    return _read(db, query.with_for_update(skip_locked=not wait)) if ids else []


def page(db: Connection, after: int, most: int, *, behind: bool = False) -> list[Schedule]:
    query = _ALL.where(_IS_BEHIND) if behind else _ALL
    return _read(db, query.where(_c.id > after).order_by(_c.id).limit(most))


def count_behind(db: Connection) -> int:
    return db.execute(select(func.count()).where(_IS_BEHIND)).scalar_one()


def due(db: Connection, now: int, most: int, *, lock: bool = False) -> Sequence[int]:
    query = _DUE.where(_c.check_at <= now).limit(most)
    return db.scalars(query.with_for_update(skip_locked=True) if lock else query).all()


def insert(db: Connection, new: Schedule) -> bool:
    """False if the key is taken."""
    try:
        db.execute(schedules.insert(), {**_values(new), "key_digest": key_digest(new.given_key)})
    except IntegrityError:
        return False
    return True


def save(db: Connection, one: Schedule) -> None:
    _UPDATE.write(db, {"of_schedule": one.id, **_values(one)})


def save_progress(db: Connection, changed: Collection[Schedule]) -> None:
    packet = Packet(db)
    for one in changed:
        packet.add(_UPDATE, {"of_schedule": one.id, **_values(one, _PROGRESS)})
    packet.send()


def postpone(db: Connection, schedule_id: int, until: int) -> None:
    db.execute(schedules.update().where(_c.id == schedule_id, _c.check_at < until).values(check_at=until))


def wake(db: Connection, schedule_id: int) -> None:
    """It always takes the lock, so either this sees a tick begin to wait, or that tick sees the run's end."""
    db.execute(_WAKE, {"of_schedule": schedule_id})


def delete(db: Connection, one: Schedule) -> None:
    if one.progress.has_backfill:
        db.execute(backfills.delete().where(_b.schedule_id == one.id))
    db.execute(schedules.delete().where(_c.id == one.id))


def declared_by(db: Connection, code_base: str) -> dict[int, int]:
    """When a worker last declared each, by id."""
    return {
        row.id: row.declared_at
        for row in db.execute(select(_c.id, _c.declared_at).where(_c.declared_by == code_base))
    }


def still_declared(db: Connection, key: str) -> bool:
    """False if it is gone, or has been taken over by ``set_schedule``."""
    its = (_c.id == id_of(db, key), _c.declared_by.is_not(None))
    return bool(db.execute(schedules.update().where(*its).values(declared_at=Now())).rowcount)


def not_over(db: Connection, run_ids: Collection[int]) -> set[int]:
    query = select(runs.c.id).where(runs.c.finished_at.is_(None) | (runs.c.compensation == "running"))
    query = using_index(query, runs, "PRIMARY")
    return {one for some in in_batches(run_ids) for one in db.scalars(query.where(runs.c.id.in_(some)))}


def keys_in_use(db: Connection, workflow: str, digests: Sequence[bytes]) -> set[bytes]:
    query = using_index(select(runs.c.key_digest), runs, "queuety_runs_key").where(runs.c.name == workflow)
    given = by_form(runs.c.key_digest, digests)
    return {given[one] for one in db.scalars(query.where(among(runs.c.key_digest, digests)))}


def backfilled(
    db: Connection, schedule_id: int, most: int | None = None, *, held_too: bool = False
) -> Sequence[int]:
    """Oldest first."""
    query = select(_b.tick).where(_b.schedule_id == schedule_id)
    query = query if held_too else query.where(_b.is_held == false())
    return db.scalars(query.order_by(_b.tick).limit(most)).all()


def count_backfilled(db: Connection, schedule_id: int, before: int | None) -> int:
    query = select(func.count()).where(_b.schedule_id == schedule_id)
    return db.execute(query if before is None else query.where(_b.tick < before)).scalar_one()


def add_backfill(db: Connection, schedule_id: int, ticks: Collection[int]) -> None:
    for some in in_batches(ticks):
        db.execute(
            insert_if_absent(backfills),
            [{"schedule_id": schedule_id, "is_held": False, "tick": one} for one in some],
        )


def remove_backfill(db: Connection, schedule_id: int, ticks: Collection[int] | None = None) -> None:
    its = backfills.delete().where(_b.schedule_id == schedule_id)
    db.execute(its if ticks is None else its.where(_b.is_held == false(), _b.tick.in_(ticks)))


def hold_backfill(db: Connection, schedule_id: int, *, is_held: bool) -> None:
    others = _b.is_held == (false() if is_held else true())
    db.execute(backfills.update().where(_b.schedule_id == schedule_id, others).values(is_held=is_held))
