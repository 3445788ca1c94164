"""How many runs have each status, counted no further than a bound."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import Connection

from ..model import WorkflowStatus
from ..store.queries import browsing

MOST_COUNTED = 10_000
_STATUSES = [status.value for status in WorkflowStatus]
GROUPS = ("all", *_STATUSES, "compensation_failed")


@dataclass(frozen=True)
class Count:
    runs: int
    at_least: bool

    @classmethod
    def up_to(cls, found: int, most: int) -> "Count":
        return cls(min(found, most), found > most)

    def __bool__(self) -> bool:
        return self.runs > 0

    def __str__(self) -> str:
        return f"{self.runs:,}{'+' if self.at_least else ''}"


def by_status(db: Connection, **scope: str | int | None) -> dict[str, Count]:
    """Also under "all" and "compensation_failed". ``scope`` has a name, an idempotency key or a parent."""
    tally: Counter[str] = Counter()
    if scope.get("idempotency_key") is None and scope.get("parent_id") is None:
        sampled = False
        for status in _STATUSES:
            tally[status] = browsing.count_runs(db, MOST_COUNTED + 1, **scope, status=status)
        tally["all"] = tally.total()
        failed = browsing.count_runs(db, MOST_COUNTED + 1, **scope, compensation="failed")
        tally["compensation_failed"] = failed
    else:
        for row in browsing.tally_newest_runs(db, MOST_COUNTED + 1, **scope):
            tally.update(dict.fromkeys(["all", row.status, f"compensation_{row.compensation}"], row.runs))
        sampled = tally["all"] > MOST_COUNTED
    return {one: Count(min(tally[one], MOST_COUNTED), sampled or tally[one] > MOST_COUNTED) for one in GROUPS}
