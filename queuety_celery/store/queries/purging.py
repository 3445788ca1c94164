"""Finding the finished runs that may be deleted, and the runs that may still need them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from ...model import LIVE, WorkflowStatus
from ..db.columns import Row
from ..tables.schema import jobs, runs

_c = runs.c
_LIVE = _c.status.in_([status.value for status in LIVE])
_UNDOING = _c.compensation.in_(["running", "failed"])
_MAY_GO_ON = _c.status.in_([*(status.value for status in LIVE), WorkflowStatus.FAILED.value])


def _over_before(cutoff: int) -> Any:
    return ~_LIVE & (_c.compensation.is_(None) | ~_UNDOING) & (_c.finished_at < cutoff)


def page(db: Connection, after: int, cutoff: int, most: int) -> Sequence[Row]:
    """The next runs by id, over or not, so that no statement reads more than ``most`` rows."""
    query = select(_c.id, _c.created_at, _c.revision, _over_before(cutoff).label("over"))
    return db.execute(query.where(_c.id > after).order_by(_c.id).limit(most)).all()


def lock_if_over(db: Connection, run_ids: Sequence[int], cutoff: int) -> list[Row]:
    # By id alone, so that the planner cannot choose an index that makes it lock a range.
    query = select(_c.id, _c.parent_id, _c.status, _over_before(cutoff).label("over")).where(
        _c.id.in_(run_ids)
    )
    return [row for row in db.execute(query.order_by(_c.id).with_for_update(skip_locked=True)) if row.over]


def with_jobs(db: Connection, run_ids: Sequence[int]) -> set[int]:
    return set(db.scalars(select(jobs.c.run_id).where(jobs.c.run_id.in_(run_ids))))


def unsettled(db: Connection, run_ids: Collection[int]) -> set[int]:
    """Those that are live, can be retried, or have not finished compensating."""
    query = select(_c.id, (_MAY_GO_ON | _UNDOING).label("open")).where(_c.id.in_(run_ids))
    return {row.id for row in db.execute(query) if row.open}


def definitions_that_may_go_on(db: Connection) -> Sequence[Row]:
    """The hash and one run of each definition that has runs which are live or failed."""
    # One condition for every status: asking for each in turn would miss a run that is changing its own.
    query = select(_c.definition_hash, func.min(_c.id)).where(_MAY_GO_ON)
    return db.execute(query.group_by(_c.definition_hash)).all()


def may_go_on(db: Connection, unless_waiting_at: Mapping[str, int | None]) -> Sequence[int]:
    """The runs of these definitions, but for those that wait for other runs at the given step."""
    is_waiting = _c.status == WorkflowStatus.WAITING_FOR_WORKFLOWS.value
    steps = [(digest, step) for digest, step in unless_waiting_at.items() if step is not None]
    others = (~(is_waiting & (_c.definition_hash == digest) & (_c.step == step)) for digest, step in steps)
    return db.scalars(
        select(_c.id).where(_MAY_GO_ON, _c.definition_hash.in_(unless_waiting_at), *others)
    ).all()
