"""Long text, stored once per run under its SHA-256 and never changed."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, select

from ...errors import WorkflowNotFound
from ..db import packets
from ..db.columns import insert_if_absent, pack, unpack
from ..db.prepared import Prepared
from ..tables.schema import blobs

_PART_BYTES = 1024 * 1024
_c = blobs.c
_INSERT = Prepared(insert_if_absent(blobs))
_READ = (
    select(_c.content)
    .where(_c.run_id == bindparam("run_id"), _c.digest == bindparam("digest"))
    .order_by(_c.part)
)


def insert(db: Connection, run_id: int, texts: Mapping[str, str]) -> None:
    packed = {digest: pack(text) for digest, text in texts.items()}
    size = _PART_BYTES
    if max(map(len, packed.values())) > packets.ALWAYS_FITS:
        size = min(size, packets.largest_value(db))
    rows = [
        {"run_id": run_id, "digest": digest, "part": part, "content": data[start : start + size]}
        for digest, data in packed.items()
        for part, start in enumerate(range(0, len(data), size))
    ]
    _INSERT.insert(db, rows)


def find(db: Connection, run_id: int, digest: str, *, lock: bool = False) -> str | None:
    query = _READ.with_for_update() if lock else _READ
    parts = db.scalars(query, {"run_id": run_id, "digest": digest}).all()
    return unpack(b"".join(parts)) if parts else None


def read(db: Connection, run_id: int, digest: str) -> str:
    """A replica may not have it yet, and a proxy sends a locking read to the primary."""
    text = find(db, run_id, digest) or find(db, run_id, digest, lock=True)
    if text is None:
        raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")
    return text
