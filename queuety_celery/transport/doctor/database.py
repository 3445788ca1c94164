"""Checks of the database server and its tables."""

from typing import Any

from ...store.db.database import read_clock
from ..services import Services
from .findings import OK, PROBLEM, WARNING, Result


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
