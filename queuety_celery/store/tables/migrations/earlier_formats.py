"""Converting a run of format 1 or 2 to format 3, for the migration and for exports alike.

It works on plain JSON in the shape of an export, and uses none of the engine's types, so that it never has to
change with them. Format 1 is a subset of format 2.
"""

import json
import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

Json = dict[str, Any]
Events = Callable[[Json, Collection[str] | None], Sequence[Json]]
"""Gives a run's events of some kinds, or of all, oldest first. Most runs need none."""

_ENGINE_FAILURES = frozenset([
    *("StepTimeout", "WorkerLost", "InvalidState", "InvalidPayload", "DefinitionError", "BudgetExceeded"),
    *("DeadlineExceeded", "WaitTimeout", "Rejected", "OutOfReach", "WorkflowNotFound", "ChildFailed"),
    "CompensationFailed",
])  # fmt: skip
_DOUBTS = {
    "StepTimeout": "timed_out",
    "WorkerLost": "worker_lost",
    **dict.fromkeys(["TimeoutError", "ReadTimeout", "ConnectionResetError"], "no_answer"),
    **dict.fromkeys(["InvalidPayload", "BudgetExceeded"], "output_refused"),
}
_MILESTONES = (
    *("dispatched", "forked", "rewound"),
    *("step_completed", "step_timed_out", "step_failed", "step_interrupted", "step_skipped"),
)
PLAIN_LINK = {"position": 0, "undo_window": 1, "is_part": False, "has_news": False}
_ENDINGS = ("completed", "failed", "cancelled")
_IN_BRANCH = re.compile(r" \(in branch \d+ of step [^\n]*\)\Z")


def convert(run: Json, events: Events) -> Json:
    """The parts of the run that differ in format 3. ``run["child"]`` is its step's child, if that exists."""
    ledger = json.loads(run["ledger"])
    links = list(_links(run, ledger))
    return {
        "details": json.dumps(_details(run, ledger, links, events), separators=(",", ":")),
        "links": links,
        "jobs": [_job(job) for job in run["jobs"]],
        "snapshots": [_snapshot(run, row, events) for row in run["snapshots"]],
        "branches": _branches(run, events),
        "chunks": _chunks(run, ledger, events),
    }


def convert_export(run: Json) -> Json:
    """The run of an export, with its legs and its child. Its definition used to be one of its blobs."""
    new = convert(run, lambda of, kinds: [one for one in of["events"] if not kinds or one["kind"] in kinds])
    inner = {leg["leg_id"]: leg["run"] for leg in run.get("legs", [])}
    if run["child"]:
        inner[run["child"]["workflow_id"]] = run["child"]
    for link in new["links"]:
        link["run"] = None if link["status"] == "awaited" else convert_export(inner[link["target_id"]])
    parts = [row["content"] for row in run["blobs"] if row["digest"] == run["definition_hash"]]
    packed = b"".join(map(b64decode, parts))
    new["definition"] = (zlib.decompress(packed) if packed.startswith(b"x") else packed).decode()
    new["blobs"] = [row for row in run["blobs"] if row["digest"] != run["definition_hash"]]
    return {**run, **new, "stray_branches": [], "checkpoints": [], "rounds": []}


def _take(old: Mapping[str, Any], *same: str, **renamed: str) -> Json:
    """Those of the named values that are set. Each keyword is a new name for an old one."""
    names = {**{name: name for name in same}, **renamed}
    return {new: old[name] for new, name in names.items() if old.get(name)}


def _failure(text: str, **facts: Any) -> Json:
    name, _, message = text.partition(": ")
    if name in _ENGINE_FAILURES and not facts.get("raised"):
        return {"kind": name, "message": message, **facts}
    return {"kind": "Exception", "exception": name, "message": message, **facts}


def _failure_in(event: Json) -> Json:
    details = event["details"]
    text = details.get("error", "").removesuffix(details.get("where", ""))
    facts = _take(details, "raised", step="step_name")
    if details.get("where", "").startswith(" (in the signal "):
        facts["in_signal"] = True
    return _failure(text, undo=not details.get("left_to_operator"), **facts)


