"""Running work on the database: retries that are safe, and one clear error for the rest."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, column, select, table
from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseUnavailable, SetupError
from ...process import PerProcess
from ...values.clock import Clock
from . import urls
from .columns import Now
from .pools import Pools, system_clock
from .prepared import Prepared
from .version import REVISION, VERSION_TABLE

T = TypeVar("T")

MIGRATE = "Run `celery -A <your app> queuety migrate`, or call queuety.migrate()."
_CONTENDED = {1205, 1213}  # lock wait time-out, deadlock
_GONE = {1053, 1290, 1792, 1836, 1927, 2002, 2003, 2006, 2013, 2055, 4031}  # shut down, read-only, cut off
_NO_TABLE = 1146
_CONTENTION_SECONDS = 60
_NOW = Prepared(select(Now()))


class DatabaseBusy(DatabaseUnavailable):
    """The database is up, but somebody holds the locks that we need."""


def _code(error: DBAPIError) -> Any:
    return error.orig.args[0] if error.orig is not None and error.orig.args else None


def is_contention(error: DBAPIError) -> bool:
    return _code(error) in _CONTENDED or str(_code(error)).startswith("database is locked")


def is_disconnect(error: DBAPIError) -> bool:
    return error.connection_invalidated or _code(error) in _GONE


def _is_missing_table(error: DBAPIError) -> bool:
    missing = _code(error) == _NO_TABLE or str(_code(error)).startswith("no such table")
    return missing and "queuety_" in str(error.orig)


def read_clock(db: Connection) -> Clock:
    asked_at = time.monotonic()
    return Clock(_NOW.read(db, {})[0][0], asked_at)


class Database:
    def __init__(self, target: object, stall_seconds: float, clock: Callable[[], int] = system_clock) -> None:
        host_engine = target if isinstance(target, Engine) else None
        self.url = urls.parse(target.url if isinstance(target, Engine | urls.Address) else target)
        address = urls.Address(self.url, target.connect_args if isinstance(target, urls.Address) else {})
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._pools = PerProcess(lambda: Pools(address, host_engine, stall_seconds, clock))
        self._schema_checked = False

    def __str__(self) -> str:
        return urls.show(self.url)

    @property
    def pools(self) -> Pools:
        return self._pools.get()

    def close(self) -> None:
        if pools := self._pools.peek():
            pools.dispose()

    def run(self, work: Callable[[Connection], T], *, wait_for_locks: bool = True) -> T:
        """Each statement commits by itself. ``work`` must be safe to repeat."""
        self.check_schema()
        return self._retrying(self.pools.single, work, _CONTENTION_SECONDS if wait_for_locks else 0)

    def transact(self, work: Callable[[Connection], T], *, repeatable: bool = True) -> T:
        """One transaction. ``repeatable``: doing it twice is harmless, should a COMMIT go unanswered."""
        self.check_schema()

        in_doubt = False

        def commit_after(db: Connection) -> T:
            nonlocal in_doubt
            result = work(db)
            try:
                db.commit()
            except DBAPIError as error:
                in_doubt = in_doubt or is_disconnect(error)
                if in_doubt and not repeatable:
                    raise DatabaseUnavailable from None
                raise
            return result

        try:
            return self._retrying(self.pools.transactions, commit_after, _CONTENTION_SECONDS)
        except DatabaseUnavailable:
            if in_doubt:
                raise DatabaseUnavailable(
                    f"The connection to {self} broke while committing, so the change may or may not be "
                    "stored. Check the run's status before you repeat it."
                ) from None
            raise

    def connect(self, engine: Engine) -> Connection:
        try:
            return engine.connect()
        except DBAPIError as error:
            if self.is_sqlite and is_contention(error):
                raise
            raise self._unavailable(error) from None

    def _retrying(self, engine: Engine, work: Callable[[Connection], T], patience: float) -> T:
        give_up_at = time.monotonic() + patience
        reconnected = False
        while True:
            started = time.monotonic()
            try:
                with self.connect(engine) as db:
                    return work(db)
            except DBAPIError as error:
                if _is_missing_table(error):
                    self._schema_checked = False
                    raise SetupError(f"The workflow tables are missing from {self}. {MIGRATE}") from None
                if is_contention(error):
                    if time.monotonic() >= give_up_at:
                        raise DatabaseBusy(
                            f"Another transaction on {self} is holding rows that this one needs. "
                            "Commit or roll back open transactions, and try again."
                        ) from None
                    time.sleep(random.uniform(0, 0.02))
                elif not is_disconnect(error):
                    raise
                else:
                    engine.dispose()
                    # A pooled connection that died while idle fails at once, and a new one may work.
                    if reconnected or time.monotonic() - started > 10:
                        raise self._unavailable(error) from None
                    reconnected = True

    def _unavailable(self, error: DBAPIError) -> DatabaseUnavailable:
        return DatabaseUnavailable(
            f"Cannot reach the database at {self}: {error.orig}. Check that it is running, "
            "and that its URL (queuety_url) has the right host, port, user, password and database."
        )

    def check_schema(self) -> None:
        """A newer schema passes: migrations only add, so that old code keeps running during a deploy."""
        if self._schema_checked:
            return
        query: Any = select(column("version_num")).select_from(table(VERSION_TABLE))
        found = self._retrying(self.pools.single, lambda db: db.scalar(query), _CONTENTION_SECONDS)
        if not (str(found).isdigit() and int(str(found)) >= REVISION):
            raise SetupError(
                f"The workflow tables in {self} are outdated: they are at revision {found or 'none'}, "
                f"and this release needs {REVISION:04}. {MIGRATE}"
            )
        self._schema_checked = True

    @contextmanager
    def borrow(self, given: Any) -> Iterator[Connection]:
        """Work inside the caller's transaction. If it fails, the savepoint leaves nothing half-written."""
        self.check_schema()
        db = self._callers_connection(given)
        if not db.in_transaction():
            db.begin()
        raw: Any = db.connection.dbapi_connection
        if self.is_sqlite:
            self.pools.teach_clock(db)
            # The sqlite3 module begins only before a write, and a savepoint outside a transaction commits.
            if not raw.in_transaction:
                db.exec_driver_sql("BEGIN IMMEDIATE")
        elif raw.get_autocommit():
            raise SetupError(
                "connection= is in autocommit mode, so it has no transaction to join. Leave it out."
            )
        db.exec_driver_sql("SAVEPOINT queuety")
        try:
            yield db
        except BaseException:
            # A deadlock has already undone the whole transaction, savepoint included.
            with suppress(Exception):
                db.exec_driver_sql("ROLLBACK TO SAVEPOINT queuety")
            raise
        db.exec_driver_sql("RELEASE SAVEPOINT queuety")

    def _callers_connection(self, given: Any) -> Connection:
        db = given.connection() if hasattr(given, "get_bind") else given
        if not isinstance(db, Connection):
            raise SetupError(
                f"connection= must be a SQLAlchemy Connection or Session, or a Django connection; "
                f"got {type(given).__name__}."
            )
        theirs, ours = db.engine.url.database, self.url.database
        if self.is_sqlite:
            theirs, ours = os.path.realpath(theirs or ""), os.path.realpath(ours or "")
        if theirs and theirs != ours:
            raise SetupError(
                f"connection= is on {urls.show(db.engine.url)}, but workflows are stored in {self}. "
                "Both must be the same database."
            )
        return db
