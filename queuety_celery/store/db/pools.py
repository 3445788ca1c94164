"""The connection pools of one process, set up so that a statement costs one round trip."""

import inspect
import time
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from math import ceil
from typing import Any, cast

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.exc import DisconnectionError, NoSuchModuleError
from sqlalchemy.pool import QueuePool

from ...errors import SetupError
from . import packets
from .prepared import MULTI_STATEMENTS
from .sharing import Quota, SharingPool
from .urls import Address

_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 30
_LOCK_WAIT_SECONDS = 2
_OPENED_AT, _USED_AT = "queuety_opened_at", "queuety_used_at"
_DIALECT_OPTIONS = inspect.signature(DefaultDialect.__init__).parameters
_SKIP_NEEDLESS_ROLLBACK = dict.fromkeys(_DIALECT_OPTIONS.keys() & {"skip_autocommit_rollback"}, True)

# Switching a connection's mode costs a round trip, so the pool is told which mode will be wanted.
wants_autocommit = ContextVar("queuety_autocommit", default=False)


class Pools:
    """``transactions`` is for the write path, and ``single`` for statements that commit by themselves.
    ``long_work`` is for work of unknown length, and has no time-outs. ``leases`` is never busy with others.
    """

    def __init__(
        self,
        address: Address,
        host_engine: Engine | None,
        stall_seconds: float,
        clock: Callable[[], int],
        size: int,
    ) -> None:
        self._url = url = address.url
        self._connect_args = address.connect_args
        self._clock = clock
        self.lifetime_seconds = 0.0
        """A connection in steady use is kept for at least this long."""
        self._stall_seconds = max(ceil(stall_seconds), 10)
        self._longest_idle = self._stall_seconds / 2
        self._host_pool = host_engine.pool.recreate() if host_engine else None
        if url.get_backend_name() == "sqlite":
            self.single = self._sqlite()
            self.transactions = self.long_work = self.leases = self._sqlite()
            # Taking the write lock first stands in for SELECT ... FOR UPDATE.
            event.listen(self.transactions, "begin", lambda db: db.exec_driver_sql("BEGIN IMMEDIATE"))
            return
        shared = Quota(max(size - 1, 2), size)
        self.single = self.transactions = self._mysql(shared, shared.size, limited=True)
        # Never all of them, since a handler that holds one may need another.
        self.long_work = self._mysql(shared, shared.size - 1, limited=False)
        self.leases = self._mysql(Quota(1, size), 1, limited=True) if size > 2 else self.transactions

    def dispose(self) -> None:
        for engine in (self.single, self.transactions, self.long_work, self.leases):
            engine.pool.dispose()

    def close_spare(self) -> None:
        """Keep what one plain step needs: a connection for its claim, and one for its commit."""
        for engine in (self.long_work, self.leases, self.transactions):
            if isinstance(engine.pool, SharingPool):
                engine.pool.close_idle(keep=2 if engine is self.transactions else 0)

    def close_stale(self) -> None:
        """Those that would be replaced before their next use."""
        if isinstance(self.transactions.pool, SharingPool):
            self.transactions.pool.close_unused_for(self._longest_idle)

    def _create(self, **options: Any) -> Engine:
        if self._host_pool is not None:
            options["creator"] = self._connect_as_host_does
        try:
            return create_engine(self._url, pool_reset_on_return=None, hide_parameters=True, **options)
        except (ImportError, NoSuchModuleError) as error:
            raise SetupError(
                f"The driver {self._url.drivername} is not installed ({error}). Use mysql+pymysql:// instead."
            ) from None

    def _connect_as_host_does(self) -> Any:
        """The host's Engine supplies credentials and TLS; its own connections are never touched."""
        assert self._host_pool is not None
        proxy = self._host_pool.connect()
        connection = proxy.dbapi_connection
        proxy.detach()
        return connection

    def _mysql(self, quota: Quota, most: int, *, limited: bool) -> Engine:
        limits = {"connect_timeout": _CONNECT_SECONDS}
        if limited:
            limits.update(read_timeout=_ANSWER_SECONDS, write_timeout=_ANSWER_SECONDS)
        unset_limits = {key: value for key, value in limits.items() if key not in self._url.query}
        engine = self._create(
            poolclass=SharingPool,
            connect_args=unset_limits,
            isolation_level="READ COMMITTED",
            pool_recycle=3600,
            pool_pre_ping=not limited,
            **_SKIP_NEEDLESS_ROLLBACK,
        )
        pool = cast(SharingPool, engine.pool)
        pool.join(quota, most, lambda raw: raw.get_autocommit() == wants_autocommit.get())
        event.listen(engine, "before_cursor_execute", packets.check)
        driver_error = engine.dialect.loaded_dbapi.Error

        @event.listens_for(engine, "do_connect")
        def log_in(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> Any:
            options = {**options, **self._connect_args()}
            if limited:  # and so never on a connection that a handler gets
                options["client_flag"] = options.get("client_flag", 0) | MULTI_STATEMENTS
            return dialect.connect(*arguments, **options)

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, record: Any) -> None:
            record.info[_OPENED_AT] = record.info[_USED_AT] = time.monotonic()
            if limited:
                with closing(connection.cursor()) as cursor:
                    cursor.execute(f"{self._limits(connection, True)}, sql_safe_updates = 0")

        @event.listens_for(engine, "checkout")
        def set_mode(connection: Any, record: Any, proxy: Any) -> None:
            if limited:
                self._require_fresh(record.info)
            try:
                connection.autocommit(wants_autocommit.get())  # no round trip, unless it changes
            except driver_error as error:
                raise DisconnectionError from error

        return engine

    def _require_fresh(self, info: dict[str, float]) -> None:
        """MySQL drops a connection that stays idle. A new one also gets a reader off a demoted primary."""
        now = time.monotonic()
        is_old = now - info[_OPENED_AT] > max(self._longest_idle, self.lifetime_seconds)
        if is_old or now - info[_USED_AT] > self._longest_idle:
            raise DisconnectionError
        info[_USED_AT] = now

    def _sqlite(self) -> Engine:
        pooling = {"poolclass": QueuePool, "pool_size": 10, "max_overflow": -1, "pool_use_lifo": True}
        engine = self._create(**pooling, connect_args={"check_same_thread": False, "timeout": 10})

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, record: Any) -> None:
            connection.isolation_level = None
            connection.create_function("queuety_now", 0, self._clock)
            connection.execute("PRAGMA journal_mode = WAL").close()

        return engine

    def limit_waits(self, db: Connection, limited: bool) -> None:
        """For a ``long_work`` connection, while it takes and holds a run's lock."""
        if db.dialect.name != "sqlite":
            db.exec_driver_sql(self._limits(db.connection.dbapi_connection, limited))

    def _limits(self, connection: Any, limited: bool) -> str:
        """Neither a held lock nor a client that freezes in mid-transaction may stall the others for long."""
        is_mariadb = "mariadb" in connection.get_server_info().lower()
        idle = "idle_transaction_timeout" if is_mariadb else "wait_timeout"
        stall, lock_wait = (self._stall_seconds, _LOCK_WAIT_SECONDS) if limited else ("DEFAULT", "DEFAULT")
        return f"SET SESSION {idle} = {stall}, innodb_lock_wait_timeout = {lock_wait}"

    def teach_clock(self, connection: Connection) -> None:
        """Give a caller's SQLite connection the clock function that ours have."""
        raw: Any = connection.connection.dbapi_connection
        if not connection.info.get("queuety_now"):
            with suppress(
                connection.dialect.loaded_dbapi.OperationalError
            ):  # it has it already, and a query of its own is open
                raw.create_function("queuety_now", 0, self._clock)
            connection.info["queuety_now"] = True