def _details(run: Json, ledger: Json, links: Sequence[Json], events: Events) -> Json:
    family = _take(ledger, "ancestors", "is_leg", "returned")
    undo = _take(ledger, "has_snapshots", has_begun="undoing", error="undo_error")
    if ledger.get("has_legs") or any(link["status"] in ("undoing", "stuck") for link in links):
        undo["has_children"] = True
    if run.get("parent_id", True):  # an export does not say whether its run had a parent
        for first in events(run, ["dispatched"]):
            family["item_index"] = first["details"].get("item_index")
    failed = events(run, ["failed"]) if run["error"] else ()
    details = {
        **_take(ledger, "uid", "events", "deadline_at", "signals_waiting", "has_artifacts"),
        **_take(ledger, "groups", "routes", "origins", "imported_at"),
        "may_have_signals": run["status"] not in ("completed", "cancelled"),
        "visit": _visit(run, ledger, events),
        "failure": _failure_in(failed[-1]) if failed else None,
        "usage": _take(ledger, "transitions", "cost", "started_workflows", "repeats")
        | _take(ledger, "payload_keys", "written"),
        "family": family,
        "undo": undo,
        "start": _take(ledger, "first_dispatch_at", "last_dispatch_at", job_id="start_job", at="starts_at"),
        "slots": _take(ledger, "has_tickets", "ticket", "allowances", "held_above", "is_replaced"),
    }
    return {key: value for key, value in details.items() if value}


def _visit(run: Json, ledger: Json, events: Events) -> Json:
    old = ledger["visit"]
    phases = {"closed": "closed", "leaving": "leaving", "failed": "failed", "entered": "active"}
    visit = _take(old, "late", "due_at", "started_ids")
    visit |= _take(old, is_retried="retried", is_paid="charged", has_started="started")
    visit["number"] = ledger["activation"]
    visit["phase"] = next((phase for flag, phase in phases.items() if old.get(flag)), "ready")
    if old.get("started") and (doubt := _doubt(run, events)):
        visit["doubt"] = doubt
    if fan := old.get("fan"):
        visit["fan"] = {key: fan[key] for key in fan.keys() - {"handlers", "reducer", "chord", "reported"}}
        visit["fan"]["has_legs"] = any(leg["activation"] == visit["number"] for leg in run.get("legs", []))
    if leaving := old.get("leaving"):
        outcome = {"output": leaving["output"], "goto": leaving["goto"]}
        visit["exit"] = {"event": leaving["kind"], "outcome": outcome, "facts": leaving["facts"]}
        visit["exit"] |= _take(old, retries_undo="retried")
        visit["exit"]["completes"] = leaving["kind"] == "step_skipped" and bool(leaving["output"])
        if leaving["kind"] == "step_failed":
            error = _IN_BRANCH.sub("", leaving["facts"]["error"])
            visit["exit"]["failure"] = _failure(error, step=run["step_name"])
    if child_id := old.get("child_id"):
        first = events(run["child"], ["dispatched"]) if run["child"] else ()
        visit |= {"child": child_id, "began_with": first[0]["details"]["state"] if first else None}
    elif wait := old.get("wait"):
        visit["wait"] = {**wait, "has_timers": True}
        if any(job["details"].get("ended") for job in run["jobs"]):
            visit["wait"]["needed"] = 0  # those jobs carried counts, so the runs must be read again
    return visit


def _doubt(run: Json, events: Events) -> str | None:
    """Why an attempt of the current visit may have had its effect, as far as the name of its error tells."""
    for event in reversed(events(run, ["attempt_failed", *_MILESTONES])):
        details = event["details"]
        if event["kind"] in _MILESTONES:
            break
        kind = details.get("error", "").partition(":")[0]
        if details.get("step_index") == run["step"] and kind in _DOUBTS:
            return _DOUBTS[kind]
    return None


