"""Finding the stored values that are not under the first key, and writing them again.

It never waits for a lock, so it is never part of a deadlock. A row that is locked is left for a later pass.
"""

import secrets
from base64 import b64decode
from collections.abc import Sequence
from operator import eq
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Table, and_, bindparam, func, or_, select
from sqlalchemy.exc import IntegrityError

from ..db import encryption, sealed_headers
from ..db.columns import (
    Digest,
    Document,
    Encoded,
    Headers,
    HexDigest,
    JobDocument,
    PlainDocument,
    PrivateName,
    PrivateText,
    Row,
    unseal,
)
from ..db.dialects import using_index
from ..db.encryption import Keys
from ..db.lookups import as_stored
from ..db.prepared import Packet
from ..tables import schema
from . import blobs, definitions, pieces, runs

Key = tuple[Any, ...]

_ROWS_PER_PAGE = 200
_BYTES_AT_ONCE = 4 * 1024 * 1024
_BEGINNING = 40
_PROTECTED = Document | Encoded | PrivateText | JobDocument | Headers | PrivateName | Digest | HexDigest
_COLUMNS = {
    table: [column for column in table.c if isinstance(column.type, _PROTECTED)]
    for table in schema.metadata.sorted_tables
} | {schema.blobs: [schema.blobs.c.content]}
TABLES = [table for table, columns in _COLUMNS.items() if columns]


def _key_of(table: Table) -> list[Any]:
    return [as_stored(one) if isinstance(one.type, _PROTECTED) else one for one in table.primary_key]


def page(
    db: Connection, table: Table, after: Key | None, keys: Keys, *, from_end: bool = False
) -> tuple[Key | None, list[list[Key]]]:
    """The last key that was looked at, and the stale rows in groups that fit in memory."""
    key, columns = _key_of(table), _COLUMNS[table]
    beginnings = [
        sa.type_coerce(column, PlainDocument)
        if isinstance(column.type, JobDocument)
        else func.substr(column, 1, _BEGINNING, type_=as_stored(column).type)
        for column in columns
    ]
    size: Any = sum(func.coalesce(func.length(column), 0) for column in columns)
    query = select(size, *(one.label(None) for one in (*key, *beginnings))).where(_follows(key, after))
    if table is schema.blobs:
        query = query.where(table.c.part == 0)
    order = [one.desc() if from_end else one for one in table.primary_key]
    rows = db.execute(using_index(query, table, "PRIMARY").order_by(*order).limit(_ROWS_PER_PAGE)).all()
    groups: list[list[Key]] = []
    total = _BYTES_AT_ONCE
    for length, *rest in rows:
        found = zip(columns, rest[len(key) :], strict=True)
        if any(
            beginning is not None and _is_stale(column.type, beginning, keys) for column, beginning in found
        ):
            if total + length > _BYTES_AT_ONCE:
                groups.append([])
                total = 0
            groups[-1].append(tuple(rest[: len(key)]))
            total += length
    return tuple(rows[-1][1 : 1 + len(key)]) if rows else None, groups


def stale_tables(db: Connection, keys: Keys) -> list[str]:
    """Going by the first and the last rows of each, which is where ``rekey`` begins and ends."""
    ends = [(table, from_end) for table in TABLES for from_end in (False, True)]
    return sorted({table.name for table, end in ends if page(db, table, None, keys, from_end=end)[1]})


def _follows(key: Sequence[Any], after: Key | None) -> Any:
    """Spelled out, because MariaDB uses no index to compare two rows."""
    if after is None:
        return sa.true()
    return or_(*(and_(*map(eq, key[:place], after), key[place] > after[place]) for place in range(len(key))))


def _is_stale(kind: Any, beginning: Any, keys: Keys) -> bool:
    if isinstance(kind, Digest):
        return len(beginning) == kind.plain_length
    if isinstance(kind, HexDigest):
        return not beginning.startswith(kind.MARK)
    if isinstance(kind, Headers):
        return sealed_headers.is_stale(beginning.decode(errors="replace"), keys)
    if not isinstance(kind, JobDocument):
        return not beginning.startswith(keys.prefixes[0])
    if beginning.get("headers") and sealed_headers.is_stale(beginning["headers"], keys):
        return True
    if "encrypted" in beginning:
        return not b64decode(beginning["encrypted"]).startswith(keys.prefixes[0])
    return any(name in beginning for name in JobDocument.VALUES)


def rewrite(db: Connection, table: Table, keys: Sequence[Key]) -> int:
    """Returns how many of the rows it could lock."""
    if table is schema.blobs:
        return _rewrite_blobs(db, keys)
    if table is schema.definitions:
        return _rewrite_definitions(db, keys)
    if table in (schema.signals, schema.artifacts):  # their run's lock keeps writers from changing the form
        locked = runs.statuses(db, list({run_id for run_id, _ in keys}), lock=True, wait=False)
        keys = [one for one in keys if one[0] in locked]
    key, columns = _key_of(table), _COLUMNS[table]
    listed = or_(sa.false(), *(and_(*map(eq, key, one)) for one in keys))
    query = select(*(one.label(f"key_{place}") for place, one in enumerate(key)), *columns)
    query = using_index(query, table, "PRIMARY").where(listed)
    rows = db.execute(query.with_for_update(skip_locked=True)).all()
    its_row = [one == bindparam(f"key_{place}") for place, one in enumerate(key)]
    statement = table.update().where(*its_row)
    if table is schema.signals:
        statement = statement.values(match_key=None)  # a hash of its data
    if table is schema.runs:  # so that no worker copies headers from a row that it read before
        statement = statement.values(revision=table.c.revision + 1)
    for values in (_readable(table, row) for row in rows):
        try:
            db.execute(statement, values)
        except IntegrityError:  # its key has been used again since, and the newer row counts
            if table is schema.runs:
                db.execute(statement, {**values, "key_digest": secrets.token_bytes(16)})
            else:
                db.execute(table.delete().where(*its_row), values)
    return len(rows)


def _readable(table: Table, row: Row) -> dict[str, Any]:
    """Raises, and names the key, for a job that could be written back without being opened."""
    if table is schema.jobs:
        if "encrypted" in row.details:
            JobDocument.decrypt(row.details["encrypted"])
        sealed_headers.opened(row.details.get("headers") or "", encryption.in_use.get())
    return dict(row._mapping)


def _rewrite_blobs(db: Connection, keys: Sequence[Key]) -> int:
    """Each gets a new name, so its run is locked against being deleted meanwhile."""
    c, count = schema.blobs.c, 0
    owners = list({abs(run_id) for run_id, *_ in keys})
    locked = runs.statuses(db, owners, lock=True, wait=False)
    busy = runs.statuses(db, owners).keys() - locked.keys()
    for run_id, name, _ in keys:
        its_parts = (c.run_id == run_id, c.digest == name)
        query = select(c.digest, c.content).where(*its_parts).order_by(c.part).with_for_update()
        # What a run shared with its legs outlives it.
        is_ours = run_id in locked if run_id > 0 else -run_id not in busy
        for data in blobs.joined(db.execute(query)).values() if is_ours else ():
            text = unseal(data)
            db.execute(schema.blobs.delete().where(*its_parts))
            blobs.insert(packet := Packet(db), run_id, {pieces.digest_of(text): text})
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
