"""Reading a run's events. They are history: nothing that moves a run forward may import this."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, case, func, null, select, type_coerce

from ..tables.schema import events
from .events import Event

MILESTONES = (
    *("dispatched", "forked", "rewound", "restarted"),
    *("step_completed", "step_timed_out", "step_failed", "step_interrupted", "step_skipped"),
)
"""The events that tell a run's way through its steps."""

_LARGEST_BRANCH_EVENT = 8192
_c = events.c
_IS_LARGE = (_c.kind == "branch_completed") & (func.length(_c.details) > _LARGEST_BRANCH_EVENT)
_DETAILS_UNLESS_LARGE = type_coerce(case((_IS_LARGE, null()), else_=_c.details), _c.details.type)


def read(
    db: Connection,
    run_id: int,
    limit: int | None = None,
    *,
    only: Collection[str] = (),
    without: Collection[str] = (),
    after: int | None = None,
    before: int | None = None,
    since: int = 0,
    brief: bool = False,
) -> list[Event]:
    """The first events ``after`` a number, or else the last. They come oldest first either way.

    None comes from before the number ``since``. With ``brief``, a large event of a branch comes without its
    details.
    """
    details = _DETAILS_UNLESS_LARGE if brief else _c.details
    query = select(_c.number, _c.kind, _c.created_at, details).where(_c.run_id == run_id)
    if only:
        query = query.where(_c.kind.in_(only))
    if without:
        query = query.where(_c.kind.not_in(without))
    if before is not None:
        query = query.where(_c.number < before)
    if after is not None or since:
        query = query.where(_c.number > max(after or 0, since - 1))
    rows = db.execute(query.order_by(_c.number.desc() if after is None else _c.number).limit(limit))
    found = (Event(number, kind, at, details or {}) for number, kind, at, details in rows)
    return sorted(found, key=lambda event: event.number)


def details(db: Connection, run_id: int, number: int) -> dict[str, Any]:
    return next((event.details for event in read(db, run_id, after=number - 1, before=number + 1)), {})


def tally(db: Connection, run_id: int, numbers: range) -> dict[str, int]:
    """How many of these events there are of each kind."""
    query = select(_c.kind, func.count()).where(_c.run_id == run_id)
    query = query.where(_c.number.between(numbers[0], numbers[-1]))
    return {row[0]: row[1] for row in db.execute(query.group_by(_c.kind))}
