"""Links from a run to the runs whose end it must hear of: its legs, its children and those that it waits for.

A link holds what it takes to wake its run without locking it. Its status is written under the target's lock,
or while the target is at rest.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, select, true

from ..db.columns import Row, member
from ..db.dialects import in_batches, insert_if_absent, straight_join, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import jobs, links, runs


class LinkStatus(str, Enum):
    """What the run has learnt of the link's target. All but the first are for legs and children."""

    AWAITED = "awaited"
    """The target is independent, and the run only waits for it."""
    OPEN = "open"
    COUNTED = "counted"
    """It has completed."""
    FAILED = "failed"
    """It has failed or was cancelled, or the step has no use for its result."""
    RELEASED = "released"
    """A child that the run has left behind, and will not undo."""
    TO_UNDO = "to_undo"
    UNDOING = "undoing"
    UNDONE = "undone"
    STUCK = "stuck"
    """Its compensation has failed."""


STANDING = (LinkStatus.OPEN, LinkStatus.COUNTED, LinkStatus.FAILED)
"""The target's work stands until the run is undone."""
BEING_UNDONE = (LinkStatus.TO_UNDO, LinkStatus.UNDOING)


class Link(NamedTuple):
    run_id: int
    visit: int
    target_id: int
    status: LinkStatus
    position: int = 0
    """A leg's, among the branches of its step."""
    undo_window: int = 1
    """How many legs of its step may be undone at a time."""
    is_part: bool = False
    """The target is undone with the run even after it has completed."""

    @property
    def stays_with_run(self) -> bool:
        """Whether the target is exported with the run, and purged only with it."""
        return self.is_part and self.status is not LinkStatus.RELEASED


class Address(NamedTuple):
    """Where the wake job of a link's run goes."""

    queue: str
    priority: str
    label: str
    headers: str | None


class Descendant(NamedTuple):
    id: int
    parent_id: int
    is_live: bool
    compensation: str | None
    has_jobs: bool


_c = links.c
_COLUMNS = [_c[name] for name in Link._fields]
_IS_THIS = [_c[name] == bindparam(f"of_{name}") for name in Link._fields[:3]]
_INSERT = Prepared(insert_if_absent(links))
_UPDATE = Prepared(links.update().where(*_IS_THIS))
_ADDRESS = [_c[name] for name in Address._fields]
_TO = Prepared(select(*_COLUMNS, *_ADDRESS).where(_c.target_id == bindparam("target")))
_IS_OWNED = _c.status != LinkStatus.AWAITED.value
_HAS_JOBS = exists().where(jobs.c.run_id == runs.c.id)
_TARGETS = select(runs.c.id, _c.run_id, runs.c.finished_at.is_(None), runs.c.compensation, _HAS_JOBS)
_CHILDREN = straight_join(_TARGETS.join_from(links, runs, runs.c.id == _c.target_id).where(_IS_OWNED))
_IS_KEPT = _c.status.in_(
    [one.value for one in LinkStatus if one not in (LinkStatus.AWAITED, LinkStatus.RELEASED)]
)
_KEPT_CHILDREN = using_index(_CHILDREN.where(_IS_KEPT), links, "queuety_links_status")


def _to_link(row: Row) -> Link:
    run_id, visit, target_id, status, position, undo_window, is_part, *_ = row
    return Link(run_id, visit, target_id, member(LinkStatus, status), position, undo_window, bool(is_part))


def _update(db: Connection, link: Link, **values: object) -> bool:
    key = {"of_run_id": link.run_id, "of_visit": link.visit, "of_target_id": link.target_id}
    return _UPDATE.write(db, {**key, **values}) == 1


def insert(db: Connection, new: Sequence[Link], address: Address, *, has_news: bool = False) -> None:
    rest = {**address._asdict(), "has_news": has_news}
    _INSERT.insert(db, [{**link._asdict(), "status": link.status.value, **rest} for link in new])


def set_status(db: Connection, link: Link, status: LinkStatus) -> None:
    """This also takes its news as read."""
    _update(db, link, status=status.value, has_news=False)


def set_part(db: Connection, link: Link, *, is_part: bool) -> None:
    _update(db, link, is_part=is_part)


def take_back(db: Connection, link: Link, visit: int) -> None:
    """Make a completed child that was left behind in this visit a part of the run."""
    _update(db, link, visit=visit, status=LinkStatus.COUNTED.value, is_part=True)


def release_all(db: Connection, run_id: int) -> None:
    statement = using_index(links.update(), links, "queuety_links_status")
    db.execute(
        statement.where(_c.run_id == run_id, _IS_KEPT).values(
            status=LinkStatus.RELEASED.value, has_news=False
        )
    )


def one_stuck(db: Connection, run_ids: Collection[int]) -> int | None:
    """A child of one of these runs whose compensation has failed."""
    query = using_index(select(_c.target_id), links, "queuety_links_status")
    query = query.where(_c.status == LinkStatus.STUCK.value).limit(1)
    return next(
        filter(None, (db.scalar(query.where(_c.run_id.in_(some))) for some in in_batches(run_ids))), None
    )


def mark_news(db: Connection, link: Link) -> bool:
    """False if the link has been deleted."""
    return _update(db, link, has_news=True)


