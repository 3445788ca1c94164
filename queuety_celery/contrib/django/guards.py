"""Keeping a transactional handler's ORM inside its step's transaction."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created
from sqlalchemy.exc import DBAPIError

from ...errors import PermanentError, RetryAfter, StepTimeout
from ...store.db import causes
from ...store.db.causes import Cause
from ...worker import faults
from ...worker.shared_transaction import RULE, refuse_ending, without_comments

_WRITES = re.compile(
    r"""(?: INSERT | UPDATE | DELETE | REPLACE | MERGE | CREATE | ALTER | DROP | TRUNCATE | RENAME
          | CALL | LOAD | COPY | WITH \b .* \b (?: INSERT | (?<!FOR\s) UPDATE | DELETE ) ) \b""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_DEADLOCK = 1213

# It follows the handler into the threads in which the async ORM works.
_current: ContextVar["OrmGuard | None"] = ContextVar("queuety_orm_guard", default=None)
# A plain thread inherits nothing. While the main thread is in a handler, a new thread is that handler's.
_of_main_thread: list["OrmGuard"] = []


def as_ours(django_db: Any, error: Any) -> DBAPIError:
    """Django's error in the form by which a worker tells whose fault it is."""
    converted = DBAPIError.instance(None, None, error.__cause__ or error, django_db.Database.Error)
    assert isinstance(converted, DBAPIError)
    return converted


def _wrapper(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if (guard := _current.get()) is None or not guard.is_watching:
        for one in _of_main_thread:
            one.check_thread(str(sql))
        return execute(sql, params, many, context)
    guard.check(context["connection"], str(sql))
    try:
        return execute(sql, params, many, context)
    except Error as error:
        guard.note(context["connection"], error)
        raise


def _watch(connection: Any, **_: Any) -> None:
    if _wrapper not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _wrapper)  # execute_wrapper() takes its own off the end


class OrmGuard:
    def __init__(self, django_db: Any) -> None:
        """``django_db`` is the step's connection, or None if Django has none to the workflows' database."""
        self._db = django_db
        self._trouble: tuple[Exception, DBAPIError] | None = None
        """The last error on that connection for which its statement was not to blame."""
        self.is_watching = False

    def check(self, django_db: Any, sql: str) -> None:
        if django_db is self._db:
            refuse_ending(sql)
        elif self._db is not None and django_db.alias == self._db.alias:
            raise PermanentError(
                "A transactional handler cannot use the ORM from async code or from another thread, since "
                "that has a connection of its own. Make it a plain function."
            )
        elif _WRITES.match(without_comments(sql)):
            raise PermanentError(
                f"A transactional handler cannot write to the database {django_db.alias!r}, since its step "
                "commits in another. Write there in a step of its own that is safe to repeat."
            )

    def check_thread(self, sql: str) -> None:
        if threading.current_thread() not in self._older_threads and _WRITES.match(without_comments(sql)):
            raise PermanentError(
                "A transactional handler cannot write through the ORM from another thread, since that has a "
                "connection of its own. Write in the handler's own thread."
            )

    def note(self, django_db: Any, error: Exception) -> None:
        if (
            django_db is self._db
            and causes.of_any_statement(ours := as_ours(django_db, error)) is not Cause.STATEMENT
        ):
            self._trouble = self._trouble if self._has_lost_transaction() else (error, ours)

    def _has_lost_transaction(self) -> bool:
        ours: Any = self._trouble and self._trouble[1]
        return bool(ours) and (ours.orig.args[:1] == (_DEADLOCK,) or causes.is_cut_off(ours))

    @contextmanager
    def watching(self) -> Iterator[None]:
        connection_created.connect(_watch)
        for one in connections.all(initialized_only=True):
            _watch(one)
        token, self.is_watching = _current.set(self), True
        if is_main := threading.current_thread() is threading.main_thread():
            self._older_threads = set(threading.enumerate())
            _of_main_thread.append(self)
        try:
            yield
        except StepTimeout:
            raise
        except Exception as error:
            is_behind = self._trouble and self._trouble[0] in faults.chain_of(error)
            if self._trouble and (
                self._has_lost_transaction()
                or (is_behind and not isinstance(error, PermanentError | RetryAfter))
            ):
                raise self._trouble[1] from error
            raise
        finally:
            self.is_watching = False
            _current.reset(token)
            if is_main:
                _of_main_thread.remove(self)
        is_doomed = self._db is not None and self._db.needs_rollback
        if self._trouble and (is_doomed or self._has_lost_transaction()):
            raise self._trouble[1]  # the handler has caught it, but its writes are gone
        if is_doomed:
            raise PermanentError(
                "The handler returned, but Django has marked its transaction for a rollback. Catch a "
                f"database error only around an atomic() block of your own. {RULE}"
            )
