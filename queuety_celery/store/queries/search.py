"""Finding runs, newest first, by any mix of filters.

One filter's index leads the search, and the others are checked on its rows. The planner cannot know
which is the rarest, so each is counted up to a bound first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from heapq import merge
from itertools import groupby, islice
from typing import Any, NamedTuple
from uuid import UUID

from sqlalchemy import Connection, LargeBinary, Table, bindparam, false, func, literal, select, type_coerce

from ...model import ENDED, LIVE, WaitType, WorkflowStatus
from ...values import codec
from ..db.columns import Row
from ..db.dialects import straight_join, using_index
from ..db.lookups import among, as_stored, forms_of
from ..db.prepared import Packet, Prepared
from ..tables.job import DelayJob, StartJob
from ..tables.schema import failures, jobs, runs, search, signals, tickets
from . import troubles
from .runs import INDEX_OF, SUMMARY_COLUMNS, has, key_digest
from .troubles import Trouble

_RARE = 2000
# A run gets its id just after its time is read, so the two orders can differ by the runs made in between.
_MOST_OUT_OF_ORDER = 5000
_run, _job = runs.c, jobs.c
_IS_LIVE = _run.status.in_([status.value for status in LIVE])
_INSERT = Prepared(search.insert())
_UPDATE = Prepared(
    search.update().where(search.c.run_id == bindparam("of_run"), search.c.place == bindparam("at"))
)


def term(path: Sequence[str], value: object) -> bytes | None:
    """None for what cannot be searched by."""
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        return None
    value = value if isinstance(value, int) else str.__str__(str(value) if isinstance(value, UUID) else value)
    return sha256(codec.to_bytes(codec.encode_trusted([*path, value]))).digest()[:16]


def write(packet: Packet, run_id: int, by_place: Mapping[int, bytes | None], *, is_first: bool) -> None:
    """Every path gets its row at first, since looking for a missing row would lock a gap."""
    for place, one in by_place.items():
        if is_first:
            packet.insert(_INSERT, [{"run_id": run_id, "place": place, "term": one}])
        else:
            packet.add(_UPDATE, {"of_run": run_id, "at": place, "term": one})


def forget(db: Connection, run_id: int) -> None:
    db.execute(search.delete().where(search.c.run_id == run_id))


@dataclass(frozen=True)
class Filters:
    equal: Mapping[str, Any] = field(default_factory=dict)
    """By the run's column. None is no filter."""
    terms: Sequence[Sequence[bytes]] = ()
    """The run must have one of each."""
    key_prefix: str | None = None
    created_after: int | None = None
    created_before: int | None = None
    wait_type: WaitType | None = None
    """It finds some other runs too, which only their details tell apart."""
    finished_after: int | None = None
    finished_before: int | None = None
    has_error: bool = False
    not_under: Sequence[int] = ()
    """The parents whose children are left out."""
    unconsumed_signals: bool = False
    failed: Mapping[str, Any] = field(default_factory=dict)
    """The ``step``, the ``error`` or the earliest time (``after``) of a failed attempt."""
    trouble: Trouble | None = None
    queues: Sequence[str] = ()
    """It has a due job on one of these."""


class _Way(NamedTuple):
    """Rows of one index that name runs."""

    table: Table
    index_name: str
    run_id: Any
    where: Sequence[Any]
    is_in_order: bool = True

    def ids(self) -> Any:
        query = select(self.run_id).select_from(self.table).where(*self.where)
        return using_index(query, self.table, self.index_name)


_BY_ID = _Way(runs, "PRIMARY", _run.id, [])


