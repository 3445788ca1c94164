"""Long text, stored once per run under its SHA-256 and never changed."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection, bindparam, select

from ...errors import WorkflowNotFound
from ..db import packets
from ..db.columns import insert_if_absent, pack, unpack
from ..db.prepared import Packet, Prepared
from ..tables.schema import blobs

_PART_BYTES = 1024 * 1024
_c = blobs.c
_INSERT = Prepared(insert_if_absent(blobs))
_READ = (
    select(_c.content)
    .where(_c.run_id == bindparam("run_id"), _c.digest == bindparam("digest"))
    .order_by(_c.part)
)
_FIND = Prepared(_READ)


def find_all(db: Connection, run_id: int, digests: Collection[str]) -> dict[str, str]:
    """In one round trip. A proxy may send it to a replica, which may lack some."""
    packet = Packet(db)
    for digest in digests:
        packet.add(_FIND, {"run_id": run_id, "digest": digest})
    return {
        digest: unpack(b"".join(part for (part,) in answer.rows))
        for digest, answer in zip(digests, packet.send(), strict=True)
        if answer.rows
    }


def insert(packet: Packet, run_id: int, texts: Mapping[str, str]) -> None:
    packed = {digest: pack(text) for digest, text in texts.items()}
    size = _PART_BYTES
    if max(map(len, packed.values())) > packets.ALWAYS_FITS:
        size = min(size, packets.largest_value(packet.db))
    rows = [
        {"run_id": run_id, "digest": digest, "part": part, "content": data[start : start + size]}
        for digest, data in packed.items()
        for part, start in enumerate(range(0, len(data), size))
    ]
    packet.insert(_INSERT, rows)


def find(db: Connection, run_id: int, digest: str) -> str | None:
    return find_all(db, run_id, [digest]).get(digest)


def read(db: Connection, run_id: int, digest: str) -> str:
    """A replica may not have it yet, and a proxy sends a locking read to the primary."""
    if text := find(db, run_id, digest):
        return text
    parts = db.scalars(_READ.with_for_update(), {"run_id": run_id, "digest": digest}).all()
    if not parts:
        raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")
    return unpack(b"".join(parts))
