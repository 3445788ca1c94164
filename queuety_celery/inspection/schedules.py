"""Schedules as users get them."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import Connection

from ..engine.core import Engine
from ..model import ScheduleStatus
from ..store.db.database import read_clock
from ..store.queries import schedules
from ..store.tables.schedule import Schedule

_PER_READ = 500


def statuses(engine: Engine, after: int = 0, *, behind: bool = False) -> Iterator[tuple[int, ScheduleStatus]]:
    """In the order in which they were made, each with its id."""
    while found := engine.database.run(partial(_page, after=after, most=_PER_READ, behind=behind)):
        yield from found
        after = found[-1][0]


def by_key(engine: Engine, key: str) -> ScheduleStatus | None:
    def read(db: Connection) -> list[tuple[int, ScheduleStatus]]:
        found = schedules.id_of(db, key)
        return [one for one in _page(db, found - 1, 1) if one[0] == found] if found else []

    return next((status for _, status in engine.database.run(read)), None)


def _page(db: Connection, after: int, most: int, *, behind: bool = False) -> list[tuple[int, ScheduleStatus]]:
    now = read_clock(db).reading
    return [(one.id, _status(db, one, now)) for one in schedules.page(db, after, most, behind=behind)]


def _status(db: Connection, one: Schedule, now: int) -> ScheduleStatus:
    rule, progress, timetable = one.rule, one.progress, one.rule.timetable
    backfilled = schedules.count_backfilled(db, one.id, progress.next_at) if progress.has_backfill else 0
    return ScheduleStatus(
        key=one.given_key,
        workflow=rule.workflow,
        paused=progress.is_paused,
        next_at=None if progress.next_at is None else timetable.local(progress.next_at),
        behind=one.count_due(now) + backfilled,
        missed=progress.missed,
        last_workflow_id=progress.last_run,
        cron=timetable.cron,
        every=timetable.every,
        tz=timetable.tz,
        overlap=rule.overlap,
        catch_up=rule.catch_up,
        declared=one.declared_by is not None,
    )
