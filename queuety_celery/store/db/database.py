"""Running work on the database: retries that are safe, and one clear error for the rest."""

import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from typing import Any, Protocol, TypeVar, cast

from sqlalchemy import Connection, Engine, column, event, func, literal, select, table
from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseBusy, DatabaseUnavailable, QueuetyError, SetupError
from ...process import PerProcess
from ...values.clock import Clock, system_clock
from . import causes, clusters, encryption, hash_keys, packets, sealed_headers, urls
from .causes import Cause
from .dialects import Now
from .encryption import Keys
from .hex_parameters import without_bytes
from .pools import Pools, wants_autocommit
from .prepared import Prepared
from .version import REVISION, VERSION_TABLE

T = TypeVar("T")

MIGRATE = "Run `celery -A <your app> queuety migrate`, or call queuety.migrate()."
TAKE_SQLITES_LOCK = "UPDATE queuety_identity SET id = id WHERE 0"
"""A transaction that reads first is refused the lock if another has written since, and does not wait."""
_CONTENTION_SECONDS = 60
_NOW = Prepared(select(Now()))

off_the_loop: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar(
    "queuety_off_loop", default=None
)
"""Set while an event loop's thread works on a caller's connection. It does other work in another thread."""


class Query(Protocol):
    """Runs a read on some connection."""

    def __call__(self, work: Callable[[Connection], T], /) -> T: ...


class DatabaseRefused(DatabaseUnavailable):
    """The server takes some writes, perhaps, but not this one."""


def read_clock(db: Connection) -> Clock:
    asked_at = time.monotonic()
    return Clock(_NOW.read(db, {})[0][0], asked_at)


