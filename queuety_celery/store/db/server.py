"""The settings of a MySQL or MariaDB server that bear on workflows."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from ...errors import SetupError

# The strictest comes first, because super_read_only turns read_only on too.
_READ_ONLY = ("innodb_read_only", "super_read_only", "read_only", "transaction_read_only", "tx_read_only")


@dataclass(frozen=True)
class ConnectionLimit:
    setting: str
    most: int
    in_use: int | None
    """Unknown for an account's own limit, since the server counts all accounts together."""


@dataclass(frozen=True)
class Product:
    name: str
    version: tuple[int, ...]
    has_skip_locked: bool


def product(db: Connection) -> Product | None:
    """None for SQLite, which is no server."""
    dialect: Any = db.dialect
    if dialect.name == "sqlite":
        return None
    name, oldest = ("MariaDB", (10, 6)) if dialect.is_mariadb else ("MySQL", (8, 0, 1))
    return Product(name, dialect.server_version_info[:3], dialect.server_version_info >= oldest)


def variables(db: Connection, *names: str) -> dict[str, str]:
    """Leaves out those that this kind of server lacks."""
    listed = ", ".join(f"'{name}'" for name in names)
    rows = db.exec_driver_sql(f"SHOW VARIABLES WHERE Variable_name IN ({listed})")
    return {row[0]: row[1] for row in rows}


def setting_against_writes(db: Connection) -> str | None:
    """Names it, with the remedy. A privileged user may be able to write all the same."""
    if db.dialect.name == "sqlite":
        return None
    found = variables(db, *_READ_ONLY, "log_bin", "sql_log_bin", "binlog_format")
    for name in _READ_ONLY:
        if found.get(name, "OFF") != "OFF":
            return f"The server has {name} on. Point queuety_url at the primary, or turn {name} off."
    if found.get("log_bin") == found.get("sql_log_bin") == "ON" and found.get("binlog_format") == "STATEMENT":
        return (
            "The server has binlog_format=STATEMENT, which cannot log the READ COMMITTED transactions that "
            "workflows use. Set binlog_format to ROW."
        )
    return None


def require_read_committed(db: Connection) -> None:
    levels = (
        () if db.dialect.name == "sqlite" else variables(db, "transaction_isolation", "tx_isolation").values()
    )
    if other := set(levels) - {"READ-COMMITTED"}:
        raise SetupError(
            f"This call cannot join a transaction that is {min(other)}, since it must see the run as it is "
            "now. Make it in transaction.on_commit(), or pass connection=False."
        )


def allow_whole_table_updates(db: Connection) -> None:
    if db.dialect.name != "sqlite":
        db.exec_driver_sql("SET SESSION sql_safe_updates = 0")


def connection_limit(db: Connection) -> ConnectionLimit:
    """The server's, or the account's if that is lower."""
    found = variables(db, "max_connections", "max_user_connections")
    server, account = int(found["max_connections"]), int(found["max_user_connections"])
    if 0 < account < server:
        return ConnectionLimit("max_user_connections", account, None)
    _, in_use = db.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Threads_connected'").one()
    return ConnectionLimit("max_connections", server, int(in_use))
