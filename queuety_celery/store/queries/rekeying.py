"""Finding the stored values that are not under the first key, and writing them again.

It never waits for a lock, so it is never part of a deadlock. A row that is locked is left for a later pass.
"""

from base64 import b64decode
from collections.abc import Sequence
from operator import eq
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Table, and_, bindparam, func, or_, select

from ...values import codec
from ..db import encryption
from ..db.columns import Document, Encoded, ErrorText, JobDocument, PlainDocument, Row, unseal
from ..db.dialects import using_index
from ..db.prepared import Packet
from ..tables import schema
from . import blobs, definitions, runs

Key = tuple[Any, ...]

_ROWS_PER_PAGE = 200
_BYTES_AT_ONCE = 4 * 1024 * 1024
_ENCRYPTED = Document | Encoded | ErrorText | JobDocument
_COLUMNS = {
    table: [column for column in table.c if isinstance(column.type, _ENCRYPTED)]
    for table in schema.metadata.sorted_tables
} | {schema.blobs: [schema.blobs.c.content]}
TABLES = [table for table, columns in _COLUMNS.items() if columns]


def page(
    db: Connection, table: Table, after: Key | None, prefix: bytes
) -> tuple[Key | None, list[list[Key]]]:
    """The last key that was looked at, and the stale rows in groups that fit in memory."""
    key, columns = list(table.primary_key), _COLUMNS[table]
    beginnings = [
        sa.type_coerce(column, PlainDocument)
        if isinstance(column.type, JobDocument)
        else func.substr(column, 1, encryption.PREFIX_BYTES, type_=sa.LargeBinary)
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
        return sa.true()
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
    if table is schema.definitions:
        return _rewrite_definitions(db, keys)
    if table is schema.signals:  # a wait looks for them by match_key, in two statements under its run's lock
        locked = runs.statuses(db, list({run_id for run_id, _ in keys}), lock=True, wait=False)
        keys = [one for one in keys if one[0] in locked]
    key, columns = list(table.primary_key), _COLUMNS[table]
    listed = or_(sa.false(), *(and_(*map(eq, key, one)) for one in keys))
    query = using_index(select(*key, *columns), table, "PRIMARY").where(listed)
    rows = db.execute(query.with_for_update(skip_locked=True)).all()
    statement = table.update().where(*(column == bindparam(f"key_{column.name}") for column in key))
    if table is schema.signals:
        statement = statement.values(match_key=None)  # a hash of its data
    if rows:
        db.execute(statement, [_parameters(row, key, columns) for row in rows])
    return len(rows)


def _parameters(row: Row, key: Sequence[Any], columns: Sequence[Any]) -> dict[str, Any]:
    names = [*(f"key_{one.name}" for one in key), *(one.name for one in columns)]
    values = dict(zip(names, row, strict=True))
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
            text = unseal(data)
            db.execute(schema.blobs.delete().where(*its_parts))
            blobs.insert(packet := Packet(db), run_id, {codec.hash_of(text): text})
            packet.send()
            count += 1
    return count


def _rewrite_definitions(db: Connection, keys: Sequence[Key]) -> int:
    """Each is stored under the first key, and its other copy is deleted."""
    table, count = schema.definitions, 0
    for digest, key_name, copy in keys:
        its_row = (table.c.hash == digest, table.c.key_name == key_name, table.c.copy == copy)
        if text := db.scalar(select(table.c.content).where(*its_row).with_for_update(skip_locked=True)):
            db.execute(table.delete().where(*its_row))
            definitions.store(Packet(db), {digest: text})
            count += 1
    return count


def key_names_in_use(db: Connection, most: int) -> set[str]:
    """Of the newest and the oldest runs, and of those that have jobs."""
    c = schema.runs.c
    prefixes = select(func.substr(c.state, 1, encryption.PREFIX_BYTES, type_=sa.LargeBinary))
    busy = db.scalars(select(schema.jobs.c.run_id).distinct().limit(most)).all()
    queries = (prefixes.order_by(c.id).limit(most), prefixes.order_by(c.id.desc()).limit(most))
    found = {one for query in (*queries, prefixes.where(c.id.in_(busy))) for one in db.scalars(query)}
    return {encryption.name_of_key(prefix) for prefix in found if prefix.startswith(encryption.MARK)}
