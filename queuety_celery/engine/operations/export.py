"""A run as a JSON document, and a new run that goes on from one."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any, cast

from sqlalchemy import Connection

from ...errors import InvalidPayload
from ...model import LIVE, WorkflowStatus
from ...store.db.database import read_clock
from ...store.queries import run_rows, runs
from ...store.tables import job_details
from ...store.tables.job_details import OWN_JOBS
from ...store.tables.records import Job, JobStatus, Ledger, member
from ...values.formats import Damaged, Unreadable
from ..core import Engine
from ..flow import waits, wakeups
from ..transaction.change import Change, Transaction

# A document's version is the format of its run, so an older release refuses what it cannot go on from.
FORMAT, VERSIONS = "queuety_celery.export", (1, 2)

_COLUMNS = (
    *("name", "status", "compensation", "step", "step_name", "total_steps", "definition_hash"),
    *("definition_version", "idempotency_key", "error", "state", "ledger"),
)
_TABLES = ("blobs", "events", "snapshots", "branches", "signals", "chunks", "artifacts")
_COLLECTIONS = {**dict.fromkeys([*_TABLES, "jobs", "watches"], list), "needs": dict}
_JOB_FIELDS = ("id", "kind", "status", "queue", "priority", "details", "due_at", "attempt")
# These are about the source's broker and workers.
_LOCAL_DETAILS = ("chord", "joins", "overran", "missing_since", "lacks_key", "headers", "ticket", "replaces")


def _checksum(run: Any) -> str:
    return sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()


def export(engine: Engine, run_id: int) -> dict[str, Any]:
    run = engine.change(run_id, _dump)
    return {
        "format": FORMAT,
        "version": Ledger.loads(run["ledger"]).format,
        "checksum": _checksum(run),
        "run": run,
    }


def _dump(change: Change) -> dict[str, Any]:
    db, run = change.db, change.run
    row = runs.whole(db, run.id)
    may_go_on = run.status is not WorkflowStatus.COMPLETED and not run.ledger.undoing
    # The child of a run that has been undone may have been purged.
    child = None if run.visit.child_id is None else change.tx.try_lock(run.visit.child_id)
    return {
        "workflow_id": run.id,
        "headers": run.headers,
        **{column: getattr(row, column) for column in _COLUMNS},
        **{table: run_rows.read(db, run.id, table) for table in _TABLES},
        "jobs": [{name: job[name] for name in _JOB_FIELDS} for job in run_rows.read(db, run.id, "outbox")],
        "watches": [watch["target_id"] for watch in run_rows.read(db, run.id, "watches")],
        "needs": _uids(db, sorted(waits.runs_referred_to(change, run.step)) if may_go_on else []),
        "child": None if child is None else _dump(child),
        **(
            {"legs": [_dump_leg(change, row) for row in run_rows.read(db, run.id, "legs")]}
            if run.ledger.has_legs
            else {}
        ),
    }


def _dump_leg(parent: Change, row: dict[str, Any]) -> dict[str, Any]:
    """The child of the current step is in the document already."""
    is_child = row["leg_id"] == parent.run.visit.child_id
    return {**row, "run": None if is_child else _dump(parent.tx.lock(row["leg_id"]))}


def _uids(db: Connection, run_ids: list[int]) -> dict[str, str | None]:
    found = runs.ledgers(db, run_ids)
    return {str(run_id): found[run_id].uid if run_id in found else None for run_id in run_ids}


def open_document(data: object) -> Mapping[str, Any]:
    """The run inside an export that is whole, ours, and of a version that this release can read."""
    if isinstance(data, str | bytes):
        try:
            data = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InvalidPayload(f"The export is not whole JSON ({error}). Export the run again.") from None
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise InvalidPayload("This is not an export of a run. Pass what export_workflow() returned.")
    if data.get("version") not in VERSIONS:
        raise InvalidPayload(
            f"The export has version {data.get('version')!r:.20}, and this release reads up to version "
            f"{VERSIONS[-1]}. "
            "Replay it with the release that made it, or a newer one."
        )
    try:
        intact = data.get("checksum") == _checksum(data.get("run"))
    except (TypeError, ValueError):  # json.dumps, for what is not JSON
        intact = False
    if not intact:
        raise InvalidPayload(
            "The export is truncated or edited: its checksum is wrong. Export the run again."
        )
    return _require_shape(data.get("run"))


def _require_shape(run: Any) -> Mapping[str, Any]:
    """A right checksum says only that the document is as its writer left it."""
    _require_keys(run, ("workflow_id", "child", *_COLUMNS, *_COLLECTIONS), "the run")
    for name, kind in _COLLECTIONS.items():
        if not isinstance(run[name], kind):
            raise _damaged(f"its {name} are not a {kind.__name__}")
    for table in _TABLES:
        for row in run[table]:
            _require_keys(row, run_rows.required_columns(table), f"one of its {table}")
    for job in run["jobs"]:
        _require_keys(job, _JOB_FIELDS, "one of its jobs")
    if not isinstance(run.get("legs", []), list):
        raise _damaged("its legs are not a list")
    for leg in run.get("legs", []):
        _require_keys(leg, [*run_rows.required_columns("legs"), "run"], "one of its legs")
    for inner in [run["child"], *(leg["run"] for leg in run.get("legs", []))]:
        if inner is not None:
            _require_shape(inner)
    return cast(Mapping[str, Any], run)


def _require_keys(row: Any, keys: Iterable[str], what: str) -> None:
    if missing := [key for key in keys if not isinstance(row, Mapping) or key not in row]:
        raise _damaged(f"{what} lacks {', '.join(missing)}")


def _damaged(problem: object) -> InvalidPayload:
    return InvalidPayload(f"The export is damaged ({problem}). Export the run again.")


def replay(tx: Transaction, run: Mapping[str, Any]) -> int:
    try:
        return _load(tx, run, [], read_clock(tx.db).reading)
    except Damaged as error:
        raise _damaged(error) from None


def _load(tx: Transaction, run: Mapping[str, Any], ancestors: list[int], now: int) -> int:
    _require_needed_runs(tx, run["needs"])
    change = tx.lock(_insert(tx.db, run, ancestors, now))
    change.lacks_search_rows = True
    change.record("replayed", note=f"from an export of workflow {run['workflow_id']}")
    for job in run["jobs"]:
        _queue_again(change, job)
    visit = change.run.visit
    if run["child"] is not None:
        visit.child_id = _load(tx, run["child"], [*ancestors, change.run.id], now)
    for leg in run.get("legs", []):
        leg_id = (
            visit.child_id if leg["run"] is None else _load(tx, leg["run"], [*ancestors, change.run.id], now)
        )
        row = {column: leg[column] for column in run_rows.required_columns("legs")}
        run_rows.insert(tx.db, change.run.id, "legs", [{**row, "leg_id": leg_id, "has_news": True}])
    if run.get("legs"):
        change.wake_later()  # a leg may have ended between the reading of its row and its own export
    if (visit.wait or visit.leaving) and run["watches"]:
        awaited = [visit.child_id] if visit.child_id else run["watches"]
        wakeups.watch(change, awaited)
        tx.lock_statuses(awaited)  # as a waiter must, to lose no wake-up
        if visit.wait:
            visit.wait.needed = 0  # the counts are the source's, so have the runs read again
        change.wake_later()
    if change.waits_to_start:
        change.proceed_soon()
    return change.run.id


def _require_needed_runs(tx: Transaction, needs: Mapping[str, str | None]) -> None:
    """In another database the same id is somebody else's run, whose state must never be taken for it."""
    for run_id, uid in _uids(tx.db, [int(run_id) for run_id in needs]).items():
        if uid != needs[run_id]:
            raise InvalidPayload(
                f"The exported run waits, now or later, for workflow {run_id}, which is not in this "
                "database. Replay it in the database that it came from, or export it after that wait."
            )


