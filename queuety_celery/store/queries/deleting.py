"""Deleting rows without waiting for, or locking, their neighbours."""

from typing import Any

from sqlalchemy import Connection, Table, bindparam, select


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
    if rows := db.execute(select(*keys.values()).where(*where)).all():
        db.execute(statement, [dict(zip(keys, row, strict=True)) for row in rows])
