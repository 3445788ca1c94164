"""Definitions, each stored once under its hash and the name of its encryption key.

A dispatch writes its run and then locks the definition's row. A purge locks that row and then looks for runs,
uncommitted ones too. Whichever comes second sees the other, so no run is left without its definition.

A caller's transaction that is the first to use a definition stores it as a numbered copy. Had it added the
common row, every other dispatch of that workflow would wait for its commit.
"""

import secrets
from collections.abc import Mapping

from sqlalchemy import Connection, LargeBinary, bindparam, select, type_coerce

from ...errors import WorkflowNotFound
from ..db import encryption
from ..db.columns import unseal
from ..db.database import Query
from ..db.dialects import insert_if_absent, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import definitions, runs, schedules

_c = definitions.c
_HAS_HASH = _c.hash == bindparam("of_hash")
_NUMBERS = select(_c.copy).where(_HAS_HASH, _c.key_name == bindparam("key"))
_SHARE = Prepared(_NUMBERS.where(_c.copy == bindparam("number")).with_for_update(read=True))
_INSERT = Prepared(insert_if_absent(definitions))
_COPIES = select(_c.key_name, type_coerce(_c.content, LargeBinary)).where(_HAS_HASH)
_RUNS = using_index(select(runs.c.id), runs, "queuety_runs_definition")
_ONE_RUN = _RUNS.where(runs.c.definition_hash == bindparam("of_hash")).limit(1)
_ONE_SCHEDULE = select(schedules.c.id).where(schedules.c.definition_hash == bindparam("of_hash")).limit(1)


def store(packet: Packet, texts: Mapping[str, str], *, for_caller: bool = False) -> None:
    """Send the packet, and add those of the definitions that are not stored. ``texts`` is by hash."""
    keys = encryption.in_use.get()
    key_name = keys.names[0] if keys else ""
    for digest in sorted(texts):
        which = {"of_hash": digest, "key": key_name}
        # A caller looks first, since locking a row that is not there would lock the gap around it.
        number = packet.db.scalar(_NUMBERS.limit(1), which) if for_caller else 0
        if number is None or not packet.read(_SHARE, {**which, "number": number}):
            row = {"hash": digest, "key_name": key_name, "copy": secrets.randbits(62) if for_caller else 0}
            packet.insert(_INSERT, [{**row, "content": texts[digest]}]).send()


def read(db: Connection, digest: str, afresh: Query | None) -> str:
    """The definition's text. ``afresh`` reads what a replica, or a caller's snapshot, does not have yet."""
    copies = db.execute(_COPIES, {"of_hash": digest}).all()
    if not copies and afresh:
        return afresh(lambda other: read(other, digest, None))
    if not copies:
        message = "The workflow's definition is gone from queuety_definitions. Was it just purged?"
        raise WorkflowNotFound(message)
    keys = encryption.in_use.get()
    readable = ["", *(keys.names if keys else ())]
    return unseal(max(copies, key=lambda copy: copy[0] in readable)[1])


def texts(db: Connection, most: int) -> list[str]:
    return list(db.scalars(select(_c.content).limit(most)))


def unused(db: Connection) -> list[str]:
    """The hashes of those that no committed run has."""
    a_run = _RUNS.where(runs.c.definition_hash == _c.hash)
    return list(db.scalars(select(_c.hash).where(a_run.limit(1).scalar_subquery().is_(None)).distinct()))


def delete_if_unused(db: Connection, digest: str) -> None:
    """It waits for no lock, and raises a contention error if a dispatch is using the definition."""
    db.execute(select(_c.hash).where(_HAS_HASH).with_for_update(nowait=True), {"of_hash": digest}).all()
    if not any(
        db.scalar(one.with_for_update(nowait=True), {"of_hash": digest}) for one in (_ONE_RUN, _ONE_SCHEDULE)
    ):
        db.execute(definitions.delete().where(_HAS_HASH), {"of_hash": digest})
