"""A transactional handler's ``atomic()`` block, in which its step is committed too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from django.db import Error, transaction
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from ... import log_context
from ...errors import DatabaseUnavailable, PermanentError, StepTimeout
from ...store.db.database import TAKE_SQLITES_LOCK, Database
from ...store.db.django import lend
from ...worker.shared_transaction import RULE, SharedTransaction
from .guards import OrmGuard, as_ours

log = log_context.get_logger(__name__)

T = TypeVar("T")


class StepBlock:
    """It keeps the ``on_commit`` callbacks back until the step's own work after the commit is done."""

    def __init__(self, django_db: Any) -> None:
        self._db = django_db
        self._atomic = transaction.atomic(django_db.alias)
        self._atomic.__enter__()
        self._is_open = True
        self._earlier = len(django_db.run_on_commit)
        self._callbacks: list[Any] = []

    def commit(self) -> None:
        callbacks = self._db.run_on_commit[self._earlier :]
        del self._db.run_on_commit[self._earlier :]
        self._is_open = False
        self._atomic.__exit__(None, None, None)
        self._callbacks = [callback for _, callback, _ in callbacks]

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._db.needs_rollback = False, True
            try:
                self._atomic.__exit__(None, None, None)
            except Error:
                disconnect(self._db)

    def run_callbacks(self, *, hides_errors: bool) -> None:
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception as error:
                message = "An on_commit callback has raised %s. Its step is committed all the same."
                log.error(message, type(error).__name__, exc_info=None if hides_errors else error)


def disconnect(django_db: Any) -> None:
    with suppress(Error):
        django_db.close()


class TransactionBeside(SharedTransaction):
    """The step commits on a connection of ours. With no ``block``, the ORM cannot write at all."""

    def __init__(
        self, database: Database, django_db: Any, db: Connection | None = None, block: StepBlock | None = None
    ) -> None:
        super().__init__(database, db)
        self._django_db = django_db
        self._block = block

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with super().guarded(), OrmGuard(self._django_db).watching():
                yield
        except StepTimeout:
            raise
        except Exception:
            if self._django_db is not None and self._django_db.closed_in_transaction:
                raise PermanentError(f"The handler has closed Django's connection. {RULE}") from None
            raise

    def close(self) -> None:
        try:
            if self._block:
                self._block.close()
        finally:
            self._close_connection()
        if self._block:
            self._block.run_callbacks(hides_errors=bool(self._database.keys))

    def _close_connection(self) -> None:
        super().close()


class OrmTransaction(TransactionBeside):
    """The step commits on Django's own connection."""

    def __init__(self, database: Database, django_db: Any) -> None:
        block, self._has_limits = None, False
        try:
            block = StepBlock(django_db)
            with django_db.cursor() as cursor:
                if django_db.vendor == "sqlite":
                    cursor.execute(TAKE_SQLITES_LOCK)
                elif django_db.isolation_level != "read committed":
                    cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            db = lend(django_db)
        except (Error, DBAPIError) as error:
            if block:
                block.close()
            disconnect(django_db)
            raise DatabaseUnavailable(
                f"Django's database {django_db.alias!r} cannot begin a step: {error}"
            ) from None
        super().__init__(database, django_db, db, block)

    def commit_after(self, work: Callable[[Connection], T], *, repeatable: bool) -> T:
        assert self._block is not None
        database = self._database
        try:
            self._has_limits = not database.has_one_writer
            database.pools.limit_waits(self.db, True)
            with database.borrow(self.db) as db:
                result = work(db)
            self._block.commit()
        except (Error, DBAPIError) as error:
            ours = error if isinstance(error, DBAPIError) else as_ours(self._django_db, error)
            raise database.translate(ours) or ours from None
        return result

    def _close_connection(self) -> None:
        """Django's connection must not keep our short waits. Only a new one gets its ``init_command``."""
        django_db, is_sound = self._django_db, not self.db.invalidated
        if self._has_limits and is_sound:
            is_sound = (
                "init_command" not in django_db.settings_dict["OPTIONS"] and django_db.connection is not None
            )
            try:
                if is_sound:
                    self._database.pools.limit_waits(self.db, False)
            except DBAPIError:
                is_sound = False
        self.db.close()
        if not is_sound:
            disconnect(django_db)
