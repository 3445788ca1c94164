"""Column types and SQL that behave the same on MySQL, MariaDB and SQLite.

Users' text is stored as UTF-8 bytes: collations equate ``key``, ``KEY`` and ``kéy``, and MySQL's JSON
type reorders keys and alters numbers.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import (
    VARBINARY,
    BigInteger,
    Insert,
    Integer,
    LargeBinary,
    String,
    Table,
    TableClause,
    TypeDecorator,
)
from sqlalchemy.dialects.mysql import LONGBLOB
from sqlalchemy.dialects.mysql import insert as mysql_insert
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from ...values import codec
from ...values.formats import Damaged, MissingKey
from . import encryption

T = TypeVar("T", int, str)

MYSQL = ("mysql", "mariadb")
BYTES = LargeBinary().with_variant(LONGBLOB(), *MYSQL)
# SQLite numbers rows only in a column declared exactly INTEGER.
SERIAL = BigInteger().with_variant(Integer(), "sqlite")
_COMPRESS_FROM = 4096


def short_bytes(length: int) -> Any:
    return LargeBinary().with_variant(VARBINARY(length), *MYSQL)


def using_index(query: Any, table: Table, index: str) -> Any:
    """For a query whose cost must not depend on the planner's statistics."""
    for dialect in MYSQL:
        query = query.with_hint(selectable=table, text=f"FORCE INDEX ({index})", dialect_name=dialect)
    return query


def pack(text: str) -> bytes:
    """JSON text as bytes. Long text is compressed, which keeps 8 MiB under a 16 MB packet once escaped."""
    data = codec.to_bytes(text)
    return data if len(data) < _COMPRESS_FROM else zlib.compress(data, 1)


def unpack(data: bytes) -> str:
    # A zlib stream starts with "x", and JSON never does.
    try:
        return codec.from_bytes(zlib.decompress(data) if data.startswith(b"x") else data)
    except (zlib.error, UnicodeDecodeError) as error:
        raise Damaged(f"a stored value is not text: {error}") from None


def load_document(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Damaged(f"a stored document is not JSON: {error}") from None


class Name(TypeDecorator[str]):
    """Short text that is compared exactly."""

    impl: Any = short_bytes(800)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else codec.to_bytes(value)

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        # A damaged name must not fail a query that reads many runs.
        return None if value is None else value.decode(errors="replace")


class Text(Name):
    impl = BYTES
    cache_ok = True

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        try:
            return None if value is None else codec.from_bytes(value)
        except UnicodeDecodeError:
            return super().process_result_value(value, dialect)


class ErrorText(Text):
    """It may quote users' values, so it is encrypted as they are."""

    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else encryption.encrypt(codec.to_bytes(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else super().process_result_value(encryption.decrypt(value), dialect)


class Encoded(TypeDecorator[str]):
    """A user's value, as the codec wrote it."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else encryption.encrypt(pack(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else unpack(encryption.decrypt(value))


class PlainDocument(TypeDecorator[Any]):
    """The engine's own JSON."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        return None if value is None else pack(codec.dump_json(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return None if value is None else load_document(unpack(value))


class Document(TypeDecorator[Any]):
    """The engine's own JSON, with users' values inside it already encoded, as strings."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        return None if value is None else encryption.encrypt(pack(codec.dump_json(value)))

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return None if value is None else load_document(unpack(encryption.decrypt(value)))


class JobDocument(PlainDocument):
    """Only users' values in it are encrypted, so that a relay needs no key to publish the job."""

    cache_ok = True
    VALUES = ("item", "error", "interruption", "unrecorded")

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        if encryption.in_use.get() and (values := {key: value[key] for key in self.VALUES if key in value}):
            if "encrypted" in value:  # it could not be read, and must not be written over
                values = {**self.decrypt(value["encrypted"]), **values}
            encrypted = b64encode(encryption.encrypt(pack(codec.dump_json(values)))).decode()
            value = {**{key: value[key] for key in value if key not in values}, "encrypted": encrypted}
        return super().process_bind_param(value, dialect)

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        document = super().process_result_value(value, dialect)
        if isinstance(document, dict) and "encrypted" in document:
            with suppress(MissingKey):
                document.update(self.decrypt(document["encrypted"]))
                del document["encrypted"]
        return document

    @staticmethod
    def decrypt(encrypted: str) -> Any:
        return load_document(unpack(encryption.decrypt(b64decode(encrypted))))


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
    parts = [
        (compiler.process(part, **options), getattr(part, "nullable", False)) for part in element.clauses
    ]
    return [f"COALESCE({sql}, '')" if nullable else sql for sql, nullable in parts]


def insert_or_lock(table: Table, dialect: str) -> Insert:
    """``INSERT IGNORE`` would take a shared lock, and two that then wanted the row would deadlock."""
    if dialect not in MYSQL:
        return insert_if_absent(table)
    return mysql_insert(table).on_duplicate_key_update({key.name: key for key in table.primary_key})


def in_batches(keys: Iterable[T]) -> Iterator[list[T]]:
    """In the order of locking. From 1,000 values, MariaDB turns a list into a join, which may scan."""
    ordered = sorted(keys)
    return (ordered[start : start + 500] for start in range(0, len(ordered), 500))


def insert_if_absent(table: TableClause) -> Insert:
    statement = table.insert().prefix_with("OR IGNORE", dialect="sqlite")
    return statement.prefix_with("IGNORE", dialect="mysql").prefix_with("IGNORE", dialect="mariadb")