def _has_source(db: Connection, run_id: int, uid: str) -> bool:
    try:
        return uid in _uids(db, [run_id]).values()
    except Unreadable:  # the run that has this id here
        return False


def _insert(db: Connection, run: Mapping[str, Any], ancestors: list[int], now: int) -> int:
    ledger = Ledger.loads(run["ledger"])
    if not _has_source(db, run["workflow_id"], ledger.uid):
        ledger.imported_at = ledger.activation
    ledger.origins.append((ledger.uid, ledger.activation, ledger.events))
    ledger.uid, ledger.ancestors, ledger.visit.child_id = secrets.token_hex(16), ancestors, None
    ledger.ticket, ledger.is_replaced = None, False  # the slots are the source's
    if not ancestors:
        ledger.reports_to, ledger.is_leg, ledger.held_above = None, False, []
    if ledger.visit.fan:
        ledger.visit.fan.chord = None
    values = {
        **{column: run[column] for column in _COLUMNS},
        "ledger": ledger.dumps(),
        "headers": run.get("headers"),
        "revision": ledger.events,
        "parent_id": ancestors[-1] if ancestors else None,
        "created_at": now,
        "finished_at": None if member(WorkflowStatus, run["status"]) in LIVE else now,
    }
    is_new, key = False, run["idempotency_key"]
    if key is not None:
        run_id, is_new = runs.insert_unless_key_taken(db, {**values, "key_digest": runs.key_digest(key)})
    if not is_new:
        values.update(idempotency_key=None, key_digest=bytes.fromhex(ledger.uid))
        run_id, _ = runs.insert_unless_key_taken(db, values)
    for table in _TABLES:
        run_rows.insert(db, run_id, table, run[table])
    return run_id


def _queue_again(change: Change, row: Mapping[str, Any]) -> None:
    portable = {key: value for key, value in row["details"].items() if key not in _LOCAL_DETAILS}
    details = job_details.parse(row["kind"], {**portable, "headers": change.run.headers})
    lane, in_flight = (row["queue"], row["priority"]), row["status"] == JobStatus.RUNNING
    job = Job(change.run.id, row["id"], *lane, secrets.randbits(62), details)
    if in_flight and job.kind in OWN_JOBS and job.activation == change.run.ledger.activation:
        change.run.visit.started = True  # it may have had its effect, so partial=True must undo it
    change.enqueue(replace(job, attempt=row["attempt"] - in_flight), row["due_at"])
