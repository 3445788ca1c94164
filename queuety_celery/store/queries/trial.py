"""Writes that show whether the server takes ours, and leave nothing behind."""

import secrets

from sqlalchemy import Connection, false, select

from ..tables.schema import metadata
from . import workers


def write(db: Connection) -> None:
    """The caller commits, since a server can refuse that too."""
    worker_id = secrets.token_hex(16)
    workers.beat(db, worker_id, workers.Worker("doctor", [], 0, "", 0))
    workers.remove(db, worker_id)
    # These match no row, but need the privileges, which can be granted table by table.
    for table in metadata.sorted_tables:
        column = list(table.c)[-1]
        db.execute(table.insert().from_select(list(table.c), select(table).where(false())))
        db.execute(table.update().where(false()).values({column: column}))
        db.execute(table.delete().where(false()))
