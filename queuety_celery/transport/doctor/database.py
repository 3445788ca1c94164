"""Checks of the database server and its tables."""

from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseUnavailable
from ...store.db import packets, server
from ...store.db.database import read_clock
from ...store.queries import trial
from ...values.codec import MAX_BYTES
from ..runtime import Runtime
from .findings import OK, PROBLEM, WARNING, Result

# Escaping can double a value.
_ENOUGH_PACKET_BYTES = 2 * MAX_BYTES
_LOCK_WAIT_SECONDS = 5


def check_database(runtime: Runtime) -> Result:
    database = runtime.database
    with database.connect(database.pools.single) as db:
        read_clock(db)
        product = server.product(db)
    if product is None:
        remedy = "Use MySQL or MariaDB in production."
        return WARNING, f"{database} is SQLite, which suits development only. {remedy}"
    version = f"{product.name} {'.'.join(map(str, product.version))}"
    if not product.has_skip_locked:
        return PROBLEM, f"{version} has no SKIP LOCKED. Upgrade to MySQL 8 or MariaDB 10.6."
    return OK, f"{version} answers at {database}."


def check_schema(runtime: Runtime) -> Result:
    runtime.database.check_schema()
    return OK, "The tables are up to date."


def check_writes(runtime: Runtime) -> Result:
    database = runtime.database
    setting = database.run(server.setting_against_writes)
    try:
        database.transact(trial.write, patience=_LOCK_WAIT_SECONDS)
    except (DatabaseUnavailable, DBAPIError):
        if setting is None:
            raise
        return PROBLEM, f"A write was refused. {setting}"
    if setting:
        return WARNING, f"A write was committed, but only because this user or database is exempt. {setting}"
    return OK, "A write was committed, and the user may change every table."


def check_packets(runtime: Runtime) -> Result:
    if runtime.database.run(server.product) is None:
        return OK, "SQLite has no max_allowed_packet."
    limit = runtime.database.run(packets.limit)
    if limit < _ENOUGH_PACKET_BYTES:
        return WARNING, (
            f"max_allowed_packet is {limit:,} bytes, so some values within the size limit of {MAX_BYTES:,} "
            f"bytes are refused. Raise it to {_ENOUGH_PACKET_BYTES // 2**20}M or more."
        )
    return OK, f"max_allowed_packet is {limit:,} bytes, for values of up to {MAX_BYTES:,}."
