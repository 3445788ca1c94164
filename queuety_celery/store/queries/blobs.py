"""Long text, stored once per run under its SHA-256 and never changed.

Encrypted text is stored under a hash of that which needs its key.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, func, select

from ...errors import WorkflowNotFound
from ...values import codec
from ..db import encryption, packets
from ..db.columns import seal, unpack, unseal
from ..db.database import Query
from ..db.dialects import in_batches, insert_if_absent, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import blobs

_PART_BYTES = 1024 * 1024
_c = blobs.c
_INSERT = Prepared(insert_if_absent(blobs))
_OF_RUN = select(_c.digest, _c.content).where(_c.run_id == bindparam("run_id")).order_by(_c.digest, _c.part)
PREFIX = func.substr(_c.content, 1, encryption.PREFIX_BYTES, type_=LargeBinary)


def names(digest: str) -> list[str]:
    """The names that a text may be stored under. A new text gets the first."""
    keys = encryption.in_use.get()
    return [digest] if keys is None else [*keys.conceal_under_each(digest), digest]


def joined(rows: Iterable[Sequence[Any]]) -> dict[str, bytes]:
    """By the name that each is stored under. The rows are a name and a part each, in order."""
    return {name: b"".join(row[1] for row in parts) for name, parts in groupby(rows, lambda row: row[0])}


def parts_of(data: bytes, size: int = _PART_BYTES) -> Iterable[tuple[int, bytes]]:
    return enumerate(data[start : start + size] for start in range(0, len(data), size))


def insert(packet: Packet, run_id: int, texts: Mapping[str, str]) -> None:
    packed = {names(digest)[0]: seal(text) for digest, text in texts.items()}
    size = _PART_BYTES
    if max(map(len, packed.values())) > packets.ALWAYS_FITS:
        size = min(size, packets.largest_value(packet.db))
    rows = [
        {"run_id": run_id, "digest": name, "part": number, "content": part}
        for name, data in packed.items()
        for number, part in parts_of(data, size)
    ]
    packet.insert(_INSERT, rows)


def delete(db: Connection, run_id: int, digests: Iterable[str]) -> None:
    for some in in_batches(name for digest in digests for name in names(digest)):
        db.execute(blobs.delete().where(_c.run_id == run_id, _c.digest.in_(some)))


def _find(db: Connection, run_id: int, digests: Collection[str], *, lock: bool) -> dict[str, str]:
    by_name, found = {name: digest for digest in digests for name in names(digest)}, {}
    for some in in_batches(by_name):
        query = using_index(_OF_RUN.where(_c.digest.in_(some)), blobs, "PRIMARY")
        rows = db.execute(query.with_for_update() if lock else query, {"run_id": run_id})
        found.update({by_name[name]: unseal(data) for name, data in joined(rows).items()})
    return found


def read(
    db: Connection, run_id: int, digests: AbstractSet[str], elsewhere: Query | None = None
) -> dict[str, str]:
    """The texts by digest. ``elsewhere`` reads what the snapshot of a caller's transaction lacks."""
    found = _find(db, run_id, digests, lock=False)
    if not (missing := digests - found.keys()):
        return found
    if elsewhere:
        return found | elsewhere(lambda other: read(other, run_id, missing))
    # A replica may not have them yet, and a proxy sends a locking read to the primary.
    found |= _find(db, run_id, missing, lock=True)
    if found.keys() == digests:
        return found
    keys = encryption.in_use.get()
    # Without its key, not even the name of a text is known.
    for prefix in db.scalars(select(PREFIX).where(_c.run_id == run_id, _c.part == 0).distinct()):
        if prefix.startswith(encryption.MARK) and not (keys and prefix in keys.prefixes):
            raise encryption.missing_key(prefix, has_others=bool(keys))
    raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")


def beginnings(db: Connection, run_id: int, digests: AbstractSet[str], length: int) -> dict[str, bytes]:
    """Up to ``length`` bytes of each text. The rest is not fetched, unless it may be encrypted."""
    if not digests or encryption.in_use.get():
        return {digest: codec.to_bytes(text)[:length] for digest, text in read(db, run_id, digests).items()}
    # Compressed text is never much longer than the text itself.
    start = func.substr(_c.content, 1, length + 512, type_=LargeBinary)
    query = select(_c.digest, start).where(_c.run_id == run_id, _c.digest.in_(digests), _c.part == 0)
    return {
        digest: zlib.decompressobj().decompress(data, length) if data.startswith(b"x") else data[:length]
        for digest, data in db.execute(query)
    }


def decrypted(db: Connection, run_id: int) -> dict[str, bytes]:
    """All of the run's, packed, by their plain digests."""
    found = {}
    for name, data in joined(db.execute(_OF_RUN, {"run_id": run_id})).items():
        packed = encryption.decrypt(data)
        found[name if packed is data else codec.hash_of(unpack(packed))] = packed
    return found
