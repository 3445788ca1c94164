"""Everything that belongs to a run, table by table: to copy it, export it and delete it."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, select

from ..db import encryption
from ..db.columns import unpack
from ..db.dialects import delete_listed, in_batches
from ..db.prepared import Packet
from ..tables import schema
from . import blobs, references, runs

_OWNED = {
    table.name.removeprefix("queuety_"): table
    for table in schema.metadata.sorted_tables
    if "run_id" in table.c and table is not schema.tickets  # which go only under their allowances' locks
}
_BINARY = {"blobs": "content", "signals": "id_digest"}
_ROWS_PER_INSERT = 1000


def required_columns(name: str) -> list[str]:
    return [column.name for column in _OWNED[name].c if column.name != "run_id" and not column.nullable]


def read(db: Connection, run_id: int, name: str) -> list[dict[str, Any]]:
    """The rows as JSON values, without the run's id."""
    if name == "blobs":
        return [
            {"digest": digest, "part": number, "content": b64encode(part).decode()}
            for digest, data in sorted(
                blobs.decrypted(db, run_id, partial(references.of_run, db, run_id)).items()
            )
            for number, part in blobs.parts_of(data)
        ]
    table = _OWNED[name]
    columns = [column for column in table.c if column.name != "run_id"]
    query = select(*columns).where(table.c.run_id == run_id).order_by(*table.primary_key)
    rows = [dict(row) for row in db.execute(query).mappings()]
    for row in rows if name == "signals" else ():
        if row["signal_id"]:  # the stored hash may need this database's secret
            row["id_digest"] = runs.key_digest(row["signal_id"])
    if binary := _BINARY.get(name):
        rows = [{**row, binary: b64encode(row[binary]).decode()} for row in rows]
    return rows


def insert(db: Connection, run_id: int, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    if binary := _BINARY.get(name):
        rows = [{**row, binary: b64decode(row[binary])} for row in rows]
    if name == "blobs" and rows:
        by_digest = blobs.joined((row["digest"], row["content"]) for row in rows)
        texts = {digest: unpack(data) for digest, data in by_digest.items()}
        blobs.insert(packet := Packet(db), run_id, texts)
        packet.send()
        return
    if name == "signals" and encryption.in_use.get():
        rows = [{**row, "match_key": None} for row in rows]
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        batch = rows[start : start + _ROWS_PER_INSERT]
        db.execute(_OWNED[name].insert(), [{**row, "run_id": run_id} for row in batch])


def delete(db: Connection, run_ids: Sequence[int]) -> None:
    c = schema.runs.c
    parents = set(db.scalars(select(c.parent_id).where(c.id.in_(run_ids)))) - {None}
    for key in (*(table.c.run_id for table in _OWNED.values()), c.id):
        delete_listed(db, key, run_ids)
    for some in in_batches({*run_ids, *parents}):
        blobs.delete_shared(db, blobs.shared_with_nobody(db, some))
