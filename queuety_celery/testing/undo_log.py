"""Taking back writes to the kit's database, when the host's transaction that they belong to rolls back.

Triggers note the statement that reverses each change, under the labels that are current.
"""

from collections.abc import Collection

from sqlalchemy import Connection, Table

from ..store.tables import schema

_SHARED_BY_RUNS = (schema.definitions, schema.identity)


def install(db: Connection) -> None:
    db.exec_driver_sql("CREATE TABLE undo_labels AS SELECT NULL AS test, NULL AS block")
    db.exec_driver_sql("CREATE TABLE undo_log (id INTEGER PRIMARY KEY, test, block, statement)")
    for table in schema.metadata.sorted_tables:
        for event, statement in () if table in _SHARED_BY_RUNS else _reversals(table).items():
            db.exec_driver_sql(
                f"CREATE TRIGGER undo_{event}_{table.name} AFTER {event} ON {table.name} BEGIN "
                f"INSERT INTO undo_log (test, block, statement) SELECT test, block, {statement} "
                "FROM undo_labels WHERE COALESCE(test, block) IS NOT NULL; END"
            )


def _reversals(table: Table) -> dict[str, str]:
    """Each is an SQL expression that gives the text of a statement."""
    key = " || ' AND ' || ".join(f"'`{one.name}` = ' || quote(new.`{one.name}`)" for one in table.primary_key)
    values = " || ',' || ".join(f"quote(old.`{one.name}`)" for one in table.columns)
    restore = f"'REPLACE INTO {table.name} VALUES (' || {values} || ')'"
    return {"INSERT": f"'DELETE FROM {table.name} WHERE ' || {key}", "UPDATE": restore, "DELETE": restore}


def label(db: Connection, column: str, text: str | None) -> None:
    """``column`` is "test" or "block"."""
    db.exec_driver_sql(f"UPDATE undo_labels SET {column} = ?", (text,))


def undo(db: Connection, labels: Collection[str]) -> None:
    marks = ",".join("?" * len(labels))
    theirs = f"FROM undo_log WHERE test IN ({marks}) OR block IN ({marks})"
    last = db.exec_driver_sql("SELECT MAX(id) FROM undo_log").scalar()
    for statement in (
        db.exec_driver_sql(f"SELECT statement {theirs} ORDER BY id DESC", (*labels, *labels)).scalars().all()
    ):
        db.exec_driver_sql(statement)
    db.exec_driver_sql(f"DELETE {theirs} OR id > ?", (*labels, *labels, last))


def copy(source: Connection, target: Connection) -> None:
    """The rows as they are stored, into tables that have just been made."""
    for table in set(schema.metadata.sorted_tables) - {schema.identity}:
        if rows := source.exec_driver_sql(f"SELECT * FROM {table.name}").all():
            marks = ",".join("?" * len(table.c))
            target.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({marks})", list(map(tuple, rows)))


def empty(db: Connection) -> None:
    for table in schema.metadata.sorted_tables:
        if table not in _SHARED_BY_RUNS:
            db.execute(table.delete())
    db.exec_driver_sql("DELETE FROM undo_log")
