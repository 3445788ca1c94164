"""When each relay was last alive."""

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.dialects import Now, insert_if_absent
from ..tables.schema import relays

BEAT_SECONDS = 5
_c = relays.c
_FORGET_AFTER = 86400 * SECOND


def beat(db: Connection, name: str, now: int) -> None:
    if not db.execute(relays.update().where(_c.name == name).values(beat_at=now)).rowcount:
        db.execute(relays.delete().where(_c.beat_at < now - _FORGET_AFTER))
        db.execute(insert_if_absent(relays), {"name": name, "beat_at": now})


def names_alive(db: Connection, now: int) -> list[str]:
    query = select(_c.name).where(_c.beat_at > now - BEAT_SECONDS * SECOND * 3 // 2)
    return list(db.scalars(query.order_by(_c.name)))


def is_alive(age: float | None, poll_seconds: float) -> bool:
    """Whether a beat this many seconds old shows that its relay still runs."""
    return age is not None and age <= 3 * max(BEAT_SECONDS, poll_seconds)


def seconds_since_last_beat(db: Connection) -> float | None:
    age = db.scalar(select(Now() - func.max(_c.beat_at)))
    return None if age is None else int(age) / SECOND
