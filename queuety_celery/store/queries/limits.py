"""Each limit's numbers: as the code last declared them, and as an operator has overridden them.

A transaction that decides on slots shares the limit's row before it locks an allowance. So whoever changes
the numbers has all of the limit's allowances to itself, and no waiter is missed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from ... import limit as limit_values
from ...limit import Limit, Rate, parse_rate
from ..db.dialects import Now, in_batches, insert_if_absent, insert_or_lock
from ..db.prepared import Prepared
from ..tables.schema import allowances, limits

_c = limits.c
_ONE = select(_c.declared, _c.override).where(_c.name == bindparam("of_name"))
_READ, _SHARE, _LOCK = map(Prepared, (_ONE, _ONE.with_for_update(read=True), _ONE.with_for_update()))


@dataclass(frozen=True)
class Numbers:
    declared: Limit
    override: dict[str, Any]

    def with_code(self, declared: Mapping[str, Limit]) -> "Numbers":
        """In a process that declares the limit, its own numbers count."""
        return Numbers(declared.get(self.declared.name, self.declared), self.override)

    @property
    def concurrency(self) -> int | None:
        found: int | None = self.override.get("concurrency", self.declared.concurrency)
        return found

    def has_free_slot(self, running: int) -> bool:
        return self.concurrency is None or running < self.concurrency

    def is_open(self, failures: int | None) -> bool:
        """Whether so many failures in a row have opened its breaker."""
        return bool(self.declared.opens_on) and (failures or 0) >= self.declared.opens_after

    @property
    def rate_text(self) -> str | None:
        found: str | None = self.override.get("rate", self.declared.rate)
        return found

    @property
    def rate(self) -> Rate | None:
        return parse_rate(self.rate_text) if self.rate_text else None


def _one(db: Connection, query: Prepared, name: str) -> Numbers | None:
    for declared, override in query.read(db, {"of_name": name}):
        return Numbers(limit_values.from_document(declared), override)
    return None


def read(db: Connection, name: str) -> Numbers | None:
    return _one(db, _READ, name)


def share(db: Connection, name: str) -> Numbers | None:
    return _one(db, _SHARE, name)


def _new(limit: Limit) -> dict[str, Any]:
    return {"name": limit.name, "declared": limit_values.to_document(limit), "override": {}}


def add_if_absent(db: Connection, limit: Limit) -> None:
    db.execute(insert_if_absent(limits), _new(limit))


def lock(db: Connection, name: str, declared: Limit | None) -> Numbers | None:
    if declared:
        db.execute(insert_or_lock(db, limits), _new(declared))
    return _one(db, _LOCK, name)


def save(db: Connection, numbers: Numbers) -> None:
    """The relay then looks at every allowance at which work waits."""
    name = numbers.declared.name
    values = {**_new(numbers.declared), "override": numbers.override}
    db.execute(limits.update().where(_c.name == name).values(values))
    waited_at = select(allowances.c.id).where(allowances.c.limit_name == name, allowances.c.queued > 0)
    for ids in in_batches(db.scalars(waited_at)):
        db.execute(allowances.update().where(allowances.c.id.in_(ids)).values(check_at=Now()))


def with_counts(db: Connection) -> list[tuple[Numbers, int, int, int]]:
    """Each with how many hold its slots, how many wait, and the most failures in a row of any key."""
    c = allowances.c
    figures = (func.sum(c.running), func.sum(c.waiting), func.max(c.failures))
    rows = db.execute(select(limits)).all()
    totals = db.execute(select(c.limit_name, *figures).group_by(c.limit_name)) if rows else ()
    counts = {name: (int(held), int(waiting), failures or 0) for name, held, waiting, failures in totals}
    found = [Numbers(limit_values.from_document(row.declared), row.override) for row in rows]
    return [(numbers, *counts.get(numbers.declared.name, (0, 0, 0))) for numbers in found]
