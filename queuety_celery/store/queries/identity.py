"""Whether this database shares a queue with another."""

from sqlalchemy import Connection, select

from ...values.clock import SECOND
from ..db.dialects import Now
from ..tables.schema import identity

_REMEMBERED = 300 * SECOND
_c = identity.c


def note_shared_queue(db: Connection, queue: str) -> None:
    db.execute(identity.update().where(_c.id == 1).values(shared_queue=queue, shared_at=Now()))


def shared_queue(db: Connection) -> str | None:
    """The one on which a worker has lately met another database's message or worker."""
    found: str | None = db.scalar(select(_c.shared_queue).where(_c.shared_at > Now() - _REMEMBERED))
    return found


def describe_sharing(queue: str) -> str:
    return (
        f"The queue {queue!r} is shared with the workflows of another database, so both wait for messages "
        "that the other's workers took. Give each deployment its own queue, Redis database or virtual host."
    )