def newest(db: Connection, filters: Filters, limit: int, before: int | None) -> list[Row]:
    equal = {column: value for column, value in filters.equal.items() if value is not None}
    if "idempotency_key" in equal:
        equal["key_digest"] = key_digest(equal.pop("idempotency_key"))
    filters = replace(filters, equal=equal)
    choices = list(_choices(filters))
    ways, is_long_to_sort = _rarest(db, choices) if choices else ([_BY_ID], False)
    lowest, highest = _ids_in_period(db, filters)
    highest = min(highest, before - 1) if before is not None else highest
    conditions = list(_conditions(filters))
    if is_long_to_sort:  # so many fit that the newest runs may have enough of them
        recent = max(lowest, min(highest, db.scalar(select(func.max(_run.id))) or 0) - _RARE)
        if len(rows := db.execute(_page(_BY_ID, conditions, recent, highest).limit(limit)).all()) == limit:
            return list(rows)
    pages = [_rows(db, way, conditions, lowest, highest, limit) for way in ways]
    found = groupby(merge(*pages, key=lambda row: -row.id), lambda row: row.id)
    return [next(same) for _, same in islice(found, limit)]


def _rows(
    db: Connection, way: _Way, conditions: Sequence[Any], lowest: int, highest: int, size: int
) -> Iterator[Row]:
    """A run with several jobs comes several times, so one page may not be enough."""
    while rows := db.execute(_page(way, conditions, lowest, highest).limit(size)).all():
        yield from rows
        if len(rows) < size:
            return
        highest = rows[-1].id - 1


def _choices(filters: Filters) -> Iterator[list[_Way]]:
    """Each has every run that fits among the rows of its ways."""
    equal = filters.equal
    rarest_first = (["key_digest"], ["parent_id"], ["compensation"], ["name", "status"], ["status"], ["name"])
    for columns in rarest_first:
        if equal.keys() >= set(columns):
            index = "queuety_runs_key" if columns == ["key_digest"] else str(INDEX_OF[frozenset(columns)])
            where = [has(column, equal[column]) for column in columns]
            yield [_Way(runs, index, _run.id, where)]
            if columns[-1] in ("status", "key_digest"):
                break
    for terms in filters.terms:
        by_form = zip(*(forms_of(search.c.term, one) for one in terms), strict=True) if terms else [()]
        wheres = ([as_stored(search.c.term).in_(forms)] for forms in by_form)
        yield [_Way(search, "queuety_search_term", search.c.run_id, one, len(terms) < 2) for one in wheres]
    if filters.key_prefix is not None:
        where = _starts_with(filters.key_prefix)
        yield [_Way(runs, "queuety_runs_key_start", _run.id, where, is_in_order=False)]
    if filters.wait_type is not None:
        yield _waiting(filters.wait_type)
    if ended := _ended_in_period(filters):
        statuses = [equal["status"]] if "status" in equal else [one.value for one in ENDED]
        wheres = ([_run.status == status, *ended] for status in statuses)
        yield [_Way(runs, "queuety_runs_finished", _run.id, one, is_in_order=False) for one in wheres]
    for table, index, fits in _rows_needed(filters):
        yield [_Way(table, index, table.c.run_id, fits(table.c), is_in_order=table is signals)]


def _ended_in_period(filters: Filters) -> list[Any]:
    after, before = filters.finished_after, filters.finished_before
    return [*([_run.finished_at > after] if after else []), *([_run.finished_at < before] if before else [])]


def _rows_needed(filters: Filters) -> Iterator[tuple[Table, str, Callable[[Any], list[Any]]]]:
    """The run must have a row in each of these tables. The function gives the conditions on its columns."""
    if filters.unconsumed_signals:
        yield signals, "queuety_signals_unconsumed", lambda c: [c.consumed == false()]
    if failed := filters.failed:
        names, after = (
            {key: failed[key] for key in ("step", "error") if key in failed},
            failed.get("after", 0),
        )
        yield (
            failures,
            "queuety_failures_time",
            lambda c: [c.failed_at > after, *(c[one] == names[one] for one in names)],
        )
    if trouble := filters.trouble:
        yield jobs, "queuety_jobs_check", lambda c: troubles.conditions(trouble, c)
    if filters.queues:
        yield jobs, "queuety_jobs_check", lambda c: [*troubles.is_due(c), c.queue.in_(filters.queues)]


