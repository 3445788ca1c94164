"""The front page: runs that match the filters, and how many have each status."""

from dataclasses import asdict, dataclass
from typing import Any

from flask import request

from ..inspection.inspector import Inspector
from ..model import COMPENSATION_STATES, WorkflowStatus
from . import addresses

PAGE = 50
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


def read(inspector: Inspector, filters: Filters) -> dict[str, Any]:
    found = inspector.runs(PAGE + 1, addresses.number("before"), **asdict(filters))
    return {
        "filters": filters,
        "runs": found[:PAGE],
        "has_older": len(found) > PAGE,
        "counts": inspector.counts(
            name=filters.name, idempotency_key=filters.idempotency_key, parent_id=filters.parent_id
        ),
        "now": inspector.now(),
    }