def _links(run: Json, ledger: Json) -> Iterator[Json]:
    visit, legs = ledger["visit"], run.get("legs", [])
    for leg in legs:
        place = {key: leg[key] for key in ("status", "position", "undo_window", "has_news")}
        yield {"visit": leg["activation"], "target_id": leg["leg_id"], "is_part": True, **place}
    link = {**PLAIN_LINK, "visit": ledger["activation"]}
    if child_id := visit.get("child_id"):
        if (child := run["child"]) and all(leg["leg_id"] != child_id for leg in legs):
            is_part = bool(json.loads(child["ledger"]).get("reports_to"))
            status = _status_of(child, bool(visit.get("closed")))
            yield {**link, "target_id": child_id, "status": status, "is_part": is_part}
    else:
        yield from ({**link, "target_id": target_id, "status": "awaited"} for target_id in run["watches"])


def _status_of(child: Json, is_closed: bool) -> str:
    """The status of the link to a step's child. Closing a visit cancelled a child that had not completed."""
    if child["status"] not in _ENDINGS:
        return "open"
    if child["status"] == "completed":
        return "released" if is_closed else "counted"
    if not is_closed:
        return "failed"
    if child["compensation"] != "failed":
        return "undoing" if child["compensation"] == "running" else "undone"
    failed = [row for row in child["snapshots"] if row["status"] == "failed"]
    notices = [row["position"] < 0 and row["step_name"] in ("on_failure", "on_complete") for row in failed]
    is_below = json.loads(child["ledger"]).get("undo_error", "").startswith("In the child workflow")
    return "stuck" if is_below or not all(notices) else "undone"


def _job(job: Json) -> Json:
    old, kind = job["details"], job["kind"]
    details = _take(old, "label", "step", "handler", "headers", "ticket", visit="activation")
    details |= _take(old, "item", "number", "replaces", "retries_compensation")
    details |= _take(old, "missing_since", "lacks_key", "overran", "unrecorded")
    details |= _take(old, "interruption", "interruptions", "interrupted_since", "conflicts")
    places = {"position": "branch", "last_position": "last_branch", "snapshot": "position"}
    details |= {new: old[name] for new, name in places.items() if name in old}
    if old.get("error"):
        details["failure"] = _failure(old["error"])
    if kind == "step" and job["id"].endswith(".join"):
        kind = "join"
    elif kind == "step" and not old.get("handler"):
        kind = "delay"
    elif kind == "undo":
        kind = "hook" if old.get("position", 0) < 0 else "compensation"
    return {**job, "kind": kind, "details": details}


def _snapshot(run: Json, row: Json, events: Events) -> Json:
    hook, failure = row["step_name"] if row["position"] < 0 else None, None
    if hook == "on_failure":  # its position gave the number of its event
        endings = [one for one in events(run, ["failed"]) if one["number"] == 1 - row["position"]]
        failure = _failure_in(endings[0]) if endings else None
    return {**row, "hook": hook, "failure": failure}


def _branches(run: Json, events: Events) -> list[Json]:
    """A long output was only in its event, and the row had ``#`` and that event's number."""
    has_long = any((row["output"] or "").startswith("#") for row in run["branches"])
    completions = events(run, ["branch_completed"]) if has_long else ()
    in_events = {f"#{one['number']}": one["details"].get("branch_output") for one in completions}
    return [{**row, "output": in_events.get(row["output"], row["output"])} for row in run["branches"]]


def _chunks(run: Json, ledger: Json, events: Events) -> list[Json]:
    """Format 1 noted no place among the events, so its chunks go just before the end of their visit."""
    unplaced = {row["activation"] for row in run["chunks"] if row.get("after_event") is None}
    history = events(run, None) if unplaced else ()
    places = {}
    for visit in unplaced:
        later = [
            one for one in history if one["details"].get("activation", 0) >= visit or one["kind"] in _ENDINGS
        ]
        places[visit] = later[0]["number"] - 1 if later else ledger["events"]
    chunks = [dict(row) for row in run["chunks"]]
    for chunk in chunks:
        chunk["visit"] = chunk.pop("activation")
        chunk["after_event"] = chunk.get("after_event") or places[chunk["visit"]]
    return chunks
