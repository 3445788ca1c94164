"""Everything on a run's page. No part of it reads all of the run's events, branches, children or state."""

from typing import Any

from ..inspection.inspector import Inspector
from . import actions, addresses, drawing, timeline

STATE_KEYS = 50
_JOBS = 8
_CHILDREN = 10
# A step that completed several times takes the first of these that any of its passes has.
_STEP_STATES = {"failed": "undo_failed", "running": "undoing", "done": "undone"}
# Any other cause needs somebody's attention.
_TONES = {
    "completed": "good",
    "cancelled": "quiet",
    **dict.fromkeys(["running", "queued", "compensating"], "busy"),
    **dict.fromkeys(["paused", "backing_off", "sleeping", "signal", "workflows", "limit"], "waiting"),
}


def read(inspector: Inspector, run_id: int) -> dict[str, Any]:
    run = inspector.run(run_id)
    diagnosis = run.diagnose()
    jobs = run.jobs(_JOBS, time_limits=True)
    undos = run.compensations({job.step for job in jobs if job.role in ("compensation", "hook")})
    undoing = {
        undo.step_name: state
        for status, state in reversed(_STEP_STATES.items())
        for undo in undos
        if undo.status == status
    }
    whole = addresses.choice("steps", ["all"]) is not None
    first_key = addresses.number("keys") or 0
    page = timeline.read(run)
    children = inspector.runs(_CHILDREN, parent_id=run_id)
    return {
        "run": run,
        "summary": run.summary(),
        "now": run.now,
        "diagnosis": diagnosis,
        "tone": _TONES.get(diagnosis.explanation.cause, "bad"),
        "actions": actions.offered(diagnosis.explanation),
        "drawing": drawing.draw(run, run.route(page.step_history), undoing, whole=whole),
        "jobs": jobs,
        "undos": undos,
        "timeline": page,
        "state": run.state_previews(first_key, STATE_KEYS),
        "first_key": first_key,
        "keys_per_page": STATE_KEYS,
        "children": children,
        "child_counts": children and inspector.counts(parent_id=run_id),
    }
