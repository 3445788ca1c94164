"""The front page: runs that match the filters, why each is where it is, and how many have each status."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

from flask import request

from ..admin import Admin
from ..bulk import OPERATIONS, Filter
from ..client import Queuety
from ..inspection.counts import GROUPS, Count
from ..model import COMPENSATION_STATES, LIVE, WaitType, WorkflowStatus
from ..values import parsing
from . import addresses

PAGE = 50
WAIT_TYPES = get_args(WaitType)
_STATUSES = [status.value for status in WorkflowStatus]
_MOST_FOUND_COUNTED = 1000


def filter_of_request() -> Filter:
    def typed(name: str) -> str | None:
        return request.args.get(name, "").strip() or None

    after, before = typed("created_after"), typed("created_before")
    status: Any = addresses.choice("status", _STATUSES)
    compensation: Any = addresses.choice("compensation", COMPENSATION_STATES)
    wait_type: Any = addresses.choice("wait_type", WAIT_TYPES)
    return Filter(
        status=status,
        compensation=compensation,
        wait_type=wait_type,
        name=request.args.get("name") or None,
        key=request.args.get("key") or None,
        key_prefix=request.args.get("key_prefix") or None,
        error=typed("error"),
        where=parsing.where([line for line in request.args.get("where", "").splitlines() if line.strip()])
        or None,
        created_after=parsing.moment(after) if after else None,
        created_before=parsing.moment(before) if before else None,
        parent_id=addresses.number("parent"),
    )


def read(queuety: Queuety) -> dict[str, Any]:
    inspector, wanted = Admin(queuety).inspector, filter_of_request()
    found = list(islice(wanted.runs(queuety, addresses.number("before"), PAGE + 1), PAGE + 1))
    runs = found[:PAGE]
    return {
        "filters": wanted,
        "wait_types": WAIT_TYPES,
        "runs": runs,
        "causes": inspector.explain_all(
            run.workflow_id for run in runs if run.status in LIVE or run.compensation == "running"
        ),
        "has_older": len(found) > PAGE,
        "counts": _counts(queuety, replace(wanted, status=None, compensation=None)),
        "operations": [one for one in OPERATIONS if wanted != Filter() and any(map(one.may_suit, runs))],
        "now": inspector.now(),
    }


def _counts(queuety: Queuety, scope: Filter) -> dict[str, Count]:
    if scope == Filter(name=scope.name, key=scope.key, parent_id=scope.parent_id):
        equal = {"name": scope.name, "idempotency_key": scope.key, "parent_id": scope.parent_id}
        return Admin(queuety).inspector.counts(**equal)
    tally: Counter[str] = Counter()
    for run in islice(scope.runs(queuety), _MOST_FOUND_COUNTED):
        tally.update(["all", run.status.value, f"compensation_{run.compensation}"])
    is_sample = tally["all"] == _MOST_FOUND_COUNTED
    return {group: Count(tally[group], is_sample) for group in GROUPS}
