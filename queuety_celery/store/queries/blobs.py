"""Long text, stored once per run under its SHA-256 and never changed.

Encrypted text is stored under a hash of that which needs its key. What a run's legs inherit is stored once
for all of them, under the negative of the run's id, and stays until the run and all its children are gone.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, exists, func, select

from ...errors import WorkflowNotFound
from ...values import codec
from ..db import encryption, packets
from ..db.columns import seal, unpack, unseal
from ..db.database import Query
from ..db.dialects import delete_listed, in_batches, insert_if_absent, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import blobs, runs
from . import pieces

_PART_BYTES = 1024 * 1024
_c = blobs.c
_INSERT = Prepared(insert_if_absent(blobs))
_TEXTS = select(_c.digest, _c.content).order_by(_c.digest, _c.part)
_OF_RUN = _TEXTS.where(_c.run_id == bindparam("run_id"))
_SHARED_BY_PARENT = select(-runs.c.parent_id).where(runs.c.id == bindparam("run_id")).scalar_subquery()
_INHERITED = _TEXTS.where(_c.run_id == _SHARED_BY_PARENT)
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


def not_shared(db: Connection, run_id: int, digests: AbstractSet[str]) -> AbstractSet[str]:
    """Those that the run has not yet stored for its legs."""
    by_name, found = _by_name(digests), set[str]()
    for some in in_batches(by_name):
        query = select(_c.digest).where(_c.run_id == -run_id, _c.digest.in_(some))
        found.update(by_name[name] for name in db.scalars(query))
    return digests - found


def share(db: Connection, run_id: int, texts: Mapping[str, str]) -> None:
    insert(packet := Packet(db), -run_id, texts)
    packet.send()


def shared_with_nobody(db: Connection, among: Collection[int] | None = None) -> list[int]:
    """The runs that shared texts, and are gone with all their children. That never changes again."""
    query = select(_c.run_id).distinct()
    query = query.where(_c.run_id < 0 if among is None else _c.run_id.in_([-one for one in among]))
    owners = query.subquery()
    is_gone = (~exists().where(column == -owners.c.run_id) for column in (runs.c.id, runs.c.parent_id))
    return list(db.scalars(select(-owners.c.run_id).where(*is_gone)))


def delete_shared(db: Connection, run_ids: Sequence[int]) -> None:
    if run_ids:
        delete_listed(db, _c.run_id, [-run_id for run_id in run_ids])


def delete(db: Connection, run_id: int, digests: Collection[str]) -> None:
    _delete(db, run_id, digests)
    if _delete(db, run_id, map(pieces.index_digest, digests)):
        left = [unseal(data) for data in joined(db.execute(_OF_RUN, {"run_id": run_id})).values()]
        in_use = {digest for stored in left for digest in pieces.named_in(stored)}
        _delete(db, run_id, set(map(codec.hash_of, filter(pieces.is_piece, left))) - in_use)


def _delete(db: Connection, run_id: int, digests: Iterable[str]) -> int:
    statement = blobs.delete().where(_c.run_id == run_id)
    batches = in_batches(_by_name(digests))
    return sum(db.execute(statement.where(_c.digest.in_(some))).rowcount for some in batches)


def _by_name(digests: Iterable[str]) -> dict[str, str]:
    return {name: digest for digest in digests for name in names(digest)}


def _stored(db: Connection, query: Any, run_id: int, digests: Iterable[str]) -> dict[str, str]:
    by_name, found = _by_name(digests), {}
    for some in in_batches(by_name):
        rows = db.execute(using_index(query.where(_c.digest.in_(some)), blobs, "PRIMARY"), {"run_id": run_id})
        found.update({by_name[name]: unseal(data) for name, data in joined(rows).items()})
    return found


def _find(db: Connection, run_id: int, digests: AbstractSet[str], *, lock: bool) -> dict[str, str]:
    own, inherited = (query.with_for_update() if lock else query for query in (_OF_RUN, _INHERITED))
    by_index = {pieces.index_digest(digest): digest for digest in digests}
    stored = _stored(db, own, run_id, [*digests, *by_index])
    indexes = {digest: stored[name] for name, digest in by_index.items() if name in stored}
    found = {digest: stored[digest] for digest in digests & stored.keys()}
    stored = _stored(db, own, run_id, {one for index in indexes.values() for one in pieces.named_in(index)})
    for digest, index in indexes.items():
        with suppress(KeyError):
            found[digest] = pieces.join(index, stored)
    return found | _stored(db, inherited, run_id, digests - found.keys())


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
    prefixes = select(PREFIX).where(_c.part == 0).distinct()
    own = db.scalars(prefixes.where(_c.run_id == run_id)).all()
    for prefix in [*own, *db.scalars(prefixes.where(_c.run_id == _SHARED_BY_PARENT), {"run_id": run_id})]:
        if prefix.startswith(encryption.MARK) and not (keys and prefix in keys.prefixes):
            raise encryption.missing_key(prefix, has_others=bool(keys))
    raise WorkflowNotFound(f"Part of workflow {run_id} is gone from queuety_blobs. Was it just purged?")


def beginnings(db: Connection, run_id: int, digests: AbstractSet[str], length: int) -> dict[str, bytes]:
    """Up to ``length`` bytes of each text. The rest is not fetched of one that is whole and plain."""

    def cut_short(texts: Mapping[str, str]) -> dict[str, bytes]:
        return {digest: codec.to_bytes(text[:length])[:length] for digest, text in texts.items()}

    if not digests or encryption.in_use.get():
        return cut_short(read(db, run_id, digests))
    # Compressed text is never much longer than the text itself.
    start = func.substr(_c.content, 1, length + 512, type_=LargeBinary)
    query = select(_c.digest, start).where(_c.run_id == run_id, _c.digest.in_(digests), _c.part == 0)
    found = {
        digest: zlib.decompressobj().decompress(data, length) if data.startswith(b"x") else data[:length]
        for digest, data in db.execute(query)
    }
    return found | cut_short(_find(db, run_id, digests - found.keys(), lock=False))


def decrypted(db: Connection, run_id: int, in_use: Callable[[], AbstractSet[str]]) -> dict[str, bytes]:
    """All of the run's own, and those that it inherited and uses. They are packed, by their plain digests."""

    def of(query: Any) -> dict[str, bytes]:
        found = {}
        for name, data in joined(db.execute(query, {"run_id": run_id})).items():
            packed = encryption.decrypt(data)
            found[name if packed is data else pieces.digest_of(unpack(packed))] = packed
        return found

    inherited = of(_INHERITED)
    used = inherited.keys() & in_use() if inherited else ()
    return {digest: inherited[digest] for digest in used} | of(_OF_RUN)
