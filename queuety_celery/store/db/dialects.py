"""The SQL that differs between MySQL, MariaDB and SQLite. Queries never ask which they are on."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Connection, Insert, Integer, LargeBinary, String, Table
from sqlalchemy.dialects.mysql import LONGBLOB
from sqlalchemy.dialects.mysql import insert as mysql_insert
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

T = TypeVar("T", int, str)

MYSQL = ("mysql", "mariadb")


BYTES = LargeBinary().with_variant(LONGBLOB(), *MYSQL)
# SQLite numbers rows only in a column declared exactly INTEGER.
SERIAL = BigInteger().with_variant(Integer(), "sqlite")


def short_bytes(length: int) -> Any:
    return LargeBinary().with_variant(sa.VARBINARY(length), *MYSQL)


def using_index(query: Any, table: Table, index: str) -> Any:
    """For a query whose cost must not depend on the planner's statistics."""
    for dialect in MYSQL:
        query = query.with_hint(selectable=table, text=f"FORCE INDEX ({index})", dialect_name=dialect)
    return query


class Now(FunctionElement[int]):
    """The database's UTC clock, in microseconds."""

    type = BigInteger()
    inherit_cache = True


@compiles(Now)
def _now_on_mysql(element: Now, compiler: Any, **options: Any) -> str:
    return "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"


@compiles(Now, "sqlite")
def _now_on_sqlite(element: Now, compiler: Any, **options: Any) -> str:
    return "queuety_now()"


class CommaJoined(FunctionElement[str]):
    """Numbers and words as one column, separated by commas, with nothing for NULL.

    PyMySQL takes longer over each column's description than the server does over a whole lookup.
    """

    type = String()
    inherit_cache = True


@compiles(CommaJoined)
def _words_on_mysql(element: CommaJoined, compiler: Any, **options: Any) -> str:
    return f"CONCAT_WS(',', {', '.join(_or_nothing(element, compiler, options))})"


@compiles(CommaJoined, "sqlite")
def _words_on_sqlite(element: CommaJoined, compiler: Any, **options: Any) -> str:
    return " || ',' || ".join(_or_nothing(element, compiler, options))


def _or_nothing(element: CommaJoined, compiler: Any, options: dict[str, Any]) -> list[str]:
    parts = [(compiler.process(one, **options), getattr(one, "nullable", False)) for one in element.clauses]
    return [f"COALESCE({sql}, '')" if nullable else sql for sql, nullable in parts]


def insert_or_lock(db: Connection, table: Table) -> Insert:
    """``INSERT IGNORE`` would take a shared lock, and two that then wanted the row would deadlock."""
    if db.dialect.name not in MYSQL:
        return insert_if_absent(table)
    return mysql_insert(table).on_duplicate_key_update({key.name: key for key in table.primary_key})


def insert_if_absent(table: sa.TableClause) -> Insert:
    statement = table.insert().prefix_with("OR IGNORE", dialect="sqlite")
    return statement.prefix_with("IGNORE", dialect="mysql").prefix_with("IGNORE", dialect="mariadb")


def in_batches(keys: Iterable[T]) -> Iterator[list[T]]:
    """In the order of locking. From 1,000 values, MariaDB turns a list into a join, which may scan."""
    ordered = sorted(keys)
    return (ordered[start : start + 500] for start in range(0, len(ordered), 500))


def straight_join(query: Any) -> Any:
    """Join the tables in the order in which the query names them."""
    for dialect in MYSQL:
        query = query.prefix_with("STRAIGHT_JOIN", dialect=dialect)
    return query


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


class Replace(Insert):
    """``REPLACE INTO``, which all three have."""

    inherit_cache = True


@compiles(Replace)
def _replace(element: Replace, compiler: Any, **options: Any) -> str:
    return "REPLACE" + str(compiler.visit_insert(element, **options)).removeprefix("INSERT")
