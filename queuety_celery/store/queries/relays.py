"""When each relay was last alive."""

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ...values.formats import FORMAT
from ..db.columns import Now, insert_if_absent
from ..tables.schema import relays

BEAT_SECONDS = 5
_c = relays.c
_FORGET_AFTER = 86400 * SECOND


def beat(db: Connection, name: str, now: int) -> None:
    if not db.execute(relays.update().where(_c.name == name).values(seen_at=now)).rowcount:
        db.execute(relays.delete().where(_c.seen_at < now - _FORGET_AFTER))
        db.execute(insert_if_absent(relays), {"name": name, "seen_at": now, "format": FORMAT})


def names_alive(db: Connection, now: int) -> list[str]:
    """Without those of the first release, which neither take turns nor do all of the work."""
    query = select(_c.name).where(_c.format.is_not(None), _c.seen_at > now - BEAT_SECONDS * SECOND * 3 // 2)
    return list(db.scalars(query.order_by(_c.name)))


def is_alive(age: float | None, poll_seconds: float) -> bool:
    """Whether a beat this many seconds old shows that its relay still runs."""
    return age is not None and age <= 3 * max(BEAT_SECONDS, poll_seconds)


def seconds_since_last_beat(db: Connection, *, first_release: bool = False) -> float | None:
    """Of any relay, or only of those of the first release, whose workers leave no other trace."""
    query = select(Now() - func.max(_c.seen_at))
    age = db.scalar(query.where(_c.format.is_(None)) if first_release else query)
    return None if age is None else int(age) / SECOND
