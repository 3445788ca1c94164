"""Everything on a run's page. No part of it reads all of the run's events, branches, children or state."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..engine.core import Engine
from ..engine.transaction.change import not_found
from ..engine.transaction.view import View
from ..store.queries import browsing, runs
from ..store.tables.job_details import JobKind
from ..store.tables.records import Row
from . import actions, addresses, diagnosis, drawing, route, run_list, timeline, values

STATE_KEYS = 50
_JOBS = 8
_CHILDREN = 10
# A step that completed several times takes the first of these that any of its passes has.
_STEP_STATES = {"failed": "undo_failed", "running": "undoing", "done": "undone"}


@dataclass(frozen=True)
class Undo:
    step_name: str
    handler: str
    status: str
    passes: int


def read(engine: Engine, run_id: int) -> dict[str, Any]:
    view = engine.view(run_id)
    run = view.run
    summary = view.query(lambda db: runs.whole(db, run_id))
    if summary is None:
        raise not_found(run_id)
    jobs = view.query(lambda db: browsing.active_jobs_first(db, run_id, _JOBS))
    undos = _undos(view, jobs)
    undoing = {
        undo.step_name: state
        for status, state in reversed(_STEP_STATES.items())
        for undo in undos
        if undo.status == status
    }
    whole = addresses.choice("steps", ["all"]) is not None
    first_key = addresses.number("keys") or 0
    entries = values.some(run.entries, first_key, STATE_KEYS)
    page = timeline.read(view)
    return {
        "run": run,
        "summary": summary,
        "now": view.now,
        "diagnosis": diagnosis.explain(view, jobs),
        "actions": actions.offered(view),
        "drawing": drawing.draw(view, route.read(view, page.step_history), undoing, whole=whole),
        "jobs": [(job, job.progress and values.brief(job.progress)) for job in jobs],
        "undos": undos,
        "timeline": page,
        "state": values.shown(entries, values.beginnings(view, [entries])),
        "first_key": first_key,
        "keys_per_page": STATE_KEYS,
        **_children(view),
    }


def _undos(view: View, jobs: Sequence[Row]) -> list[Undo]:
    """Nothing until compensation has begun. A deadline's hook alone does not make the steps owed."""
    run = view.run
    if run.compensation is None:
        return []
    under_way = {job.details["step"] for job in jobs if job.kind == JobKind.UNDO}
    return [
        Undo(
            row.step_name,
            row.handler,
            "running" if row.status == "stored" and row.step_name in under_way else row.status,
            row.passes,
        )
        for row in view.query(lambda db: browsing.tally_snapshots(db, run.id))
        if run.ledger.undoing or row.position < 0
    ]


def _children(view: View) -> dict[str, Any]:
    filters = run_list.Filters(parent_id=view.run.id)
    newest = view.query(lambda db: runs.newest(db, _CHILDREN, None, **asdict(filters)))
    return {
        "children": newest,
        "child_counts": newest and view.query(lambda db: run_list.counts(db, filters)),
    }
