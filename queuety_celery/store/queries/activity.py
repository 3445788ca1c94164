"""What has happened lately, for the overview and for ``step_times``."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from sqlalchemy import Connection, func, select

from ...model import ENDED, LIVE, WorkflowStatus
from ..db.columns import Row
from ..db.dialects import in_batches, using_index
from ..tables.schema import events, runs

_c = runs.c
_SUCCESSES = ("step_completed", "branch_completed")


def _per_interval(db: Connection, index: str, time: Any, edges: Sequence[int], *where: Any) -> list[int]:
    """A count of each range, which the server does much faster than grouping."""
    counted = using_index(select(func.count()).select_from(runs), runs, index).where(*where)
    counts = (counted.where(time >= start, time < end).scalar_subquery() for start, end in pairwise(edges))
    return list(db.execute(select(*counts)).one())


def started(db: Connection, edges: Sequence[int]) -> list[int]:
    return _per_interval(db, "queuety_runs_created", _c.created_at, edges)


def ended(db: Connection, edges: Sequence[int], status: WorkflowStatus) -> list[int]:
    return _per_interval(db, "queuety_runs_finished", _c.finished_at, edges, _c.status == status.value)


def runs_active_since(db: Connection, since: int, name: str | None, most: int | None) -> list[Row]:
    """Those that have ended since, or not at all. With ``most``, only the latest few of each status."""
    query = select(_c.id, _c.name, _c.definition_hash).limit(most)
    query = query if name is None else query.where(_c.name == name)
    live = using_index(query, runs, "queuety_runs_status").order_by(_c.id.desc())
    over = using_index(query, runs, "queuety_runs_finished").where(_c.finished_at >= since)
    # The live ones first, so that a run which ends meanwhile is not missed.
    queries = [live.where(_c.status == status.value) for status in LIVE]
    queries += [over.where(_c.status == status.value).order_by(_c.finished_at.desc()) for status in ENDED]
    return [row for one in queries for row in db.execute(one)]


def successes(db: Connection, run_ids: Sequence[int], since: int, most: int | None) -> Iterator[Row]:
    """The run and the details of each event of a step or a branch that succeeded."""
    e = events.c
    query = using_index(select(e.run_id, e.details), events, "PRIMARY")
    query = query.where(e.kind.in_(_SUCCESSES), e.created_at >= since).limit(most)
    for some in in_batches(run_ids):
        yield from db.execute(query.where(e.run_id.in_(some)).order_by(e.run_id.desc(), e.number.desc()))


def waiting_for_signals(db: Connection, most: int) -> Sequence[Row]:
    """How many of the newest ``most`` are at each step of each definition."""
    query = using_index(select(_c.definition_hash, _c.step), runs, "queuety_runs_status")
    query = query.where(_c.status == WorkflowStatus.WAITING_FOR_SIGNAL.value)
    found = query.order_by(_c.id.desc()).limit(most).subquery()
    return db.execute(select(*found.c, func.count()).group_by(*found.c)).all()
