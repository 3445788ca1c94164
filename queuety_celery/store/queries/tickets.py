"""Who holds slots, and who waits for them. A ticket is written only under all of its allowances' locks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import Enum

from sqlalchemy import Connection, bindparam, func, select

from ..db.columns import Row, member
from ..db.dialects import using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import tickets


class TicketStatus(str, Enum):
    WAITING = "waiting"
    QUEUED = "queued"
    """The ticket is first in its line, and this is the allowance at which it waits."""
    KEPT = "kept"
    """The ticket has this slot already, and waits for another."""
    HELD = "held"
    UNSENT = "unsent"
    """It holds its slots, but its job's row was locked and has yet to be released."""


@dataclass
class TicketRow:
    run_id: int
    number: int
    allowance: str
    limit_name: str
    job_id: str
    size: int
    """How many rows the ticket has."""
    status: TicketStatus
    priority: int
    """The lowest goes first."""
    since: int
    is_for_run: bool
    """The job is a start job, so its run keeps the slots."""
    turn: int | None = None
    line: str | None = None
    """Tickets that need the same allowances, with the same priority and shares, wait in one line."""
    share: str | None = None
    """For ``fair_by``: those with the same value at this allowance and priority."""
    has_yielded: bool | None = None
    """Its turn came at one allowance while another was full."""


Rows = list[TicketRow]
"""All of one ticket."""

_c = tickets.c
_COLUMNS = [_c[field.name] for field in fields(TicketRow)]
_IS_THIS = (_c.run_id == bindparam("of_run"), _c.number == bindparam("of_number"))
_IS_ROW = (*_IS_THIS, _c.allowance == bindparam("of_allowance"))
_INSERT = Prepared(tickets.insert())
_READ = Prepared(select(*_COLUMNS).where(*_IS_THIS))
_UPDATE = Prepared(tickets.update().where(*_IS_ROW))
_DELETE = Prepared(tickets.delete().where(*_IS_ROW))
_AT_ALLOWANCE = using_index(select(*_COLUMNS), tickets, "queuety_tickets_queue").where(
    _c.allowance == bindparam("of_allowance"), _c.status == bindparam("of_status")
)
_FIRST_QUEUED = Prepared(_AT_ALLOWANCE.order_by(_c.priority, _c.turn, _c.since).suffix_with("LIMIT 1"))
_OLDEST_QUEUED = Prepared(_AT_ALLOWANCE.order_by(_c.since).suffix_with("LIMIT 1"))
_IN_LINE = using_index(select(*_COLUMNS), tickets, "queuety_tickets_line").where(
    _c.line == bindparam("of_line")
)
_FIRST_IN_LINE = Prepared(_IN_LINE.order_by(_c.since).suffix_with("LIMIT 1"))
_LAST_TURN = Prepared(select(func.max(_c.turn)).where(_c.share == bindparam("of_share")))


def _parse(rows: Iterable[Row]) -> list[TicketRow]:
    found = [TicketRow(*row) for row in rows]
    for row in found:
        row.status = member(TicketStatus, row.status)
    return found


def _grouped(rows: Iterable[Row]) -> list[Rows]:
    by_number = defaultdict(list)
    for row in _parse(rows):
        by_number[row.number].append(row)
    return list(by_number.values())


def _whole(db: Connection, found: Sequence[Row]) -> Rows:
    rows = _parse(found)
    if rows and rows[0].size > 1:
        return _parse(_READ.read(db, {"of_run": rows[0].run_id, "of_number": rows[0].number}))
    return rows


def insert(db: Connection, rows: Sequence[TicketRow]) -> None:
    if rows:
        _INSERT.insert(db, [{**vars(row), "status": row.status.value} for row in rows])


def save(db: Connection, *rows: TicketRow) -> None:
    packet = Packet(db)
    for row in rows:
        key = {"of_run": row.run_id, "of_number": row.number, "of_allowance": row.allowance}
        place = {"turn": row.turn, "line": row.line, "has_yielded": row.has_yielded}
        packet.add(_UPDATE, {**key, "status": row.status.value, **place})
    packet.send()


def delete(db: Connection, run_id: int, number: int, allowance: str) -> int:
    return _DELETE.write(db, {"of_run": run_id, "of_number": number, "of_allowance": allowance})


def first_queued(db: Connection, allowance: str) -> Rows:
    """By priority, then by turn, then the oldest."""
    return _whole(db, _FIRST_QUEUED.read(db, {"of_allowance": allowance, "of_status": "queued"}))


def oldest_queued(db: Connection, allowance: str) -> Rows:
    return _whole(db, _OLDEST_QUEUED.read(db, {"of_allowance": allowance, "of_status": "queued"}))


def first_in_line(db: Connection, line: str) -> Rows:
    return _whole(db, _FIRST_IN_LINE.read(db, {"of_line": line}))


def last_turn(db: Connection, share: str) -> int:
    return int(_LAST_TURN.read(db, {"of_share": share})[0][0] or 0)


def having(db: Connection, allowance: str, status: TicketStatus, most: int | None = None) -> list[TicketRow]:
    """The oldest first."""
    query = _AT_ALLOWANCE.order_by(_c.since).limit(most)
    return _parse(db.execute(query, {"of_allowance": allowance, "of_status": status.value}))


def of_run(db: Connection, run_id: int) -> list[Rows]:
    return _grouped(db.execute(select(*_COLUMNS).where(_c.run_id == run_id)))


def awaited_limits(db: Connection, run_id: int) -> list[str]:
    query = select(_c.limit_name).where(_c.run_id == run_id, _c.line.is_not(None)).distinct()
    return sorted(db.scalars(using_index(query, tickets, "PRIMARY")))


def holding(db: Connection, allowance: str) -> list[TicketRow]:
    statuses = (TicketStatus.HELD, TicketStatus.UNSENT, TicketStatus.KEPT)
    return [row for status in statuses for row in having(db, allowance, status)]


def awaited_allowances(db: Connection, run_id: int) -> dict[str, str]:
    """Each with its limit's name."""
    query = select(_c.allowance, _c.limit_name).where(_c.run_id == run_id, _c.line.is_not(None))
    query = query.where(_c.status != TicketStatus.KEPT.value).distinct()
    return {row.allowance: row.limit_name for row in db.execute(using_index(query, tickets, "PRIMARY"))}


def runs_after(db: Connection, run_id: int, most: int) -> list[int]:
    """The runs of the next ``most`` rows."""
    query = using_index(select(_c.run_id), tickets, "PRIMARY").where(_c.run_id > run_id)
    return sorted(set(db.scalars(query.order_by(_c.run_id).limit(most))))
