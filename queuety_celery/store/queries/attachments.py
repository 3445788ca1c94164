"""A page of what a run keeps beside its state. A long value is left in the database, and comes as None."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Label, case, false, func, null, select, type_coerce

from ..db.columns import using_index
from ..tables.records import Row
from ..tables.schema import artifacts, branches, chunks, events, signals

_LONGEST = 4096


def _if_short(column: Column[Any]) -> Label[Any]:
    short = case((func.length(column) > _LONGEST, null()), else_=column)
    return type_coerce(short, column.type).label(column.name)


def failed_branches(db: Connection, run_id: int, start: int, most: int) -> Sequence[Row]:
    c = branches.c
    query = select(c.position, _if_short(c.item), c.error).where(c.run_id == run_id, c.error.is_not(None))
    return db.execute(query.order_by(c.position).offset(start).limit(most)).all()


def open_branches(db: Connection, run_id: int, positions: Collection[int]) -> Sequence[Row]:
    c = branches.c
    query = select(c.position, _if_short(c.item)).where(c.run_id == run_id, c.position.in_(positions))
    return db.execute(query.where(c.output.is_(None), c.error.is_(None)).order_by(c.position)).all()


def tally_events(db: Connection, run_id: int, numbers: range) -> dict[str, int]:
    c = events.c
    query = select(c.kind, func.count()).where(c.run_id == run_id, c.number.between(numbers[0], numbers[-1]))
    return {row[0]: row[1] for row in db.execute(query.group_by(c.kind))}


def page_of_artifacts(db: Connection, run_id: int, start: int, most: int) -> Sequence[Row]:
    c = artifacts.c
    query = select(c.name, c.kind, c.step_name, c.updated_at, _if_short(c.body)).where(c.run_id == run_id)
    return db.execute(query.order_by(c.name).offset(start).limit(most)).all()


def latest_streams(db: Connection, run_id: int, most: int) -> Sequence[Row]:
    """Each step that has streamed, with its last activation that did. The newest first."""
    c = chunks.c
    newest = func.max(c.activation).label("activation")
    query = select(c.step, newest).where(c.run_id == run_id).group_by(c.run_id, c.step)
    return db.execute(query.order_by(newest.desc()).limit(most)).all()


def last_chunks(
    db: Connection, run_id: int, step: int, activation: int, before: int | None, most: int
) -> Sequence[Row]:
    """The newest first."""
    c = chunks.c
    query = select(c.number, _if_short(c.content)).where(c.run_id == run_id, c.step == step)
    if before is not None:
        query = query.where(c.number < before)
    return db.execute(query.where(c.activation == activation).order_by(c.number.desc()).limit(most)).all()


def unconsumed_signals(db: Connection, run_id: int, before: int | None, most: int) -> Sequence[Row]:
    """The newest first."""
    c = signals.c
    arrival = select(events.c.created_at).where(events.c.run_id == run_id, events.c.number == c.number)
    query = select(c.number, c.name, _if_short(c.data), arrival.scalar_subquery().label("received_at"))
    query = using_index(query, signals, "queuety_signals_waiting").where(
        c.run_id == run_id, c.consumed == false()
    )
    if before is not None:
        query = query.where(c.number < before)
    return db.execute(query.order_by(c.number.desc()).limit(most)).all()
