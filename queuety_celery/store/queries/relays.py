"""When each relay was last alive."""

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.dialects import Now, insert_if_absent
from ..tables.schema import relays

BEAT_SECONDS = 5
_BETWEEN_ANY_TWO_BEATS = 3 * SECOND // 2
_FORGET_AFTER, _RECENT = 600 * SECOND, 120 * SECOND
_c = relays.c
_ALIVE_UNTIL = _c.beat_at + func.coalesce(_c.beat_every, 0) * 1.5
COUNT_ALIVE = select(func.count()).where(Now() < _ALIVE_UNTIL).scalar_subquery()


def beat_interval(count: int) -> int:
    """For each of so many relays. Together, a large number beat no more often than a few."""
    return max(BEAT_SECONDS * SECOND, count * _BETWEEN_ANY_TWO_BEATS)


def beat(db: Connection, name: str, now: int, every: int = BEAT_SECONDS * SECOND) -> None:
    values = {"beat_at": now, "beat_every": every}
    if not db.execute(relays.update().where(_c.name == name).values(values)).rowcount:
        db.execute(relays.delete().where(now - _FORGET_AFTER > _ALIVE_UNTIL))
        db.execute(insert_if_absent(relays), {"name": name, **values})


def mark_stopped(db: Connection, name: str) -> None:
    db.execute(relays.update().where(_c.name == name).values(beat_every=0))


def alive_and_gone(db: Connection, now: int) -> tuple[set[str], bool]:
    """The names of the relays that are alive, and whether another has stopped in the last two minutes."""
    recent = db.execute(select(_c.name, now < _ALIVE_UNTIL).where(now - _RECENT < _ALIVE_UNTIL)).all()
    alive = {name for name, is_alive in recent if is_alive}
    return alive, len(alive) < len(recent)


def is_alive(age: float | None, poll_seconds: float) -> bool:
    """Whether a beat this many seconds old shows that its relay still runs."""
    return age is not None and age <= 3 * max(BEAT_SECONDS, poll_seconds)


def seconds_since_last_beat(db: Connection) -> float | None:
    age = db.scalar(select(Now() - func.max(_c.beat_at)))
    return None if age is None else int(age) / SECOND
