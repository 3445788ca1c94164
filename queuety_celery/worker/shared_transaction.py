"""The transaction that a ``transactional=True`` handler shares with the commit of its result."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError

from ..errors import DatabaseUnavailable, PermanentError, StepTimeout
from ..store.db import causes
from ..store.db.causes import Cause
from ..store.db.database import Database
from . import faults

T = TypeVar("T")

RULE = "A transactional handler's writes commit with its step, so it must not commit, roll back or run DDL."
_COMMENTS = re.compile(r"(?:\s|/\*M?!\d*|/\*.*?\*/|(?:--|#)[^\n]*)*", re.DOTALL)
# MySQL commits before it runs most of these, so they must never reach it.
_ENDS_TRANSACTION = re.compile(
    r"""(?: COMMIT | END | BEGIN | START | XA | ROLLBACK (?!\s+(?:WORK\s+|TRANSACTION\s+)?TO\b)
          | (?:CREATE|DROP) (?!\s+TEMPORARY\s+TABLE\b) | ALTER | RENAME | TRUNCATE | GRANT | REVOKE
          | LOCK | UNLOCK | FLUSH | OPTIMIZE | REPAIR | (?:ANALYZE|CHECK)\s+TABLE
          | SET\s+(?:SESSION\s+|LOCAL\s+|@@(?:\w+\.)?)?AUTOCOMMIT )\b""",
    re.IGNORECASE | re.VERBOSE,
)


class SharedTransaction:
    def __init__(self, database: Database, db: Connection | None = None) -> None:
        self._database = database
        self.db = db or database.connect(database.pools.long_work)
        self.has_ended_early = False
        """A commit may have got past the guards."""

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Makes sure that the handler leaves the transaction that it found, with nothing committed."""
        from . import orm_sessions  # only a program with such handlers pays for importing the ORM

        db = self.db
        transaction = db.begin()
        db.exec_driver_sql("SAVEPOINT queuety_handler")
        event.listen(db, "commit", _refuse_commit)
        event.listen(db, "before_cursor_execute", _refuse_ending)
        try:
            with orm_sessions.flushed(db):
                yield
        except StepTimeout:
            try:
                if transaction.is_active and not db.invalidated:
                    self._require_savepoint()
            except DBAPIError:
                db.invalidate()  # the time-out has cut a statement short, which is no outage
            raise
        except Exception as error:
            if transaction.is_active and not db.invalidated and faults.database_error_behind(error) is None:
                self._require_savepoint()
            raise
        finally:
            event.remove(db, "commit", _refuse_commit)
            event.remove(db, "before_cursor_execute", _refuse_ending)
        if not transaction.is_active:
            raise PermanentError(RULE)
        if db.invalidated:
            raise DatabaseUnavailable("The handler's connection broke, and the handler went on without it.")
        self._require_savepoint()

    def _require_savepoint(self) -> None:
        """Without it, another attempt could write twice."""
        try:
            self.db.exec_driver_sql("RELEASE SAVEPOINT queuety_handler")
        except DBAPIError as error:
            if causes.of_any_statement(error) is Cause.OUTAGE:
                raise
            self.has_ended_early = True
            raise PermanentError(
                "The handler's transaction ended while it ran, so check what it wrote before you retry. "
                f"{RULE} It must also let a deadlock's error propagate."
            ) from None

    def commit_after(self, work: Callable[[Connection], T], *, repeatable: bool) -> T:
        """As ``Database.transact``, but there is no second try: that would lack the handler's writes."""
        return self._database.finish_long_work(self.db, work)

    def close(self) -> None:
        """Whatever is not committed is undone before the connection is used again."""
        with self.db as db:
            # After a COMMIT that raised, SQLAlchemy takes the transaction for ended and sends no ROLLBACK.
            transaction = db.get_transaction()
            if not db.closed and transaction is not None and not transaction.is_active:
                db.invalidate()
            elif not db.closed and not db.invalidated:
                try:
                    self._database.pools.limit_waits(db, False)
                    db.rollback()
                except DBAPIError:
                    db.invalidate()


def _refuse_commit(db: Connection) -> None:
    if not db.invalidated:
        db.invalidate()  # so that the writes are gone whatever the handler does with the error
    raise PermanentError(RULE)


def _refuse_ending(db: Connection, cursor: Any, statement: str, *rest: Any) -> None:
    refuse_ending(statement)


def without_comments(statement: str) -> str:
    """From its first keyword on."""
    comments = _COMMENTS.match(statement)
    return statement[comments.end() if comments else 0 :]


def refuse_ending(statement: str) -> None:
    if found := _ENDS_TRANSACTION.match(without_comments(statement)):
        raise PermanentError(f"{found[0].upper()} is refused. {RULE}")
