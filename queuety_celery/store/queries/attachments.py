"""A page of what a run keeps beside its state. A long value is left in the database, and comes as None."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Label, case, false, func, null, select, type_coerce

from ..db.columns import Row
from ..db.dialects import using_index
from ..tables.schema import artifacts, branches, chunks, events, signals
from .chunks import Stream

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


def page_of_artifacts(db: Connection, run_id: int, start: int, most: int) -> Sequence[Row]:
    c = artifacts.c
    query = select(c.name, c.kind, c.step_name, c.updated_at, _if_short(c.body)).where(c.run_id == run_id)
    return db.execute(query.order_by(c.name).offset(start).limit(most)).all()


def latest_streams(db: Connection, run_id: int, most: int) -> Sequence[Row]:
    """Each step that has streamed, with its last visit that did. The newest first."""
    c = chunks.c
    newest = func.max(c.visit).label("visit")
    query = select(c.run_id, c.step, newest).where(c.run_id == run_id).group_by(c.run_id, c.step)
    return db.execute(query.order_by(newest.desc()).limit(most)).all()


def last_chunks(db: Connection, stream: Stream, before: int | None, most: int) -> Sequence[Row]:
    """The newest first."""
    c = chunks.c
    query = select(c.number, _if_short(c.content)).filter_by(**stream._asdict())
    query = query if before is None else query.where(c.number < before)
    return db.execute(query.order_by(c.number.desc()).limit(most)).all()


def unconsumed_signals(db: Connection, run_id: int, before: int | None, most: int) -> Sequence[Row]:
    """The newest first."""
    c = signals.c
    arrival = select(events.c.created_at).where(events.c.run_id == run_id, events.c.number == c.number)
    query = select(c.number, c.name, _if_short(c.data), arrival.scalar_subquery().label("received_at"))
    query = query.where(c.run_id == run_id, c.consumed == false())
    query = using_index(query, signals, "queuety_signals_waiting")
    if before is not None:
        query = query.where(c.number < before)
    return db.execute(query.order_by(c.number.desc()).limit(most)).all()
