"""When each queue and priority was last probed, shared by all relays."""

from sqlalchemy import Connection, select

from ..db.dialects import insert_if_absent
from ..tables.schema import lanes

_c = lanes.c


def last_probe(db: Connection, queue: str, priority: str) -> tuple[int, int]:
    """When the last probe went out, and how many have gone out since one arrived. It makes a missing row."""
    query = select(_c.probed_at, _c.unanswered).where(_c.queue == queue, _c.priority == priority)
    if row := db.execute(query).first():
        return row.probed_at, row.unanswered
    db.execute(insert_if_absent(lanes).values(queue=queue, priority=priority, probed_at=0, unanswered=0))
    return 0, 0


def note_probe_if_first(
    db: Connection, queue: str, priority: str, last: int, now: int, unanswered: int
) -> bool:
    statement = lanes.update().where(_c.queue == queue, _c.priority == priority, _c.probed_at == last)
    return db.execute(statement.values(probed_at=now, unanswered=unanswered)).rowcount == 1


def note_answer(db: Connection, queue: str, priority: str, sent_at: int) -> None:
    statement = lanes.update().where(_c.queue == queue, _c.priority == priority, _c.probed_at <= sent_at)
    db.execute(statement.values(unanswered=0))
