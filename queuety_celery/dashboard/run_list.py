"""The runs that match the filters, why each is where it is, and how many have each status."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from ..admin import Admin
from ..bulk import OPERATIONS, Filter
from ..client import Queuety
from ..errors import DatabaseUnavailable, QueuetyError, SetupError
from ..inspection.counts import GROUPS, Count
from ..model import LIVE, WorkflowSummary
from . import addresses, filters

PAGE = 50
_MOST_FOUND_COUNTED = 1000
_MOST_READS = 20
_FOLDED_UNDER = ("status", "created_after", "created_before", "finished_after", "finished_before")


@dataclass
class _Page:
    runs: dict[int, WorkflowSummary] = field(default_factory=dict)
    folded: set[int] = field(default_factory=set)
    """The runs that stand for their legs and children too."""
    older: int | None = None
    """Where the next page begins."""


def page(queuety: Queuety) -> ResponseReturnValue:
    """A mistake in a filter gets a hint beside the form, which keeps what was typed."""
    constants = {"wait_types": filters.WAIT_TYPES, "filter_names": filters.NAMES}
    try:
        text = request.args.get("q", "").strip()
        meant = filters.meant_by(queuety, text) if text else {"id": addresses.number("id")}
        if (run_id := meant.get("id")) is not None:
            return redirect(url_for("run", run_id=run_id))
        if text:
            return redirect(url_for("runs") + addresses.here(q=None, typed=text, **meant))
        return render_template("runs.html", hint=None, **constants, **_read(queuety))
    except (DatabaseUnavailable, SetupError):
        raise
    except (QueuetyError, BadRequest) as error:
        hint = error.description if isinstance(error, BadRequest) else str(error)
        return render_template("runs.html", hint=hint, **constants), 400


def _read(queuety: Queuety) -> dict[str, Any]:
    inspector, wanted = Admin(queuety).inspector, filters.of_request()
    found = _find(queuety, wanted)
    runs = sorted(found.runs.values(), key=lambda run: -run.workflow_id)
    counts = _counts(queuety, replace(wanted, status=None, compensation=None))
    return {
        "filters": wanted,
        "runs": runs,
        "folded": found.folded,
        "extras": inspector.extras(runs),
        "causes": inspector.explain_all(
            run.workflow_id for run in runs if run.status in LIVE or run.compensation == "running"
        ),
        "older": found.older,
        "counts": counts,
        "operations": [
            one for one in OPERATIONS if runs and wanted != Filter() and one.may_suit(wanted, counts)
        ],
        "now": inspector.now(),
    }


def _find(queuety: Queuety, wanted: Filter) -> _Page:
    """Legs and children are folded under their root, unless the filter asks for something particular."""
    inspector, found, before = Admin(queuety).inspector, _Page(), addresses.number("before")
    folds = wanted == Filter(**{name: getattr(wanted, name) for name in _FOLDED_UNDER})
    parents: set[int] = set()
    for _ in range(_MOST_READS):
        some = list(
            islice(replace(wanted, not_under=sorted(parents)).runs(queuety, before, PAGE + 1), PAGE + 1)
        )
        roots = inspector.roots(some) if folds else {}
        for run in some:
            if len(found.runs) == PAGE and roots.get(run.workflow_id, run.workflow_id) not in found.runs:
                return replace(found, older=before)
            before, root_id = run.workflow_id, roots.get(run.workflow_id)
            if root := root_id and (found.runs.get(root_id) or inspector.summary(root_id)):
                parents.add(run.parent_workflow_id or 0)
                found.folded.add(root.workflow_id)
            shown = root or run
            found.runs[shown.workflow_id] = shown
        if len(some) <= PAGE:
            return found
    return replace(found, older=before)


def _counts(queuety: Queuety, scope: Filter) -> dict[str, Count]:
    if scope == Filter(name=scope.name, key=scope.key, parent_id=scope.parent_id):
        equal = {"name": scope.name, "idempotency_key": scope.key, "parent_id": scope.parent_id}
        return Admin(queuety).inspector.counts(**equal)
    tally: Counter[str] = Counter()
    for run in islice(scope.runs(queuety), _MOST_FOUND_COUNTED):
        tally.update(["all", run.status.value, f"compensation_{run.compensation}"])
    is_sample = tally["all"] == _MOST_FOUND_COUNTED
    return {group: Count(tally[group], is_sample) for group in GROUPS}
