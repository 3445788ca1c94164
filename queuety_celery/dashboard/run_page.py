"""Everything on a run's page. No part of it reads all of the run's events, branches, children or state."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from flask import request

from ..inspection import attachments, fan_outs, following, previews, route, undoing
from ..inspection.counts import Count
from ..inspection.inspector import Inspector
from ..inspection.run_reader import RunReader
from ..model import WorkflowStatus
from . import actions, addresses, drawing, timeline

STATE_KEYS = 50
_JOBS = 8
_CHILDREN, _MOST_FAILED_CHILDREN = 20, 1000
_PAYLOAD_KEYS = 20
_ARTIFACTS = 20
_STREAMS = 5
_SIGNALS = 10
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
    undone = undoing.read(run.view)
    whole = addresses.choice("steps", ["all"]) is not None
    first_key = addresses.number("keys") or 0
    page = timeline.read(run)
    taken = route.read(run.view, page.step_history)
    fans = fan_outs.read(run.view, taken, _place("fan", "failures"))
    tone = _TONES.get(diagnosis.explanation.cause, "bad")
    return {
        "run": run,
        "summary": run.summary(),
        "now": run.now,
        "diagnosis": diagnosis,
        "tone": "waiting"
        if tone == "good" and (run.failed_branches or any(fan.failed for fan in fans.values()))
        else tone,
        "actions": actions.offered(diagnosis.explanation, is_in_doubt=run.is_in_doubt),
        "drawing": drawing.draw(run, taken, undone, fans, whole=whole),
        "fan_outs": list(fans.values()),
        "failures_per_page": fan_outs.PAGE,
        "jobs": jobs,
        "undoing": undone,
        "timeline": page,
        "state": run.state_previews(first_key, STATE_KEYS),
        "first_key": first_key,
        "keys_per_page": STATE_KEYS,
        "step_title": run.definition.title_of(run.definition.step_name(run.step)),
        **_wait_form(run, diagnosis.explanation.actions),
        **_children(inspector, run_id),
        **_attachments(run),
    }


def _wait_form(run: RunReader, methods: Collection[str]) -> dict[str, Any]:
    """For a run that waits for input or for a signal. It begins with what the wait must match."""
    name = next((one for one in ("input", "signal") if actions.ACTIONS[one].method in methods), None)
    expected = following.expected_data(run.view) if name == "signal" else None
    defaults = {
        "signal": following.next_signal(run.view),
        "data": previews.readable(expected) if expected else "",
    }
    return {"wait_form": name, "wait_defaults": defaults}


def _children(inspector: Inspector, run_id: int) -> dict[str, Any]:
    """Those that failed come first. One that was then undone is cancelled, and is counted as failed."""
    if not (newest := inspector.runs(_CHILDREN, parent_id=run_id)):
        return {"children": []}
    counts = inspector.counts(parent_id=run_id)
    is_sound = counts["completed"] == counts["all"] and not inspector.run(run_id).failed_branches
    failed = [] if is_sound else inspector.runs(_MOST_FAILED_CHILDREN + 1, parent_id=run_id, has_error=True)
    undone = sum(child.status is WorkflowStatus.CANCELLED for child in failed)
    counts["cancelled"] = replace(counts["cancelled"], runs=max(counts["cancelled"].runs - undone, 0))
    shown = list({child.workflow_id: child for child in (*failed, *newest)}.values())[:_CHILDREN]
    return {
        "children": shown,
        "child_extras": inspector.extras(shown),
        "child_counts": counts,
        "failed_children": Count.up_to(len(failed), _MOST_FAILED_CHILDREN),
    }


def _attachments(run: RunReader) -> dict[str, Any]:
    first = addresses.number("artifacts") or 0
    artifacts = attachments.artifact_previews(run.view, first, _ARTIFACTS + 1, request.args.get("artifact"))
    signals = attachments.unused_signals(run.view, _SIGNALS + 1, addresses.number("signals"))
    return {
        "payload": attachments.payload(run.view, _PAYLOAD_KEYS),
        "artifacts": artifacts[:_ARTIFACTS],
        "first_artifact": first,
        "has_more_artifacts": len(artifacts) > _ARTIFACTS,
        "streams": attachments.streams(run.view, _STREAMS, _place("stream", "chunks")),
        "signals": signals[:_SIGNALS],
        "has_older_signals": len(signals) > _SIGNALS,
    }


def _place(which: str, where: str) -> dict[int, int]:
    """One of several lists that the request pages through, and how far."""
    chosen = addresses.number(which)
    return {} if chosen is None else {chosen: addresses.number(where) or 0}
