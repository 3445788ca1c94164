"""The statements that every step runs, compiled once and sent on the driver's cursor.

SQLAlchemy's own bookkeeping for a statement costs more than the database's work on these.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Select, TypeDecorator
from sqlalchemy.dialects import mysql, sqlite
from sqlalchemy.exc import DBAPIError

from . import packets

Convert = Callable[[Any, None], Any]

_DIALECTS: dict[str, Any] = {"sqlite": sqlite.dialect(), "mysql": mysql.dialect(paramstyle="format")}


@dataclass(frozen=True)
class _Compiled:
    sql: str
    parameters: list[tuple[str, Convert | None]]


class Prepared:
    """Every value must be a ``bindparam`` or a column that the parameters name."""

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        self._by_shape: dict[tuple[str, ...], _Compiled] = {}
        columns = statement.selected_columns if isinstance(statement, Select) else ()
        self._readers = [_converter(column.type, "process_result_value") for column in columns]

    def write(self, db: Connection, values: Mapping[str, Any]) -> int:
        """How many rows it matched."""
        return int(self._execute(db, values).rowcount)

    def insert(self, db: Connection, rows: Sequence[Mapping[str, Any]]) -> int:
        """The generated id, if there is one row and its table generates them."""
        if len(rows) == 1:
            return int(self._execute(db, rows[0]).lastrowid or 0)
        db.execute(self._statement, rows)
        return 0

    def read(self, db: Connection, values: Mapping[str, Any]) -> list[list[Any]]:
        return [
            [read(value, None) if read else value for read, value in zip(self._readers, row, strict=True)]
            for row in self._execute(db, values).fetchall()
        ]

    def _execute(self, db: Connection, values: Mapping[str, Any]) -> Any:
        dialect = db.dialect
        shape = ("sqlite" if dialect.name == "sqlite" else "mysql", *values)
        compiled = self._by_shape.get(shape) or self._compile(shape)
        arguments = [
            write(values[name], None) if write else values[name] for name, write in compiled.parameters
        ]
        if not db.in_transaction():
            db.begin()
        cursor = db.connection.cursor()
        packets.check(db, cursor, compiled.sql, arguments, None, False)
        try:
            cursor.execute(compiled.sql, arguments)
        except dialect.loaded_dbapi.Error as error:
            cut_off = dialect.is_disconnect(error, db.connection, cursor)
            if cut_off:
                db.invalidate(error)
            base = dialect.loaded_dbapi.Error
            raise DBAPIError.instance(compiled.sql, None, error, base, True, cut_off, dialect) from error
        except BaseException:
            db.invalidate()  # interrupted with an answer unread
            raise
        return cursor

    def _compile(self, shape: tuple[str, ...]) -> _Compiled:
        compiled = self._statement.compile(dialect=_DIALECTS[shape[0]], column_keys=list(shape[1:]))
        types = [(name, compiled.binds[name].type) for name in compiled.positiontup]
        parameters = [(name, _converter(kind, "process_bind_param")) for name, kind in types]
        return self._by_shape.setdefault(shape, _Compiled(compiled.string, parameters))


def _converter(kind: Any, method: str) -> Convert | None:
    return getattr(kind, method) if isinstance(kind, TypeDecorator) else None
