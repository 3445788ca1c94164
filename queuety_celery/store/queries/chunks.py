"""What streaming steps have yielded, numbered from 0 within each activation."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, func, select

from ..db.columns import insert_if_absent
from ..tables.records import Row
from ..tables.schema import chunks

_c = chunks.c
_INSERT = insert_if_absent(chunks)


def append(
    db: Connection, run_id: int, step: int, activation: int, number: int, content: str, after_event: int
) -> None:
    """Safe to repeat. ``after_event`` is the run's last event when the attempt began."""
    place = {"run_id": run_id, "step": step, "activation": activation, "number": number}
    db.execute(_INSERT, {**place, "content": content, "after_event": after_event})


def with_places(
    db: Connection, run_id: int, step: int, activation: int, start: int, most: int
) -> Sequence[Row]:
    query = select(_c.number, _c.after_event, _c.content).where(_c.run_id == run_id, _c.step == step)
    return db.execute(
        query.where(_c.activation == activation, _c.number >= start).order_by(_c.number).limit(most)
    ).all()


def read(
    db: Connection,
    run_id: int,
    step: int,
    activation: int,
    start: int,
    most: int | None = None,
    *,
    lock: bool = False,
) -> list[str]:
    query = select(_c.content).where(_c.run_id == run_id, _c.step == step, _c.activation == activation)
    query = query.where(_c.number >= start).order_by(_c.number).limit(most)
    return list(db.scalars(query.with_for_update() if lock else query))


def latest_activation(db: Connection, run_id: int, step: int) -> int:
    """Zero if the step has yielded nothing."""
    return db.scalar(select(func.max(_c.activation)).where(_c.run_id == run_id, _c.step == step)) or 0


def renumber(db: Connection, run_id: int, places: Mapping[int, int]) -> None:
    """A step that has no new place gets -1."""
    of_run = _c.run_id == run_id
    for step, activation in db.execute(select(_c.step, _c.activation).where(of_run).distinct()).all():
        its = chunks.update().where(of_run, _c.step == step, _c.activation == activation)
        db.execute(its.values(step=places.get(step, -1)))
