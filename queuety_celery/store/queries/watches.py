"""Which runs wait for which. A row holds what it takes to wake the waiter without locking it."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select, type_coerce

from ...model import Priority
from ...values.formats import Damaged
from ..db.columns import BYTES, insert_if_absent, load_document, unpack
from ..db.prepared import Packet, Prepared
from ..tables import job_details
from ..tables.job_details import JobKind, WakeDetails
from ..tables.records import Row, member
from ..tables.schema import watches
from . import deleting

_c = watches.c
_INSERT = insert_if_absent(watches)
_ON = Prepared(select(_c.run_id, type_coerce(_c.wake, BYTES)).where(_c.target_id == bindparam("target_id")))


class Wake(NamedTuple):
    """The job that a waiter gets."""

    queue: str
    priority: str
    details: WakeDetails


def insert(db: Connection, run_id: int, target_ids: Sequence[int], wake: Wake) -> None:
    document = {"lane": [wake.queue, wake.priority], **wake.details.to_document()}
    if target_ids:
        db.execute(
            _INSERT, [{"run_id": run_id, "target_id": target, "wake": document} for target in target_ids]
        )


def on(packet: Packet, target_id: int) -> Sequence[Row]:
    """Each waiter's id and its ``wake``, still packed."""
    return packet.read(_ON, {"target_id": target_id})


def parse_wake(packed: bytes) -> Wake:
    document = load_document(unpack(packed))
    details = job_details.parse(JobKind.WAKE.value, document)
    match document.get("lane"):
        case [str(queue), str(priority)] if isinstance(details, WakeDetails):
            return Wake(queue, member(Priority, priority).value, details)
    raise Damaged("bad queue or priority")


def delete(db: Connection, run_id: int, *, by_key: bool = False) -> None:
    deleting.delete(db, watches, _c.run_id == run_id, by_key=by_key)


def targets(db: Connection, run_id: int, most: int, *, first: int) -> list[int]:
    """Some of the runs that this one waits for, with ``first`` if it is one of them."""
    query = select(watches.c.target_id).where(watches.c.run_id == run_id)
    return [*db.scalars(query.where(watches.c.target_id == first)), *db.scalars(query.limit(most))]
