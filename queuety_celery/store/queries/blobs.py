"""Long text, stored once per run under its SHA-256 and never changed."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, select

from ...errors import WorkflowNotFound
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
    rows = [
        {"run_id": run_id, "digest": digest, "part": part, "content": data[start : start + _PART_BYTES]}
        for digest, data in packed.items()
        for part, start in enumerate(range(0, len(data), _PART_BYTES))
    ]
    _INSERT.insert(db, rows)


def read(db: Connection, run_id: int, digest: str, *, latest: bool = False) -> str:
    """``latest`` sees past the snapshot of a caller's REPEATABLE READ transaction."""
    query = _READ.with_for_update(read=True) if latest else _READ
    parts = db.scalars(query, {"run_id": run_id, "digest": digest}).all()
    if not parts:
        raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")
    return unpack(b"".join(parts))
