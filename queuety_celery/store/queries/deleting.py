"""Deleting rows without waiting for, or locking, their neighbours."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Column, Connection, Table, bindparam, select


def delete(db: Connection, table: Table, *where: Any, by_key: bool) -> None:
    """``by_key`` is for a caller's transaction.

    Under REPEATABLE READ, deleting a range locks the gap after it, into which other runs' rows go.
    """
    statement = table.delete().where(*where)
    if not by_key:
        db.execute(statement)
        return
    keys = {f"key_{column.name}": column for column in table.primary_key}
    statement = statement.where(*(column == bindparam(name) for name, column in keys.items()))
    for row in db.execute(select(*keys.values()).where(*where)).all():
        db.execute(statement, dict(zip(keys, row, strict=True)))


def delete_listed(db: Connection, key: Column[int], ids: Collection[int], **equal: str) -> None:
    """``key`` begins its table's primary key, and ``equal`` may give the rest.

    Given an IN list, MySQL scans a table that loses most of its rows, and waits for the locks of the others.
    A join from the ids leaves it no such choice.
    """
    table = key.table
    if db.dialect.name == "sqlite":
        db.execute(table.delete().where(key.in_(ids)).filter_by(**equal))
        return
    doomed = " UNION ALL ".join(f"SELECT {one:d} AS id" for one in ids)
    matches = " AND ".join([f"{key} = doomed.id", *(f"{table.c[name]} = %s" for name in equal)])
    joined = f"({doomed}) AS doomed STRAIGHT_JOIN {table.name} FORCE INDEX (PRIMARY) ON {matches}"
    db.exec_driver_sql(f"DELETE {table.name} FROM {joined}", tuple(equal.values()))