def to(packet: Packet, target_id: int) -> list[tuple[Link, Address]]:
    """The links that lead to a run. The query follows the packet's writes in their round trip."""
    rows = packet.read(_TO, {"target": target_id})
    # A link's row is the other run's, and damage in it must not stop this one from ending.
    known = {status.value for status in LinkStatus}
    rows = [[*row[:3], row[3] if row[3] in known else LinkStatus.AWAITED, *row[4:]] for row in rows]
    return [(_to_link(row), Address(*row[len(_COLUMNS) :])) for row in rows]


def with_news(db: Connection, run_id: int, most: int) -> list[Link]:
    query = select(*_COLUMNS).where(_c.run_id == run_id, _c.has_news == true())
    query = using_index(query, links, "queuety_links_news")
    return list(map(_to_link, db.execute(query.order_by(_c.visit, _c.target_id).limit(most))))


def having(
    db: Connection,
    run_id: int,
    status: LinkStatus,
    visit: int | None = None,
    position: int | None = None,
    most: int | None = None,
) -> list[Link]:
    """The newest first."""
    query = using_index(select(*_COLUMNS), links, "queuety_links_status")
    query = query.where(_c.run_id == run_id, _c.status == status.value)
    for column, value in ((_c.visit, visit), (_c.position, position)):
        query = query if value is None else query.where(column == value)
    return list(map(_to_link, db.execute(query.order_by(_c.visit.desc(), _c.position.desc()).limit(most))))


def tally_undoing(db: Connection, run_id: int) -> Sequence[Row]:
    """How many children of each step are at each point of being undone. The label names the step."""
    statuses = [one.value for one in (*BEING_UNDONE, LinkStatus.UNDONE, LinkStatus.STUCK)]
    query = using_index(select(_c.label, _c.status, func.count()), links, "queuety_links_status")
    query = query.where(_c.run_id == run_id, _c.status.in_(statuses))
    return db.execute(query.group_by(_c.label, _c.status)).all()


def legs_at(db: Connection, run_id: int, visit: int, positions: Collection[int]) -> dict[int, int]:
    """The newest leg at each of these positions."""
    query = using_index(select(_c.position, _c.target_id), links, "queuety_links_status")
    its = (_c.run_id == run_id, _c.status.in_([one.value for one in LinkStatus]), _c.visit == visit)
    rows = db.execute(query.where(*its, _c.position.in_(positions)).order_by(_c.target_id))
    return {row.position: row.target_id for row in rows}


def read(db: Connection, run_id: int, visit: int, target_id: int) -> Link:
    # A locking read, which sees it from a caller's old snapshot too.
    key = {"of_run_id": run_id, "of_visit": visit, "of_target_id": target_id}
    return _to_link(db.execute(select(*_COLUMNS).where(*_IS_THIS).with_for_update(), key).one())


def being_undone(db: Connection, run_id: int, visit: int) -> list[int]:
    """The visit's failed children whose compensation is running or has failed."""
    query = _CHILDREN.with_only_columns(runs.c.id).where(_c.run_id == run_id, _c.visit == visit)
    is_lost = _c.status == LinkStatus.FAILED.value
    return list(db.scalars(query.where(is_lost, runs.c.compensation.in_(["running", "failed"]))))


def of_run(db: Connection, run_id: int) -> list[Link]:
    query = select(*_COLUMNS).where(_c.run_id == run_id).order_by(_c.visit, _c.target_id)
    return list(map(_to_link, db.execute(query)))


def leading_to(db: Connection, target_ids: Sequence[int]) -> list[Link]:
    return list(map(_to_link, db.execute(select(*_COLUMNS).where(_c.target_id.in_(target_ids)))))


def newest_visits(db: Connection, run_id: int, statuses: Collection[LinkStatus]) -> dict[LinkStatus, int]:
    """For each of the statuses that any link has."""
    of_run = select(func.max(_c.visit)).where(_c.run_id == run_id)
    newest = (of_run.where(_c.status == status.value).scalar_subquery() for status in statuses)
    visits = db.execute(select(*newest)).one()
    return {status: visit for status, visit in zip(statuses, visits, strict=True) if visit}


def delete_awaited(db: Connection, run_id: int, *, before_visit: int | None = None) -> None:
    earlier = [] if before_visit is None else [_c.visit < before_visit]
    db.execute(links.delete().where(_c.run_id == run_id, _c.status == LinkStatus.AWAITED.value, *earlier))


def descendants(
    db: Connection, run_ids: Collection[int], *, visit: int | None = None, kept_only: bool = False
) -> Iterator[Descendant]:
    """The legs and children of these runs at any depth, a level at a time.

    With ``visit``, only those that the runs started in that visit, and whatever is below them. With
    ``kept_only``, none that was left behind.
    """
    children = _KEPT_CHILDREN if kept_only else _CHILDREN
    query = children if visit is None else children.where(_c.visit == visit)
    while run_ids:
        rows = (row for some in in_batches(run_ids) for row in db.execute(query.where(_c.run_id.in_(some))))
        level = [Descendant(*row) for row in rows]
        yield from level
        query, run_ids = children, [one.id for one in level]
