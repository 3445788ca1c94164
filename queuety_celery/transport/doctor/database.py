"""Checks of the database server and its tables."""

from typing import Any

from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseUnavailable
from ...store.db import packets, server
from ...store.db.database import read_clock
from ...store.queries import trial
from ...values.codec import MAX_BYTES
from ..services import Services
from .findings import OK, PROBLEM, WARNING, Result

# Escaping can double a value.
_ENOUGH_PACKET_BYTES = 2 * MAX_BYTES
_LOCK_WAIT_SECONDS = 5


def check_database(services: Services) -> Result:
    database = services.database
    with database.connect(database.pools.single) as db:
        read_clock(db)
        dialect: Any = db.dialect
    if database.is_sqlite:
        return (
            WARNING,
            f"{database} is SQLite, which suits development only. Use MySQL or MariaDB in production.",
        )
    product, oldest = ("MariaDB", (10, 6)) if dialect.is_mariadb else ("MySQL", (8, 0, 1))
    version = f"{product} {'.'.join(map(str, dialect.server_version_info[:3]))}"
    if dialect.server_version_info < oldest:
        return PROBLEM, f"{version} has no SKIP LOCKED. Upgrade to MySQL 8 or MariaDB 10.6."
    return OK, f"{version} answers at {database}."


def check_schema(services: Services) -> Result:
    services.database.check_schema()
    return OK, "The tables are up to date."


def check_writes(services: Services) -> Result:
    database = services.database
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


def check_packets(services: Services) -> Result:
    if services.database.is_sqlite:
        return OK, "SQLite has no max_allowed_packet."
    limit = services.database.run(packets.limit)
    if limit < _ENOUGH_PACKET_BYTES:
        return WARNING, (
            f"max_allowed_packet is {limit:,} bytes, so some values within the size limit of {MAX_BYTES:,} "
            f"bytes are refused. Raise it to {_ENOUGH_PACKET_BYTES // 2**20}M or more."
        )
    return OK, f"max_allowed_packet is {limit:,} bytes, for values of up to {MAX_BYTES:,}."
