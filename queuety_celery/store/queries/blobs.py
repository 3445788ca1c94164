"""Long text, stored once per run under its SHA-256 and never changed.

Encrypted text is stored under a hash of that which needs its key.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, func, select

from ...errors import WorkflowNotFound
from ...values import codec
from ..db import encryption, packets
from ..db.columns import insert_if_absent, pack, unpack
from ..db.prepared import Packet, Prepared
from ..tables.schema import blobs

_PART_BYTES = 1024 * 1024
_c = blobs.c
_INSERT = Prepared(insert_if_absent(blobs))
_OF_RUN = select(_c.digest, _c.content).where(_c.run_id == bindparam("run_id")).order_by(_c.digest, _c.part)
PREFIX = func.substr(_c.content, 1, encryption.PREFIX_BYTES, type_=LargeBinary)


def digest_of(text: str) -> str:
    return sha256(codec.to_bytes(text)).hexdigest()


def _names(digest: str) -> list[str]:
    """Those that it may be stored under. A new one gets the first."""
    keys = encryption.in_use.get()
    return [digest] if keys is None else [*keys.conceal_under_each(digest), digest]


@cache
def _by_any_name(count: int, lock: bool) -> Prepared:
    query = _OF_RUN.where(_c.digest.in_([bindparam(f"name{number}") for number in range(count)]))
    return Prepared(query.with_for_update() if lock else query)


def _query(run_id: int, digest: str, *, lock: bool = False) -> tuple[Prepared, dict[str, Any]]:
    names = {f"name{number}": name for number, name in enumerate(_names(digest))}
    return _by_any_name(len(names), lock), {"run_id": run_id, **names}


def joined(rows: Iterable[Sequence[Any]]) -> dict[str, bytes]:
    """By the name that each is stored under. The rows are a name and a part each, in order."""
    return {name: b"".join(row[1] for row in parts) for name, parts in groupby(rows, lambda row: row[0])}


def _text_in(rows: Iterable[Sequence[Any]]) -> str | None:
    return next((unpack(encryption.decrypt(data)) for data in joined(rows).values()), None)


def find_all(db: Connection, run_id: int, digests: Collection[str]) -> dict[str, str]:
    """In one round trip. A proxy may send it to a replica, which may lack some."""
    packet = Packet(db)
    for digest in digests:
        packet.add(*_query(run_id, digest))
    found = zip(digests, packet.send(), strict=True)
    return {digest: text for digest, answer in found if (text := _text_in(answer.rows))}


def parts_of(data: bytes, size: int = _PART_BYTES) -> Iterable[tuple[int, bytes]]:
    return enumerate(data[start : start + size] for start in range(0, len(data), size))


def insert(packet: Packet, run_id: int, texts: Mapping[str, str]) -> None:
    packed = {_names(digest)[0]: encryption.encrypt(pack(text)) for digest, text in texts.items()}
    size = _PART_BYTES
    if max(map(len, packed.values())) > packets.ALWAYS_FITS:
        size = min(size, packets.largest_value(packet.db))
    rows = [
        {"run_id": run_id, "digest": name, "part": number, "content": part}
        for name, data in packed.items()
        for number, part in parts_of(data, size)
    ]
    packet.insert(_INSERT, rows)


def find(db: Connection, run_id: int, digest: str) -> str | None:
    return find_all(db, run_id, [digest]).get(digest)


def read(db: Connection, run_id: int, digest: str) -> str:
    """A replica may not have it yet, and a proxy sends a locking read to the primary."""
    if text := find(db, run_id, digest) or _text_in(Packet(db).read(*_query(run_id, digest, lock=True))):
        return text
    keys = encryption.in_use.get()
    # Without its key, not even its name is known.
    for prefix in db.scalars(select(PREFIX).where(_c.run_id == run_id, _c.part == 0).distinct()):
        if prefix.startswith(encryption.MARK) and not (keys and prefix in keys.prefixes):
            raise encryption.missing_key(prefix, has_others=bool(keys))
    raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")


def decrypted(db: Connection, run_id: int) -> dict[str, bytes]:
    """All of the run's, packed, by their plain digests."""
    found = {}
    for name, data in joined(db.execute(_OF_RUN, {"run_id": run_id})).items():
        packed = encryption.decrypt(data)
        found[name if packed is data else digest_of(unpack(packed))] = packed
    return found
