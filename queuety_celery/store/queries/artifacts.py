"""Named outputs of a run, kept outside its state."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.exc import IntegrityError

from ..db.columns import Row
from ..tables.schema import artifacts

_c = artifacts.c


def put(db: Connection, run_id: int, name: str, **values: Any) -> None:
    # Inserting first, since looking for a row that is not there would lock a gap in a caller's transaction.
    try:
        db.execute(artifacts.insert(), {"run_id": run_id, "name": name, **values})
    except IntegrityError:
        db.execute(artifacts.update().where(_c.run_id == run_id, _c.name == name).values(values))


def read(db: Connection, run_id: int, name: str | None = None) -> Sequence[Row]:
    query = select(artifacts).where(_c.run_id == run_id).order_by(_c.name)
    return db.execute(query if name is None else query.where(_c.name == name)).all()


def names(db: Connection, run_id: int) -> list[str]:
    return list(db.scalars(select(_c.name).where(_c.run_id == run_id).order_by(_c.name)))
