"""What each worker last said about itself."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from ...values.clock import SECOND
from ..db.database import read_clock
from ..db.dialects import Now, insert_if_absent
from ..tables.schema import workers

_SHORTEST_BEAT, _BETWEEN_ANY_TWO_BEATS = 3 * SECOND, SECOND
_FORGET_AFTER = 86400 * SECOND
_c = workers.c
# Until it has missed three beats.
_IS_ALIVE = _c.seen_at + func.coalesce(_c.beat_every, _SHORTEST_BEAT) * 3 + SECOND > Now()
_COUNT_ALIVE = select(func.count()).where(_IS_ALIVE)


@dataclass(frozen=True)
class Worker:
    name: str
    queues: list[str]
    """Those that it consumes now."""
    format: int
    pool: str
    concurrency: int
    key_names: list[str] | None = None
    """Of its encryption keys."""


def beat(db: Connection, worker_id: str, worker: Worker) -> float:
    """Seconds until its next beat. Together, a large number of workers beat no more often than a few."""
    every = max(_SHORTEST_BEAT, db.execute(_COUNT_ALIVE).scalar_one() * _BETWEEN_ANY_TWO_BEATS)
    values = {**vars(worker), "seen_at": Now(), "beat_every": every}
    if not db.execute(workers.update().where(_c.id == worker_id).values(values)).rowcount:
        db.execute(insert_if_absent(workers).values(id=worker_id, **values))
        db.execute(workers.delete().where(_c.seen_at < read_clock(db).reading - _FORGET_AFTER))
    return every / SECOND


def remove(db: Connection, worker_id: str) -> None:
    db.execute(workers.delete().where(_c.id == worker_id))


def alive(db: Connection) -> list[Worker]:
    columns = (_c.name, _c.queues, _c.format, _c.pool, _c.concurrency, _c.key_names)
    return [Worker(*row) for row in db.execute(select(*columns).where(_IS_ALIVE))]


def names(db: Connection) -> set[str]:
    """Also of those that went silent in the last day."""
    return set(db.scalars(select(_c.name).distinct()))
