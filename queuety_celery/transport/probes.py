"""Telling a lost message from a long queue.

When jobs have waited longer than the republish interval, one tiny task follows them through their queue
at their priority. Queues are first in, first out: a job still unclaimed when it arrives has lost its
message, or is stuck in a busy worker's prefetch buffer. Only those are published again.
"""

from contextlib import suppress
from uuid import uuid4

from ..store.db.database import Database
from ..store.queries import lanes, outbox
from ..values.clock import SECOND
from .messages import DATABASE_HEADER, PROBE_TASK, Message
from .publisher import BrokerDown, Publisher

_LONGEST_PAUSE = 3600 * SECOND


def send_where_overdue(
    database: Database, publisher: Publisher, interval: int, now: int, overdue_at: int
) -> None:
    """A job is overdue if its ``check_at`` is not after ``overdue_at``."""
    for queue, priority, waiting in database.run(lambda db: outbox.overdue_lanes(db, overdue_at)):
        with suppress(BrokerDown):
            _probe(database, publisher, interval, (now, overdue_at), queue, priority, waiting)


def _probe(
    database: Database,
    publisher: Publisher,
    interval: int,
    times: tuple[int, int],
    queue: str,
    priority: str,
    waiting: int,
) -> None:
    now, overdue_at = times
    last, unanswered = database.run(lambda db: lanes.last_probe(db, queue, priority))
    if unanswered:
        if now - last < interval:
            return
        if (depth := publisher.depth(queue)) == 0:
            unanswered = 0  # the earlier probes are not in the queue either
        else:
            # They are probably still queued. Never let probes outnumber the real work, ours or the host's.
            doubled = min(interval << min(unanswered, 20), _LONGEST_PAUSE)
            if now - last < (doubled if unanswered < max(waiting, depth - unanswered) else _LONGEST_PAUSE):
                return
    if database.run(lambda db: lanes.note_probe_if_first(db, queue, priority, last, now, unanswered + 1)):
        headers = {DATABASE_HEADER: database.identity}
        probe = Message(
            PROBE_TASK, (queue, priority, now, overdue_at), str(uuid4()), queue, priority, own_headers=headers
        )
        if not (receipt := publisher.publish([probe])).sent or receipt.dropped:
            database.run(lambda db: lanes.note_probe_if_first(db, queue, priority, now, last, unanswered))


def arrived(database: Database, queue: str, priority: str, sent_at: int, overdue_at: int) -> int:
    """How many jobs the probe overtook."""
    overtaken = 0
    while found := database.transact(lambda db: outbox.resend_overdue(db, queue, priority, overdue_at)):
        overtaken += found
    database.run(lambda db: lanes.note_answer(db, queue, priority, sent_at))
    return overtaken
