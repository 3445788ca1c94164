"""The statements that every step runs, compiled once and sent on the driver's cursor, several at a time.

SQLAlchemy's own bookkeeping for a statement costs more than the database's work on these, and a round trip
costs more than both.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Select, TypeDecorator
from sqlalchemy.dialects import mysql, sqlite
from sqlalchemy.exc import DBAPIError

from . import packets
from .hex_parameters import without_bytes

Convert = Callable[[Any, None], Any]
Values = Mapping[str, Any]

MULTI_STATEMENTS = 1 << 16
"""The protocol's flag for a connection that takes several statements in one packet."""
_DIALECTS: dict[str, Any] = {"sqlite": sqlite.dialect(), "mysql": mysql.dialect(paramstyle="format")}
_BY_KEY = {"sqlite": "", "mysql": " FORCE INDEX (PRIMARY)"}  # a scan would lock other runs' rows
_ROWS_PER_STATEMENT = 250


class _Statement(NamedTuple):
    sql: str
    arguments: list[Any]
    unmatched: type[Exception] | None = None


class Answer(NamedTuple):
    matched: int
    generated_id: int
    rows: Sequence[Sequence[Any]]
    asked_at: float
    """When its packet went out, by ``time.monotonic``."""


@dataclass(frozen=True)
class _Compiled:
    sql: str
    parameters: list[tuple[str, Convert | None]]

    def arguments(self, values: Values) -> list[Any]:
        return [write(values[name], None) if write else values[name] for name, write in self.parameters]


class Prepared:
    """Every value must be a ``bindparam`` or a column that the parameters name."""

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        self._by_shape: dict[tuple[str, ...], _Compiled] = {}
        columns = statement.selected_columns if isinstance(statement, Select) else ()
        self._readers = [_converter(column.type, "process_result_value") for column in columns]

    def write(self, db: Connection, values: Values) -> int:
        """How many rows it matched."""
        return Packet(db).add(self, values).send()[0].matched

    def insert(self, db: Connection, rows: Sequence[Values]) -> None:
        Packet(db).insert(self, rows).send()

    def read(self, db: Connection, values: Values) -> list[list[Any]]:
        return Packet(db).read(self, values)

    def rows_of(self, answer: Answer) -> list[list[Any]]:
        return [
            [read(value, None) if read else value for read, value in zip(self._readers, row, strict=True)]
            for row in answer.rows
        ]

    def compiled(self, dialect: str, values: Values) -> _Compiled:
        shape = (dialect, *values)
        if found := self._by_shape.get(shape):
            return found
        compiled = self._statement.compile(dialect=_DIALECTS[dialect], column_keys=list(values))
        types = [(name, compiled.binds[name].type) for name in compiled.positiontup]
        parameters = [(name, _converter(kind, "process_bind_param")) for name, kind in types]
        return self._by_shape.setdefault(shape, _Compiled(compiled.string, parameters))


