"""When each relay was last alive."""

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.columns import Now, insert_if_absent
from ..tables.schema import relays

_c = relays.c
_FORGET_AFTER = 86400 * SECOND


def beat(db: Connection, name: str, now: int) -> None:
    if not db.execute(relays.update().where(_c.name == name).values(seen_at=now)).rowcount:
        db.execute(relays.delete().where(_c.seen_at < now - _FORGET_AFTER))
        db.execute(insert_if_absent(relays), {"name": name, "seen_at": now})


def seconds_since_last_beat(db: Connection) -> float | None:
    age = db.scalar(select(Now() - func.max(_c.seen_at)))
    return None if age is None else int(age) / SECOND
