"""Creating and upgrading the tables, under a version table of our own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseUnavailable, SetupError
from ..db.database import Database
from ..db.version import REVISION, VERSION_TABLE

# Alembic's `op` and `context` are process-wide.
_one_thread = threading.Lock()
_WAIT_SECONDS = 3600


def migrate(database: Database) -> None:
    config = Config()
    config.set_main_option("script_location", "queuety_celery.store.tables:migrations")
    try:
        with _one_thread, database.connect(database.pools.long_work) as db, _one_process(database, db):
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
                config.attributes["connection"] = db
                command.upgrade(config, "head")
            db.commit()
    except DBAPIError as error:
        raise SetupError(
            f"Migrating {database} stopped: {error.orig}. Check that the user may create and alter "
            "tables, and migrate again; it goes on from where it stopped."
        ) from None


@contextmanager
def _one_process(database: Database, db: Connection) -> Iterator[None]:
    if database.is_sqlite:
        yield  # its transactions already exclude each other, DDL included
        return
    name = "queuety_migrate_" + sha256(str(database.url.database).encode()).hexdigest()[:32]
    if not db.scalar(select(func.get_lock(name, _WAIT_SECONDS))):
        raise DatabaseUnavailable(f"Another migration of {database} has run for an hour. Wait for it to end.")
    try:
        yield
    finally:
        db.invalidate()  # closing the session releases the lock, whatever state it is in
