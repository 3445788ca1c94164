"""The connection pools of one process, set up so that a statement costs one round trip."""

import inspect
import time
from collections.abc import Callable
from math import ceil
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.exc import NoSuchModuleError
from sqlalchemy.pool import QueuePool

from ...errors import SetupError
from .urls import Address

_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 30
_SKIPS_ROLLBACK = "skip_autocommit_rollback" in inspect.signature(DefaultDialect.__init__).parameters


class Pools:
    """``single`` is for one statement at a time, ``transactions`` for the write path, and ``long_work``
    for work of unknown length, which gets no time-outs."""

    def __init__(
        self, address: Address, host_engine: Engine | None, stall_seconds: float, clock: Callable[[], int]
    ) -> None:
        self._url = url = address.url
        self._connect_args = address.connect_args
        self._clock = clock
        self._stall_seconds = max(ceil(stall_seconds), 10)
        self._host_pool = host_engine.pool.recreate() if host_engine else None
        if url.get_backend_name() == "sqlite":
            self.single = self._sqlite()
            self.transactions = self.long_work = self._sqlite()
            # Taking the write lock first stands in for SELECT ... FOR UPDATE.
            event.listen(self.transactions, "begin", lambda c: c.exec_driver_sql("BEGIN IMMEDIATE"))
        else:
            self.single = self._mysql(autocommit=True, lock_wait=1, answer_seconds=_ANSWER_SECONDS)
            self.transactions = self._mysql(
                lock_wait=10, answer_seconds=_ANSWER_SECONDS, stall_seconds=self._stall_seconds
            )
            self.long_work = self._mysql(pool_pre_ping=True)

    def dispose(self) -> None:
        for engine in (self.single, self.transactions, self.long_work):
            engine.dispose()

    def _create(self, **options: Any) -> Engine:
        if self._host_pool is not None:
            options["creator"] = self._connect_as_host_does
        try:
            return create_engine(
                self._url,
                poolclass=QueuePool,
                pool_size=10,
                max_overflow=-1,
                pool_use_lifo=True,
                pool_reset_on_return=None,
                hide_parameters=True,
                **options,
            )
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

    def _mysql(
        self,
        *,
        autocommit: bool = False,
        lock_wait: int | None = None,
        answer_seconds: int | None = None,
        stall_seconds: int | None = None,
        **options: Any,
    ) -> Engine:
        limits = {
            "connect_timeout": _CONNECT_SECONDS,
            "read_timeout": answer_seconds,
            "write_timeout": answer_seconds,
        }
        unset_limits = {key: value for key, value in limits.items() if value and key not in self._url.query}
        if autocommit and _SKIPS_ROLLBACK:
            options["skip_autocommit_rollback"] = True
        engine = self._create(
            connect_args={**unset_limits, **self._connect_args},
            isolation_level="AUTOCOMMIT" if autocommit else "READ COMMITTED",
            pool_recycle=stall_seconds // 2 if stall_seconds else 3600,
            **options,
        )

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, record: Any) -> None:
            cursor = connection.cursor()
            if autocommit:
                cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            if lock_wait:
                cursor.execute(f"SET SESSION innodb_lock_wait_timeout = {lock_wait}")
            if stall_seconds:
                cursor.execute(_stall_limit(connection, stall_seconds))
            cursor.close()

        return engine

    def _sqlite(self) -> Engine:
        engine = self._create(connect_args={"check_same_thread": False, "timeout": 10})

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, record: Any) -> None:
            connection.isolation_level = None
            connection.create_function("queuety_now", 0, self._clock)
            connection.execute("PRAGMA journal_mode = WAL").close()

        return engine

    def limit_stall(self, db: Connection, limited: bool) -> None:
        """For a ``long_work`` connection, while it holds a run's lock."""
        if db.dialect.name != "sqlite":
            seconds = self._stall_seconds if limited else "DEFAULT"
            db.exec_driver_sql(_stall_limit(db.connection.dbapi_connection, seconds))

    def teach_clock(self, connection: Connection) -> None:
        """Give a caller's SQLite connection the clock function that ours have."""
        raw: Any = connection.connection.dbapi_connection
        if not connection.info.get("queuety_now"):
            raw.create_function("queuety_now", 0, self._clock)
            connection.info["queuety_now"] = True


def _stall_limit(connection: Any, seconds: int | str) -> str:
    """A client that freezes or vanishes in mid-transaction must not keep its run locked."""
    is_mariadb = "mariadb" in connection.get_server_info().lower()
    return f"SET SESSION {'idle_transaction_timeout' if is_mariadb else 'wait_timeout'} = {seconds}"


def system_clock() -> int:
    return time.time_ns() // 1000
