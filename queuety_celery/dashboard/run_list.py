"""The front page: runs that match the filters, and how many have each status."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from flask import request
from sqlalchemy import Connection

from ..engine.core import Engine
from ..model import COMPENSATION_STATES, WorkflowStatus
from ..store.db.database import read_clock
from ..store.queries import browsing, runs
from . import addresses

PAGE = 50
MOST_COUNTED = 10_000
_STATUSES = [status.value for status in WorkflowStatus]


@dataclass(frozen=True)
class Filters:
    status: str | None = None
    compensation: str | None = None
    name: str | None = None
    idempotency_key: str | None = None
    parent_id: int | None = None

    @classmethod
    def of_request(cls) -> "Filters":
        return cls(
            addresses.choice("status", _STATUSES),
            addresses.choice("compensation", COMPENSATION_STATES),
            request.args.get("name") or None,
            request.args.get("key") or None,
            addresses.number("parent"),
        )


@dataclass(frozen=True)
class Count:
    runs: int
    at_least: bool

    def __str__(self) -> str:
        return f"{self.runs:,}{'+' if self.at_least else ''}"


def counts(db: Connection, filters: Filters) -> dict[str, Count]:
    """By status, with "all" and "compensation_failed", whichever of those the filters choose."""
    scope = asdict(replace(filters, status=None, compensation=None))
    tally: Counter[str] = Counter()
    if filters.idempotency_key is None and filters.parent_id is None:
        sampled = False
        for status in _STATUSES:
            tally[status] = browsing.count_runs(db, MOST_COUNTED + 1, **{**scope, "status": status})
        tally["all"] = tally.total()
        failed = {**scope, "compensation": "failed"}
        tally["compensation_failed"] = browsing.count_runs(db, MOST_COUNTED + 1, **failed)
    else:
        for row in browsing.tally_newest_runs(db, MOST_COUNTED + 1, **scope):
            tally.update(dict.fromkeys(["all", row.status, f"compensation_{row.compensation}"], row.runs))
        sampled = tally["all"] > MOST_COUNTED
    return {
        group: Count(min(tally[group], MOST_COUNTED), sampled or tally[group] > MOST_COUNTED)
        for group in ("all", *_STATUSES, "compensation_failed")
    }


def read(engine: Engine, filters: Filters) -> dict[str, Any]:
    before = addresses.number("before")
    found = engine.database.run(lambda db: runs.newest(db, PAGE + 1, before, **asdict(filters)))
    counted, clock = engine.database.run(lambda db: (counts(db, filters), read_clock(db)))
    return {
        "filters": filters,
        "runs": found[:PAGE],
        "has_older": len(found) > PAGE,
        "counts": counted,
        "now": clock.now(),
    }
