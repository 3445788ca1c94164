"""Creating and upgrading the tables, under a version table of our own."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256

import alembic
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection, func, inspect, select
from sqlalchemy.exc import DBAPIError

from ... import log_context
from ...errors import DatabaseUnavailable, SetupError
from ..db import causes, server
from ..db.causes import Cause
from ..db.database import Database
from ..db.version import REVISION, VERSION_TABLE

log = log_context.get_logger(__name__)

# Alembic's `op` and `context` are process-wide.
_one_thread = threading.Lock()
_WAIT_SECONDS = 3600
_TRY_SECONDS, _PAUSE_SECONDS = 1, 4
_LOCK_TABLE = "queuety_migration_lock"


def migrate(database: Database, report: Callable[[str], None] = log.warning) -> None:
    """``report`` gets a sentence for each batch of runs that is converted, and for each wait."""
    setting = None
    try:
        with _one_thread, _apart_from_hosts_alembic(), database.connect(database.pools.long_work) as db:
            setting = server.setting_against_writes(db)
            with _one_process(database, db), database.using_keys():
                _upgrade_between_transactions(database, db, report)
    except DBAPIError as error:
        remedy = setting or "Check that the user may create and alter tables."
        raise SetupError(
            f"Migrating {database} stopped: {error.orig}. {remedy} Then migrate again; it goes on from "
            "where it stopped."
        ) from None
    if setting:
        # Not an error: an app that migrates as it starts must be able to start during a switchover.
        log.warning("The workflow tables are up to date, but may not be writable. %s", setting)


@contextmanager
def _apart_from_hosts_alembic() -> Iterator[None]:
    """Inside a revision of the host's, ``op`` and ``context`` are in use, and ours would clear them."""
    before = [(vars(module), dict(vars(module))) for module in (alembic.op, alembic.context)]
    try:
        yield
    finally:
        for names, saved in before:
            names.update(saved)


def _upgrade_between_transactions(database: Database, db: Connection, report: Callable[[str], None]) -> None:
    """DDL that waits for a table holds up every later statement on it, so each try is short."""
    if database.has_one_writer:
        _upgrade(database, db, report)
        return
    db.exec_driver_sql(f"SET SESSION lock_wait_timeout = {_TRY_SECONDS}")
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            _upgrade(database, db, report)
            return
        except DBAPIError as error:
            if causes.of_our_statement(error) is not Cause.CONTENTION or time.monotonic() > give_up_at:
                raise
            db.rollback()
            table = re.search(r"queuety_\w+", error.statement or "")
            report(
                f"Waiting for an open transaction, such as a backup's, to let go of "
                f"{table[0] if table else 'a table'}. {_oldest_transaction(db)}Trying again in "
                f"{_PAUSE_SECONDS} s."
            )
            time.sleep(_PAUSE_SECONDS)


def _oldest_transaction(db: Connection) -> str:
    """Nothing, for a user without the PROCESS privilege."""
    query = "SELECT trx_mysql_thread_id, trx_started FROM information_schema.innodb_trx ORDER BY 2 LIMIT 1"
    with suppress(DBAPIError):
        for thread, started in db.exec_driver_sql(query).all():
            return f"The oldest is that of connection {thread}, open since {started}. "
    return ""


def _upgrade(database: Database, db: Connection, report: Callable[[str], None]) -> None:
    context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
    current = context.get_current_revision() or "0"
    if not current.isdigit():
        raise SetupError(
            f"{VERSION_TABLE} in {database} holds {current!r}, which no release wrote. "
            "Restore that row, or delete it and migrate again."
        )
    if int(current) == 0:
        # Every migration skips what is already there, so starting over loses nothing.
        db.exec_driver_sql(f"DROP TABLE IF EXISTS {VERSION_TABLE}")
    if int(current) < REVISION:
        server.allow_whole_table_updates(db)
        # With one writer, only the open transaction keeps other migrations out.
        save_progress = (lambda: None) if database.has_one_writer else db.commit
        config = Config(attributes={"connection": db, "report": report, "save_progress": save_progress})
        config.set_main_option("script_location", "queuety_celery.store.tables:migrations")
        command.upgrade(config, "head")
    db.commit()


@contextmanager
def _one_process(database: Database, db: Connection) -> Iterator[None]:
    if database.has_one_writer:
        yield  # its transactions already exclude each other, DDL included
        return
    name = "queuety_migrate_" + sha256(str(database.url.database).encode()).hexdigest()[:32]
    with ExitStack() as held:
        held.callback(db.invalidate)  # closing the session releases the lock, whatever state it is in
        try:
            is_locked = db.scalar(select(func.get_lock(name, _WAIT_SECONDS)))
        except DBAPIError as error:
            if not causes.is_named_lock_denied(error):
                raise
            db.detach()  # the smallest pool has room for only one of the two
            holder = held.enter_context(database.connect(database.pools.long_work))
            held.callback(holder.invalidate)
            _lock_a_row(holder)
            is_locked = True
        if not is_locked:
            message = f"Another migration of {database} has run for an hour. Wait for it to end."
            raise DatabaseUnavailable(message)
        yield


def _lock_a_row(holder: Connection) -> None:
    """For clusters that deny GET_LOCK. It takes a connection of its own, because DDL commits."""
    holder.exec_driver_sql(f"SET SESSION innodb_lock_wait_timeout = {_WAIT_SECONDS}")
    # In a cluster, DDL on a table aborts the transactions that use it, and so would end another's lock.
    if not inspect(holder).has_table(_LOCK_TABLE):
        holder.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS {_LOCK_TABLE} (id INT PRIMARY KEY) ENGINE=InnoDB")
    holder.exec_driver_sql(f"INSERT INTO {_LOCK_TABLE} VALUES (1) ON DUPLICATE KEY UPDATE id = 1")
    # If that insert were rolled back in the end, those who wait for it would deadlock.
    holder.commit()
    holder.exec_driver_sql(f"SELECT id FROM {_LOCK_TABLE} WHERE id = 1 FOR UPDATE")
