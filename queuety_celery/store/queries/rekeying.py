"""Finding the stored values that are not under the first key, and writing them again.

It never waits for a lock, so it is never part of a deadlock. A row that is locked is left for a later pass.
"""

from base64 import b64decode
from collections.abc import Sequence
from operator import eq
from typing import Any

from sqlalchemy import (
    Connection,
    LargeBinary,
    Table,
    and_,
    bindparam,
    false,
    func,
    or_,
    select,
    true,
    type_coerce,
)

from ..db import encryption
from ..db.columns import Document, Encoded, ErrorText, JobDocument, PlainDocument, unpack, using_index
from ..db.prepared import Packet
from ..tables import schema
from ..tables.records import Row
from . import blobs, runs

Key = tuple[Any, ...]

_ROWS_PER_PAGE = 200
_BYTES_AT_ONCE = 4 * 1024 * 1024
_COLUMNS = {
    table: [
        column for column in table.c if isinstance(column.type, Document | Encoded | ErrorText | JobDocument)
    ]
    for table in schema.metadata.sorted_tables
} | {schema.blobs: [schema.blobs.c.content]}
TABLES = [table for table, columns in _COLUMNS.items() if columns]


def page(
    db: Connection, table: Table, after: Key | None, prefix: bytes
) -> tuple[Key | None, list[list[Key]]]:
    """The last key that was looked at, and the stale rows in groups that fit in memory."""
    key, columns = list(table.primary_key), _COLUMNS[table]
    beginnings = [
        type_coerce(column, PlainDocument)
        if isinstance(column.type, JobDocument)
        else func.substr(column, 1, encryption.PREFIX_BYTES, type_=LargeBinary)
        for column in columns
    ]
    size: Any = sum(func.coalesce(func.length(column), 0) for column in columns)
    query = select(size, *key, *beginnings).where(_follows(key, after))
    if table is schema.blobs:
        query = query.where(table.c.part == 0)
    rows = db.execute(using_index(query, table, "PRIMARY").order_by(*key).limit(_ROWS_PER_PAGE)).all()
    groups: list[list[Key]] = []
    total = _BYTES_AT_ONCE
    for length, *rest in rows:
        if any(_is_stale(beginning, prefix) for beginning in rest[len(key) :]):
            if total + length > _BYTES_AT_ONCE:
                groups.append([])
                total = 0
            groups[-1].append(tuple(rest[: len(key)]))
            total += length
    return tuple(rows[-1][1 : 1 + len(key)]) if rows else None, groups


def _follows(key: Sequence[Any], after: Key | None) -> Any:
    """Spelled out, because MariaDB uses no index to compare two rows."""
    if after is None:
        return true()
    return or_(*(and_(*map(eq, key[:place], after), key[place] > after[place]) for place in range(len(key))))


def _is_stale(beginning: Any, prefix: bytes) -> bool:
    if not isinstance(beginning, dict):
        return beginning is not None and beginning != prefix
    if "encrypted" in beginning:
        return not b64decode(beginning["encrypted"]).startswith(prefix)
    return any(name in beginning for name in JobDocument.VALUES)


def rewrite(db: Connection, table: Table, keys: Sequence[Key]) -> int:
    """Returns how many of the rows it could lock."""
    if table is schema.blobs:
        return _rewrite_blobs(db, keys)
    if table is schema.signals:  # a wait looks for them by match_key, in two statements under its run's lock
        locked = runs.statuses(db, list({run_id for run_id, _ in keys}), lock=True, wait=False)
        keys = [one for one in keys if one[0] in locked]
    key, columns = list(table.primary_key), _COLUMNS[table]
    listed = or_(false(), *(and_(*map(eq, key, one)) for one in keys))
    query = using_index(select(*key, *columns), table, "PRIMARY").where(listed)
    rows = db.execute(query.with_for_update(skip_locked=True)).all()
    statement = table.update().where(*(column == bindparam(f"key_{column.name}") for column in key))
    if table is schema.signals:
        statement = statement.values(match_key=None)  # a hash of its data
    if rows:
        db.execute(statement, [_parameters(row, key, columns) for row in rows])
    return len(rows)


def _parameters(row: Row, key: Sequence[Any], columns: Sequence[Any]) -> dict[str, Any]:
    values = dict(
        zip([*(f"key_{one.name}" for one in key), *(one.name for one in columns)], row, strict=True)
    )
    if isinstance(columns[0].type, JobDocument) and "encrypted" in values["details"]:
        JobDocument.decrypt(values["details"]["encrypted"])  # which raises, and names the key
    return values


def _rewrite_blobs(db: Connection, keys: Sequence[Key]) -> int:
    """Each gets a new name, so its run is locked against being deleted meanwhile."""
    c, count = schema.blobs.c, 0
    locked = runs.statuses(db, list({run_id for run_id, *_ in keys}), lock=True, wait=False)
    for run_id, name, _ in keys:
        its_parts = (c.run_id == run_id, c.digest == name)
        query = select(c.digest, c.content).where(*its_parts).order_by(c.part)
        for data in blobs.joined(db.execute(query)).values() if run_id in locked else ():
            text = unpack(encryption.decrypt(data))
            db.execute(schema.blobs.delete().where(*its_parts))
            blobs.insert(packet := Packet(db), run_id, {blobs.digest_of(text): text})
            packet.send()
            count += 1
    return count


def key_names_in_use(db: Connection, most: int) -> set[str]:
    """Of the newest and the oldest runs, and of those that have jobs."""
    c = schema.runs.c
    prefixes = select(func.substr(c.state, 1, encryption.PREFIX_BYTES, type_=LargeBinary))
    busy = db.scalars(select(schema.outbox.c.run_id).distinct().limit(most)).all()
    queries = (prefixes.order_by(c.id).limit(most), prefixes.order_by(c.id.desc()).limit(most))
    return {
        encryption.name_of_key(prefix)
        for query in (*queries, prefixes.where(c.id.in_(busy)))
        for prefix in db.scalars(query)
        if prefix.startswith(encryption.MARK)
    }
