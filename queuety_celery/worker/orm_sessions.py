"""Flushing the ORM sessions that a transactional handler has put on its connection."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

_by_connection: WeakKeyDictionary[Connection, list[Session]] = WeakKeyDictionary()


@contextmanager
def flushed(db: Connection) -> Iterator[None]:
    """What a session on this connection has pending at the end of the block is written then."""
    sessions = _by_connection[db] = []
    try:
        yield
        for session in sessions:
            session.flush()
    finally:
        del _by_connection[db]
        for session in sessions:
            vars(session).pop("close", None)


@event.listens_for(Session, "after_transaction_create")
def _watch(session: Session, transaction: SessionTransaction) -> None:
    """A session begins its transaction when it is first given an object, long before any statement."""
    sessions = _by_connection.get(session.bind) if isinstance(session.bind, Connection) else None
    if sessions is None or session in sessions:
        return
    sessions.append(session)
    close = session.close

    # Leaving `with Session(...)` would drop what is pending, and no event comes before that.
    def flush_and_close() -> None:
        try:
            if sys.exc_info()[0] is None:
                session.flush()
        finally:
            close()

    vars(session)["close"] = flush_and_close
