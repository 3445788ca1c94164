"""When each relay was last alive."""

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.dialects import Now, insert_if_absent
from ..tables.schema import relays

BEAT_SECONDS = 5
_c = relays.c
_FORGET_AFTER, _RECENT = 86400 * SECOND, 120 * SECOND


def beat(db: Connection, name: str, now: int) -> None:
    if not db.execute(relays.update().where(_c.name == name).values(beat_at=now)).rowcount:
        db.execute(relays.delete().where(_c.beat_at < now - _FORGET_AFTER))
        db.execute(insert_if_absent(relays), {"name": name, "beat_at": now})


def alive_and_gone(db: Connection, now: int) -> tuple[list[str], bool]:
    """The names of the relays that are alive, and whether another has stopped in the last two minutes."""
    recent = db.execute(select(_c.name, _c.beat_at).where(_c.beat_at > now - _RECENT).order_by(_c.name)).all()
    alive = [name for name, beat_at in recent if beat_at > now - BEAT_SECONDS * SECOND * 3 // 2]
    return alive, len(alive) < len(recent)


def is_alive(age: float | None, poll_seconds: float) -> bool:
    """Whether a beat this many seconds old shows that its relay still runs."""
    return age is not None and age <= 3 * max(BEAT_SECONDS, poll_seconds)


def seconds_since_last_beat(db: Connection) -> float | None:
    age = db.scalar(select(Now() - func.max(_c.beat_at)))
    return None if age is None else int(age) / SECOND