def _rarest(db: Connection, choices: list[list[_Way]]) -> tuple[list[_Way], bool]:
    """Also whether its rows are many, and not in the order of the runs."""

    def cost(ways: list[_Way]) -> tuple[int, bool]:
        counts = (select(func.count()).select_from(way.ids().limit(_RARE).subquery()) for way in ways)
        total = sum(db.execute(query).scalar_one() for query in counts)
        return min(total, _RARE), not all(way.is_in_order for way in ways)

    if len(choices) == 1 and all(way.is_in_order for way in choices[0]):
        return choices[0], False
    (count, needs_sorting), ways = min(((cost(ways), ways) for ways in choices), key=lambda one: one[0])
    return ways, count == _RARE and needs_sorting


def _page(way: _Way, conditions: Sequence[Any], lowest: int, highest: int) -> Any:
    query = select(*SUMMARY_COLUMNS).select_from(way.table)
    if way.table is not runs:
        query = straight_join(query.join(runs, _run.id == way.run_id))
    query = query.where(*way.where, *conditions, way.run_id.between(lowest, highest))
    return using_index(query, way.table, way.index_name).order_by(way.run_id.desc())


def _conditions(filters: Filters) -> Iterator[Any]:
    yield from (has(column, value) for column, value in filters.equal.items())
    for terms in filters.terms:
        own = search.alias()
        yield _any_row(own, among(own.c.term, terms))
    if filters.key_prefix is not None:
        yield from _starts_with(filters.key_prefix)
    if filters.created_after is not None:
        yield _run.created_at > filters.created_after
    if filters.created_before is not None:
        yield _run.created_at < filters.created_before
    if filters.wait_type is not None:
        yield _IS_LIVE | (_run.compensation == "running")
    yield from _ended_in_period(filters)
    if filters.has_error:
        yield _run.error.is_not(None)
    if filters.not_under:
        yield _run.parent_id.is_(None) | _run.parent_id.not_in(filters.not_under)
    if filters.unconsumed_signals:
        yield ~_IS_LIVE
    for table, _, fits in _rows_needed(filters):
        own = table.alias()
        yield _any_row(own, *fits(own.c))


def _any_row(table: Any, *where: Any) -> Any:
    """As a value, or the planner makes a join of it and chooses another index to lead."""
    query = select(literal(1)).select_from(table).where(table.c.run_id == _run.id, *where)
    return query.limit(1).correlate(runs).scalar_subquery() == 1


def _starts_with(prefix: str) -> list[Any]:
    key, start = type_coerce(_run.idempotency_key, LargeBinary), codec.to_bytes(prefix)
    return [key >= start, key < start + b"\xff"]


def _ids_in_period(db: Connection, filters: Filters) -> tuple[int, int]:
    def edge(pick: Any, where: Any, order: Any) -> int | None:
        nearest = using_index(select(_run.id), runs, "queuety_runs_created").where(where).order_by(order)
        found: int | None = db.scalar(select(pick(nearest.limit(_MOST_OUT_OF_ORDER).subquery().c.id)))
        return found

    lowest, highest, time = 0, 2**63 - 1, _run.created_at
    if filters.created_after is not None:
        lowest = edge(func.min, time > filters.created_after, time) or highest
    if filters.created_before is not None:
        highest = edge(func.max, time < filters.created_before, time.desc()) or 0
    return lowest, highest


def _waiting(wait_type: WaitType) -> list[_Way]:
    if wait_type == "limit":
        return [_Way(tickets, "PRIMARY", tickets.c.run_id, [tickets.c.line.is_not(None)])]
    if wait_type in ("delay", "handler"):
        where = [_job.due_at > 0, _job.kind.in_([DelayJob.kind, StartJob.kind])]
        if wait_type == "handler":
            details = type_coerce(_job.details, LargeBinary)
            is_packed = func.substr(details, 1, 1, type_=LargeBinary) == b"x"
            where = [_job.due_at > 0, (func.instr(details, b"missing_since") > 0) | is_packed]
        return [_Way(jobs, "PRIMARY", _job.run_id, where)]
    own = WorkflowStatus.WAITING_FOR_SIGNAL if wait_type == "signal" else WorkflowStatus.WAITING_FOR_WORKFLOWS
    statuses = (own, WorkflowStatus.PAUSED)
    return [_Way(runs, "queuety_runs_status", _run.id, [_run.status == one.value]) for one in statuses]
