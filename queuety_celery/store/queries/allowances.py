"""The counts of a limit's slots, and the claims that count against its rate."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, func, select

from ..db.columns import Row
from ..db.dialects import CommaJoined, Now, delete_listed, in_batches, insert_or_lock, using_index
from ..db.prepared import Packet, Prepared
from ..tables.schema import allowances, claims

MOST_CLAIMS_DROPPED = 200

_c = allowances.c
_COUNTS = (_c.running, _c.waiting, _c.queued, _c.claims)
_READ = select(
    CommaJoined(Now(), _c.id, *_COUNTS, _c.check_at, _c.failures, _c.failed_at, _c.probe), _c.turns
)
_READ_ONE = Prepared(_READ.where(_c.id == bindparam("of_id")))
_LOCK_ONE = Prepared(_READ.where(_c.id == bindparam("of_id")).with_for_update())
_SAVE = Prepared(allowances.update().where(_c.id == bindparam("of_id")))
_DELETE = Prepared(allowances.delete().where(_c.id == bindparam("of_id")))

_UNCLAIMED = (claims.c.ticket == bindparam("of_ticket"), claims.c.claimed_at.is_(None))
_OF_ALLOWANCE = claims.c.allowance == bindparam("of_id")
_RESERVE = Prepared(claims.insert())
_CLAIM = Prepared(claims.update().where(*_UNCLAIMED).values(claimed_at=Now()))
_DROP_UNCLAIMED = Prepared(claims.delete().where(*_UNCLAIMED, _OF_ALLOWANCE))
_OLDEST_CLAIM = Prepared(select(func.min(claims.c.claimed_at)).where(_OF_ALLOWANCE))
_EXPIRED = Prepared(
    using_index(select(claims.c.ticket), claims, "queuety_claims_allowance")
    .where(_OF_ALLOWANCE, claims.c.claimed_at <= bindparam("until"))
    .suffix_with(f"LIMIT {MOST_CLAIMS_DROPPED}")
)


@dataclass
class Allowance:
    id: str
    limit_name: str
    running: int
    waiting: int
    """Tickets that need it, whichever allowance they are waiting at."""
    queued: int
    """Those of them that are first in their line, and are waiting at this one."""
    claims: int
    check_at: int | None
    turns: dict[str, int]
    """The last turn that was served, for each priority."""
    failures: int | None = None
    """How many in a row count against its breaker."""
    failed_at: int | None = None
    """Of the last of those, or of the last probe."""
    probe: int | None = None
    """The number of the ticket that may try, although the breaker is open."""

    def values(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("id", "limit_name")}


def create_or_lock(db: Connection, names: Mapping[str, str]) -> None:
    empty = {"running": 0, "waiting": 0, "queued": 0, "claims": 0, "turns": {}}
    for ids in in_batches(names):
        rows = [{"id": one, "limit_name": names[one], **empty} for one in ids]
        db.execute(insert_or_lock(db, allowances), rows)


def lock(db: Connection, names: Mapping[str, str], *, wait: bool) -> tuple[list[Allowance], int]:
    """Those of these ids that exist and, without ``wait``, are free. And the time, if there was one."""
    rows: list[Row] = []
    if wait and len(names) == 1:
        rows = _LOCK_ONE.read(db, {"of_id": min(names)})
    else:
        for ids in in_batches(names):
            query = using_index(_READ, allowances, "PRIMARY").where(_c.id.in_(ids)).order_by(_c.id)
            rows += db.execute(query.with_for_update(skip_locked=not wait))
    return _parse(rows, names)


def read(db: Connection, allowance_id: str, name: str) -> Allowance | None:
    found, _ = _parse(_READ_ONE.read(db, {"of_id": allowance_id}), {allowance_id: name})
    return next(iter(found), None)


def _parse(rows: Sequence[Row], names: Mapping[str, str]) -> tuple[list[Allowance], int]:
    found, now = [], "0"
    for words, turns in rows:
        now, one, *numbers = words.split(",")
        running, waiting, queued, claimed = map(int, numbers[:4])
        due, *breaker = (int(number) if number else None for number in numbers[4:])
        found.append(Allowance(one, names[one], running, waiting, queued, claimed, due, turns, *breaker))
    return found, int(now)


def any_exists(db: Connection, ids: Collection[str]) -> bool:
    return any(db.scalar(select(_c.id).where(_c.id.in_(batch)).limit(1)) for batch in in_batches(ids))


def save(packet: Packet, allowance: Allowance) -> None:
    packet.add(_SAVE, {"of_id": allowance.id, **allowance.values()})


def delete(packet: Packet, allowance: Allowance) -> None:
    packet.add(_DELETE, {"of_id": allowance.id})


def due(db: Connection, now: int, most: int) -> dict[str, str]:
    query = using_index(select(_c.id, _c.limit_name), allowances, "queuety_allowances_check")
    rows = db.execute(query.where(_c.check_at <= now).order_by(_c.check_at).limit(most))
    return {row.id: row.limit_name for row in rows}


def waited_for(db: Connection, after: str, most: int) -> tuple[list[str], str]:
    """Those among the next ``most`` that are held while others wait, and where to go on."""
    rows = db.execute(
        select(_c.id, _c.running, _c.waiting).where(_c.id > after).order_by(_c.id).limit(most)
    ).all()
    return [row.id for row in rows if row.running and row.waiting], rows[-1].id if len(rows) == most else ""


def next_release(db: Connection) -> int | None:
    """When the relay next looks at an allowance that work is waiting at."""
    found: int | None = db.scalar(select(func.min(_c.check_at)).where(_c.queued > 0))
    return found


def reserve_claims(packet: Packet, pairs: Sequence[tuple[int, str]]) -> Packet:
    return packet.insert(_RESERVE, [{"ticket": ticket, "allowance": one} for ticket, one in pairs])


def reserved_for(db: Connection, ticket: int) -> int:
    return db.execute(select(func.count()).where(*_UNCLAIMED), {"of_ticket": ticket}).scalar_one()


def claim(db: Connection, ticket: int) -> int:
    """Start the period of what was reserved for the ticket. It works once, and returns for how many rates."""
    return _CLAIM.write(db, {"of_ticket": ticket})


def drop_unclaimed(db: Connection, ticket: int, allowance: str) -> int:
    return _DROP_UNCLAIMED.write(db, {"of_ticket": ticket, "of_id": allowance})


def oldest_claim(db: Connection, allowance: str) -> int | None:
    found: int | None = _OLDEST_CLAIM.read(db, {"of_id": allowance})[0][0]
    return found


def drop_claims_until(db: Connection, allowance: str, until: int) -> int:
    """By key, since deleting a range would wait for the row that follows it, which is another allowance's."""
    expired: Collection[int] = [row[0] for row in _EXPIRED.read(db, {"of_id": allowance, "until": until})]
    if expired:
        delete_listed(db, claims.c.ticket, expired, allowance=allowance)
    return len(expired)
