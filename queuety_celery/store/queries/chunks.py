"""What streaming steps have yielded, numbered from 0 within each activation."""

from sqlalchemy import Connection, func, select

from ..db.columns import insert_if_absent
from ..tables.schema import chunks

_c = chunks.c
_INSERT = insert_if_absent(chunks)


def append(db: Connection, run_id: int, step: int, activation: int, number: int, content: str) -> None:
    """Safe to repeat."""
    db.execute(
        _INSERT,
        {"run_id": run_id, "step": step, "activation": activation, "number": number, "content": content},
    )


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