@contextmanager
def _savepoint(db: Connection) -> Iterator[None]:
    db.exec_driver_sql("SAVEPOINT queuety")

    # A listener of its own, since the connection may be one of ours.
    def check(_: Any, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> tuple[str, Any]:
        sql, parameters = without_bytes(db, sql, parameters, many=many)
        packets.check(db, cursor, sql, parameters, context, many)
        return sql, parameters

    event.listen(db, "before_cursor_execute", check, retval=True)
    try:
        yield
    except BaseException:
        # A deadlock has already undone the whole transaction, savepoint included.
        with suppress(Exception):
            db.exec_driver_sql("ROLLBACK TO SAVEPOINT queuety")
        raise
    finally:
        event.remove(db, "before_cursor_execute", check)
    db.exec_driver_sql("RELEASE SAVEPOINT queuety")


@contextmanager
def _in_own_schema(db: Connection) -> Iterator[None]:
    """A caller's ``schema_translate_map`` is for its own tables, such as those of a tenant."""
    if theirs := db.get_execution_options().get("schema_translate_map"):
        db.execution_options(schema_translate_map=None)
    try:
        yield
    finally:
        if theirs:
            db.execution_options(schema_translate_map=theirs)


class Database:
    def __init__(
        self,
        target: object,
        stall_seconds: float,
        clock: Callable[[], int] = system_clock,
        *,
        pool_size: int = 10,
        keys: Sequence[str | bytes] = (),
    ) -> None:
        self.keys = Keys(keys) if keys else None
        host_engine = target if isinstance(target, Engine) else None
        if hasattr(target, "sync_engine"):
            raise SetupError("Workers cannot use an AsyncEngine. Pass its URL, engine.url, instead.")
        if host_engine:
            urls.require_usable(host_engine.url, "The Engine")
        given = target.url if isinstance(target, Engine) else target
        address = given if isinstance(given, urls.Address) else urls.Address(urls.parse(given))
        self.url = address.url
        self._is_sqlite = self.url.get_backend_name() == "sqlite"
        self.has_one_writer = self._is_sqlite
        """While one connection is writing, no other can, so a process must not wait for its own."""
        self._pools = PerProcess(lambda: Pools(address, host_engine, stall_seconds, clock, pool_size))
        self._schema_checked = False
        self._cluster: clusters.Cluster | None = None
        self.outage_at = -math.inf
        """When this process last met an outage, by ``time.monotonic``."""
        self.identity = ""
        """Tells this database's messages from another's. It is read with the schema's revision."""

    def __str__(self) -> str:
        return urls.show(self.url)

    @property
    def pools(self) -> Pools:
        return self._pools.get()

    def close(self) -> None:
        if pools := self._pools.peek():
            pools.dispose()

    def keep_connections_for(self, seconds: float) -> None:
        """Reconnect less often. In Galera, old connections would keep the role from the proxy's new node."""
        if not isinstance(self._cluster, clusters.Galera):
            self.pools.lifetime_seconds = seconds

    def before_fork(self) -> None:
        if self._is_sqlite:
            self.close()  # its record of its file locks must not cross a fork

    @property
    def key_names(self) -> list[str]:
        """Of the keys that this process encrypts with, the newest first."""
        return self.keys.names if self.keys else []

    def conceal(self, digest: str) -> str:
        """A hash of users' values as it may be stored. With keys, nobody can check a guess against it."""
        return self.keys.conceal(digest) if self.keys else digest

    def seal_headers(self, text: str) -> str:
        """A run's encoded headers as they are stored and sent."""
        return sealed_headers.seal(text, self.keys) if self.keys else text

    def open_headers(self, text: str | None) -> str | None:
        return text and sealed_headers.opened(text, self.keys)

    def run(self, work: Callable[[Connection], T]) -> T:
        """For reads, and for writes that are safe to repeat.

        In a transaction, because a proxy may send any other read to a replica that lags.
        """
        self.check_schema()
        return self._run(work)

    def _run(self, work: Callable[[Connection], T]) -> T:
        def commit_after(db: Connection) -> T:
            result = work(db)
            db.commit()
            return result

        return self._retrying(self.pools.single, commit_after, _CONTENTION_SECONDS)

    def run_autocommit(self, work: Callable[[Connection], T], *, patience: float = 1) -> T:
        """Saves the round trip of a commit. ``work`` must be safe to repeat, and lock what it reads."""
        self.check_schema()
        return self._retrying(self.pools.single, work, patience, autocommit=True)

    def transact(
        self,
        work: Callable[[Connection], T],
        *,
        repeatable: bool = True,
        patience: float = _CONTENTION_SECONDS,
        pool: Engine | None = None,
    ) -> T:
        """One transaction, tried again for ``patience`` seconds while others hold its locks.

        ``repeatable``: doing it twice is harmless, should a COMMIT go unanswered.
        """
        self.check_schema()

        in_doubt = False

        def commit_after(db: Connection) -> T:
            nonlocal in_doubt
            result = work(db)
            try:
                db.commit()
            except DBAPIError as error:
                in_doubt = in_doubt or causes.is_cut_off(error)
                db.invalidate()  # SQLAlchemy takes the transaction for ended, and would send no ROLLBACK
                if in_doubt and not repeatable:
                    raise DatabaseUnavailable from None
                raise
            return result

        try:
            return self._retrying(pool or self.pools.transactions, commit_after, patience)
        except DatabaseUnavailable:
            if in_doubt:
                raise DatabaseUnavailable(
                    f"The connection to {self} broke while committing, so the change may or may not be "
                    "stored. Check the run's status before you repeat it."
                ) from None
            raise

    def finish_long_work(self, db: Connection, work: Callable[[Connection], T]) -> T:
        """Add ``work`` to the open transaction of a ``long_work`` connection, and commit it."""
        try:
            self.admit_foreign(db)
            self.pools.limit_waits(db, True)
            with self.using_keys():
                result = work(db)
            db.commit()
        except DBAPIError as error:
            raise self.translate(error) or error from None
        return result

    def connect(self, engine: Engine, *, autocommit: bool = False) -> Connection:
        token = wants_autocommit.set(autocommit)
        try:
            db = engine.connect()
        except DBAPIError as error:
            if self._is_sqlite and causes.of_our_statement(error) is Cause.CONTENTION:
                raise
            raise self._unreachable(error) from None
        finally:
            wants_autocommit.reset(token)
        if self._cluster:
            self._admit(self._cluster, db)
        return db

    def _admit(self, cluster: clusters.Cluster, db: Connection) -> None:
        try:
            cluster.admit(db, is_ours=True)
        except BaseException as error:
            db.invalidate()  # the next connection may lead to the right server
            db.close()
            if isinstance(error, DatabaseUnavailable):
                self.outage_at = time.monotonic()
            raise

    def admit_foreign(self, db: Connection) -> None:
        """For a connection that is in a transaction already, and is about to change runs."""
        if isinstance(self._cluster, clusters.Galera):
            self._run(lambda _: None)  # which renews the role
            self._cluster.admit(db, is_ours=False)

    def _retrying(
        self, engine: Engine, work: Callable[[Connection], T], patience: float, *, autocommit: bool = False
    ) -> T:
        if elsewhere := off_the_loop.get():
            return cast(T, elsewhere(partial(self._retrying, engine, work, patience, autocommit=autocommit)))
        if self.keys is not encryption.in_use.get():
            with self.using_keys():
                return self._retrying(engine, work, patience, autocommit=autocommit)
        give_up_at = time.monotonic() + patience
        reconnected = False
        while True:
            started = time.monotonic()
            try:
                with self.connect(engine, autocommit=autocommit) as db:
                    return work(db)
            except DBAPIError as error:
                if (ours := self.translate(error)) is None:
                    raise
                cause = causes.of_our_statement(error)
                if cause is Cause.CONTENTION and time.monotonic() < give_up_at:
                    time.sleep(random.uniform(0, 0.02))
                elif cause is Cause.OUTAGE and not reconnected and time.monotonic() - started <= 10:
                    # A connection that died while idle, or leads to a demoted server, fails at once.
                    reconnected = True
                else:
                    raise ours from None

    @contextmanager
    def using_keys(self) -> Iterator[None]:
        token = encryption.in_use.set(self.keys)
        try:
            yield
        finally:
            encryption.in_use.reset(token)

    def translate(self, error: DBAPIError) -> QueuetyError | None:
        """What callers are told of an error in one of our statements. None if it is a bug of ours."""
        self.reconnect_after(error)
        if causes.is_missing_table(error):
            self._schema_checked = False
            return SetupError(f"The workflow tables are missing from {self}. {MIGRATE}")
        if causes.is_packet_too_large(error):
            return packets.PacketTooLarge.because("its statement is longer than max_allowed_packet")
        match causes.of_our_statement(error):
            case Cause.CONTENTION:
                return DatabaseBusy(
                    f"Another transaction on {self} is holding rows that this one needs. Commit or roll "
                    "back open transactions, and try again. If it is your own, pass it as connection=."
                )
            case Cause.OUTAGE:
                if causes.is_cut_off(error):
                    return self._unreachable(error)
                return DatabaseUnavailable(
                    f"The database at {self} takes no writes: {error.orig}. Unless a switchover is under "
                    "way, check that queuety_url leads to the primary, and that read_only is off."
                )
            case Cause.REFUSAL:
                return DatabaseRefused(
                    f"The database at {self} refused a statement: {error.orig}. Check its disk, its settings "
                    "and the user's privileges; `queuety doctor` helps with that."
                )
        return None

    def reconnect_after(self, error: DBAPIError) -> None:
        """After an outage the address may lead to another server, while the old one still answers reads."""
        if causes.of_any_statement(error) is Cause.OUTAGE:
            self.outage_at = time.monotonic()
            self.close()

    def _unreachable(self, error: DBAPIError) -> DatabaseUnavailable:
        self.outage_at = time.monotonic()
        return DatabaseUnavailable(
            f"Cannot reach the database at {self}: {error.orig}. Check that it is running, "
            "and that its URL (queuety_url) has the right host, port, user, password and database."
        )

    def check_schema(self) -> None:
        """A newer schema passes. A migration that this code cannot work with makes its statements fail."""
        if self._schema_checked:
            return
        query: Any = select(column("version_num")).select_from(table(VERSION_TABLE))
        found = self._run(lambda db: db.scalar(query))
        if not (str(found).isdigit() and int(str(found)) >= REVISION):
            raise SetupError(
                f"The workflow tables in {self} are outdated: they are at revision {found or 'none'}, "
                f"and this release needs {REVISION:04}. {MIGRATE}"
            )
        self._cluster = self._run(clusters.of_server)
        self.read_identity()
        if self.keys is not None:
            self._run(partial(hash_keys.adopt, keys=self.keys))
        self._schema_checked = True

    def read_identity(self) -> str:
        """With the database's name, so that a copy that is restored under another name differs too."""
        name = literal("") if self._is_sqlite else func.database()
        query: Any = select(column("token"), name).select_from(table("queuety_identity"))
        rows = self._run(lambda db: [*map(tuple, db.execute(query))])
        self.identity = sha256(repr(rows).encode()).hexdigest()[:16]
        return self.identity

    @contextmanager
    def borrow(self, given: Any) -> Iterator[Connection]:
        """Work inside the caller's transaction. If it fails, the savepoint leaves nothing half-written."""
        self.check_schema()
        db = self._callers_connection(given)
        if not db.in_transaction():
            db.begin()
        raw: Any = db.connection.driver_connection
        if self._is_sqlite:
            self.pools.teach_clock(db)
            # The sqlite3 module begins only before a write, and a savepoint outside a transaction commits.
            if not raw.in_transaction:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                db.exec_driver_sql(TAKE_SQLITES_LOCK)
        elif raw.get_autocommit():
            message = "connection= is in autocommit mode, so it has no transaction to join. Leave it out."
            raise SetupError(message)
        try:
            self.admit_foreign(db)
            with _savepoint(db), _in_own_schema(db), self.using_keys():
                yield db
        except DBAPIError as error:
            # A deadlock has undone the caller's writes too, and their own retry loop knows that error.
            if causes.of_our_statement(error) is Cause.CONTENTION or not (ours := self.translate(error)):
                raise
            raise ours from error

    def _callers_connection(self, given: Any) -> Connection:
        db = given.connection() if hasattr(given, "get_bind") else given
        if not isinstance(db, Connection):
            raise SetupError(
                f"connection= must be a SQLAlchemy Connection or Session, or a Django connection; "
                f"got {type(given).__name__}."
            )
        urls.require_usable(db.engine.url, "connection=", may_be_async=True)
        theirs, ours = db.engine.url.database, self.url.database
        if self._is_sqlite:
            theirs, ours = os.path.realpath(theirs or ""), os.path.realpath(ours or "")
        if theirs and theirs != ours:
            raise SetupError(
                f"connection= is on {urls.show(db.engine.url)}, but workflows are stored in {self}. "
                "Both must be the same database."
            )
        return db
