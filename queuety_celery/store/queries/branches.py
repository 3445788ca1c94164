"""The branches of the fan-out that a run is in. They are deleted when it leaves the step."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, select

from ...values.state import Entry
from ..db.columns import Row
from ..db.dialects import in_batches
from ..db.prepared import Packet, Prepared
from ..tables.schema import branches
from . import deleting

_c = branches.c
_OF_RUN = _c.run_id == bindparam("of_run")
_INSERT = Prepared(branches.insert())
_NEXT_OPEN = (
    select(_c.position, _c.item)
    .where(_OF_RUN, _c.position >= bindparam("start"), _c.output.is_(None), _c.error.is_(None))
    .order_by(_c.position)
    .limit(bindparam("most"))
)
_ENDED = Prepared(
    select(_c.position, _c.item, _c.output, _c.error)
    .where(_OF_RUN, _c.output.is_not(None) | _c.error.is_not(None))
    .order_by(_c.position)
    .with_for_update()
)
_ITEMS = Prepared(
    select(_c.position, _c.item)
    .where(_OF_RUN, _c.position.between(bindparam("first"), bindparam("last")))
    .with_for_update()
)


def insert(db: Connection, run_id: int, items: Sequence[str | None]) -> None:
    _INSERT.insert(db, [{"run_id": run_id, "position": at, "item": item} for at, item in enumerate(items)])


def end(packet: Packet, run_id: int, outputs: Mapping[int, Entry], errors: Mapping[int, str]) -> None:
    """Both are by position."""
    packet.update_each(_c.output, _c.position, outputs, run_id=run_id)
    packet.update_each(_c.error, _c.position, errors, run_id=run_id)


def items(db: Connection, run_id: int, positions: range) -> dict[int, str]:
    found = _ITEMS.read(db, {"of_run": run_id, "first": positions[0], "last": positions[-1]})
    return {row[0]: row[1] for row in found}


def next_open(db: Connection, run_id: int, start: int, most: int) -> Sequence[Row]:
    return db.execute(_NEXT_OPEN, {"of_run": run_id, "start": start, "most": most}).all()


def ended(db: Connection, run_id: int) -> Sequence[Row]:
    """The position, item, output and error of each. An output is an entry, as in a state."""
    return _ENDED.read(db, {"of_run": run_id})


def reopen_failed(db: Connection, run_id: int) -> None:
    db.execute(branches.update().where(_c.run_id == run_id, _c.error.is_not(None)).values(error=None))


def reopen(db: Connection, run_id: int, positions: Collection[int]) -> None:
    for some in in_batches(positions):
        db.execute(branches.update().where(_c.run_id == run_id, _c.position.in_(some)).values(output=None))


def delete(db: Connection, run_id: int, *, by_key: bool) -> None:
    deleting.delete(db, branches, _c.run_id == run_id, by_key=by_key)
