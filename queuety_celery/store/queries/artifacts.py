"""Named outputs of a run, kept outside its state."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.exc import IntegrityError

from ..db.columns import Row
from ..db.lookups import among, as_stored, forms_of
from ..tables.schema import artifacts

_c = artifacts.c


def put(db: Connection, run_id: int, name: str, **values: Any) -> None:
    if earlier := forms_of(_c.name, name)[1:]:
        of_run = _c.run_id == run_id
        for stored in db.scalars(
            select(as_stored(_c.name)).where(of_run, as_stored(_c.name).in_(earlier))
        ).all():
            db.execute(artifacts.delete().where(of_run, as_stored(_c.name) == stored))
    # Inserting first, since looking for a row that is not there would lock a gap in a caller's transaction.
    try:
        db.execute(artifacts.insert(), {"run_id": run_id, "name": name, **values})
    except IntegrityError:
        db.execute(artifacts.update().where(_c.run_id == run_id, _c.name == name).values(values))


def read(db: Connection, run_id: int, name: str | None = None) -> Sequence[Row]:
    query = select(artifacts).where(_c.run_id == run_id)
    rows = db.execute(query if name is None else query.where(among(_c.name, [name])))
    return sorted(rows, key=lambda row: row.name)


def names(db: Connection, run_id: int) -> list[str]:
    return sorted(db.scalars(select(_c.name).where(_c.run_id == run_id)))