class Packet:
    """Statements that go out together, in one round trip if the connection and their size allow.

    What ``insert`` and ``update_each`` are given for one table becomes one statement, after the others.
    """

    def __init__(self, db: Connection) -> None:
        self.db = db
        self._dialect = "sqlite" if db.dialect.name == "sqlite" else "mysql"
        self._statements: list[_Statement] = []
        self._new_rows: dict[str, list[list[Any]]] = {}
        self._new_values: dict[tuple[Any, ...], dict[int, Any]] = {}

    def add(self, prepared: Prepared, values: Values, unmatched: type[Exception] | None = None) -> "Packet":
        """``send`` raises ``unmatched`` unless one row matches. Later statements may still run."""
        compiled = prepared.compiled(self._dialect, values)
        self._statements.append(_Statement(compiled.sql, compiled.arguments(values), unmatched))
        return self

    def insert(self, prepared: Prepared, rows: Iterable[Values]) -> "Packet":
        for row in rows:
            compiled = prepared.compiled(self._dialect, row)
            self._new_rows.setdefault(compiled.sql, []).append(compiled.arguments(row))
        return self

    def update_each(
        self, column: Column[Any], key: Column[int], by_key: Mapping[int, Any], *, also: str = "", **same: int
    ) -> None:
        """Give many rows a value each. ``same`` is the rest of their primary key, and ``also`` is SQL."""
        self._new_values.setdefault((column, key, also, *same.items()), {}).update(by_key)

    def read(self, prepared: Prepared, values: Values) -> list[list[Any]]:
        """Send everything, and then this query."""
        self._add_gathered()
        return prepared.rows_of(self.add(prepared, values).send()[-1])

    def send(self) -> list[Answer]:
        self._add_gathered()
        statements, self._statements = self._statements, []
        if statements and not self.db.in_transaction():
            self.db.begin()
        return [answer for together in self._packets(statements) for answer in self._execute(together)]

    def _add_gathered(self) -> None:
        while self._new_values:
            (column, key, also, *same), by_key = self._new_values.popitem()
            mark, write = "?" if self._dialect == "sqlite" else "%s", column.type.process_bind_param
            narrowed = "".join(f"{name} = {int(value)} AND " for name, value in same)
            for rows in self._fitting([[int(one), write(value, None)] for one, value in by_key.items()]):
                cases = "".join(f" WHEN {one} THEN {mark}" for one, _ in rows)
                changes = ", ".join(filter(None, [f"`{column.name}` = CASE `{key.name}`{cases} END", also]))
                which = f"{narrowed}`{key.name}` IN ({','.join(str(one) for one, _ in rows)})"
                sql = f"UPDATE {column.table.name}{_BY_KEY[self._dialect]} SET {changes} WHERE {which}"
                self._statements.append(_Statement(sql, [value for _, value in rows]))
        while self._new_rows:
            sql = next(iter(self._new_rows))
            another_row = "," + sql.rpartition(" VALUES ")[2]
            for rows in self._fitting(self._new_rows.pop(sql)):
                arguments = [value for row in rows for value in row]
                self._statements.append(_Statement(sql + another_row * (len(rows) - 1), arguments))

    def _fitting(self, rows: list[list[Any]]) -> Iterable[list[list[Any]]]:
        if len(rows) == 1:
            return [rows]
        if self._dialect == "sqlite":  # which has no packets
            return [rows[at : at + _ROWS_PER_STATEMENT] for at in range(0, len(rows), _ROWS_PER_STATEMENT)]
        return packets.split(self.db, rows, packets.size_of, _ROWS_PER_STATEMENT)

    def _packets(self, statements: list[_Statement]) -> Iterable[list[_Statement]]:
        if len(statements) > 1 and self._dialect == "mysql" and not self.db.dialect.is_async:
            raw: Any = self.db.connection.dbapi_connection
            if raw.client_flag & raw.server_capabilities & MULTI_STATEMENTS:
                return packets.split(self.db, statements, _size_of, _ROWS_PER_STATEMENT)
        return [[statement] for statement in statements]

    def _execute(self, statements: list[_Statement]) -> list[Answer]:
        db, dialect = self.db, self.db.dialect
        sql = ";".join([statement.sql for statement in statements])
        arguments = [value for statement in statements for value in statement.arguments]
        cursor = db.connection.cursor()
        if dialect.is_async:
            sql, arguments = without_bytes(db, sql, arguments, many=False)
        if len(statements) == 1 and self._dialect == "mysql":
            packets.check(db, cursor, sql, arguments, None, False)
        answers: list[Answer] = []
        try:
            for answer in _answers(cursor, sql, arguments, len(statements)):
                answers.append(answer)  # one by one, to keep those before an error
        except dialect.loaded_dbapi.Error as error:
            cut_off = dialect.is_disconnect(error, db.connection, cursor)
            if cut_off:
                db.invalidate(error)
            _require_matches(statements, answers)  # which is then the error's cause
            base = dialect.loaded_dbapi.Error
            raise DBAPIError.instance(sql, None, error, base, True, cut_off, dialect) from error
        except BaseException:
            db.invalidate()  # interrupted with an answer unread
            raise
        _require_matches(statements, answers)
        return answers


def _answers(cursor: Any, sql: str, arguments: list[Any], count: int) -> Iterator[Answer]:
    asked_at = time.monotonic()
    cursor.execute(sql, arguments)
    for place in range(count):
        if place:
            cursor.nextset()
        rows = cursor.fetchall() if cursor.description else ()
        yield Answer(cursor.rowcount, cursor.lastrowid or 0, rows, asked_at)


def _require_matches(statements: list[_Statement], answers: list[Answer]) -> None:
    for statement, answer in zip(statements, answers, strict=False):
        if statement.unmatched and answer.matched != 1:
            raise statement.unmatched from None


def _size_of(statement: _Statement) -> int:
    return len(statement.sql) + packets.size_of(statement.arguments)


def _converter(kind: Any, method: str) -> Convert | None:
    return getattr(kind, method) if isinstance(kind, TypeDecorator) else None
