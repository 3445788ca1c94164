"""The branches of the fan-out that a run is in. They are deleted when it leaves the step."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from ..db.prepared import Prepared
from ..tables.records import Row
from ..tables.schema import branches
from . import deleting

_c = branches.c
_OF_RUN = _c.run_id == bindparam("of_run")
_INSERT = branches.insert()
_END = Prepared(branches.update().where(_OF_RUN, _c.position == bindparam("at")))
_NEXT_OPEN = (
    select(_c.position, _c.item)
    .where(_OF_RUN, _c.position >= bindparam("start"), _c.output.is_(None), _c.error.is_(None))
    .order_by(_c.position)
    .limit(bindparam("most"))
)
_ENDED = (
    select(_c.position, _c.item, _c.output, _c.error)
    .where(_OF_RUN, _c.output.is_not(None) | _c.error.is_not(None))
    .order_by(_c.position)
    .with_for_update()
)
_ROWS_PER_INSERT = 5000


def insert(db: Connection, run_id: int, items: Sequence[str | None]) -> None:
    for start in range(0, len(items), _ROWS_PER_INSERT):
        batch = enumerate(items[start : start + _ROWS_PER_INSERT], start)
        db.execute(_INSERT, [{"run_id": run_id, "position": at, "item": item} for at, item in batch])


def end(db: Connection, run_id: int, position: int, *, output: str | None, error: str | None) -> None:
    _END.write(db, {"of_run": run_id, "at": position, "output": output, "error": error})


def next_open(db: Connection, run_id: int, start: int, most: int) -> Sequence[Row]:
    return db.execute(_NEXT_OPEN, {"of_run": run_id, "start": start, "most": most}).all()


def ended(db: Connection, run_id: int) -> Sequence[Row]:
    return db.execute(_ENDED, {"of_run": run_id}).all()


def reopen_failed(db: Connection, run_id: int) -> None:
    db.execute(branches.update().where(_c.run_id == run_id, _c.error.is_not(None)).values(error=None))


def delete(db: Connection, run_id: int, *, by_key: bool) -> None:
    deleting.delete(db, branches, _c.run_id == run_id, by_key=by_key)
