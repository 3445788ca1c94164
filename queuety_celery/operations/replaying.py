"""Making a new run that goes on from an export."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from ..engine import queueing, wakeups
from ..engine.transaction import Change, Transaction
from ..errors import InvalidPayload
from ..model import LIVE, WorkflowStatus
from ..store.db.columns import member
from ..store.db.database import read_clock
from ..store.queries import jobs, run_rows, runs
from ..store.queries.links import Link, LinkStatus
from ..store.tables.job import VISIT_JOBS, JobStatus, StartJob
from ..values.formats import FORMAT, Damaged, Unreadable
from . import export


def replay(tx: Transaction, run: Mapping[str, Any]) -> int:
    try:
        return _load(tx, run, [], read_clock(tx.db).reading)
    except Damaged as error:
        raise export.damaged(error) from None


def _load(tx: Transaction, exported: Mapping[str, Any], ancestors: list[int], now: int) -> int:
    _require_needed_runs(tx, exported["needs"])
    definition = tx.context.definition(exported["definition_hash"], exported["definition"])
    tx.new_definitions[definition.hash] = definition.text
    found = runs.lock(tx.db, _insert(tx.db, exported, ancestors, now))
    assert found is not None
    change = Change(tx, *found, definition=definition)
    change.lacks_search_rows = True
    change.record("replayed", note=f"from an export of workflow {exported['workflow_id']}")
    for job in exported["jobs"]:
        _queue_again(change, job)
    _link_again(change, exported["links"], now)
    if change.waits_to_start:
        change.proceed_soon()
    return change.run.id


def _link_again(change: Change, rows: Sequence[Mapping[str, Any]], now: int) -> None:
    """Legs and children are replayed too, and get new ids. The runs that it only waits for stay the same."""
    run, visit = change.run, change.run.visit
    line = [*run.family.ancestors, run.id]
    copies = {row["target_id"]: _load(change.tx, row["run"], line, now) for row in rows if row["run"]}
    if visit.child and visit.child.id in copies:
        visit.child.id = copies[visit.child.id]
    else:
        visit.child = None
    new = []
    for row in rows:
        target_id = copies[row["target_id"]] if row["run"] else row["target_id"]
        rest = member(LinkStatus, row["status"]), row["position"], row["undo_window"], bool(row["is_part"])
        new.append(Link(run.id, row["visit"], target_id, *rest))
    # Any target may have ended between the reading of its link and its own export.
    wakeups.link(change, new, has_news=True)
    if awaited := [link.target_id for link in new if link.status is LinkStatus.AWAITED]:
        change.tx.lock_statuses(awaited)  # as a waiter must, to lose no wake-up
        if visit.wait:
            visit.wait.needed = 0  # the counts are the source's, so have the runs read again
    if new:
        queueing.wake(change)


def _require_needed_runs(tx: Transaction, needs: Mapping[str, str | None]) -> None:
    """In another database the same id is somebody else's run, whose state must never be taken for it."""
    for run_id, uid in export.uids(tx.db, [int(run_id) for run_id in needs]).items():
        if uid != needs[run_id]:
            raise InvalidPayload(
                f"The exported run waits, now or later, for workflow {run_id}, which is not in this "
                "database. Replay it in the database that it came from, or export it after that wait."
            )


def _has_source(db: Connection, run_id: int, uid: str) -> bool:
    try:
        return uid in export.uids(db, [run_id]).values()
    except Unreadable:  # the run that has this id here
        return False


def _insert(db: Connection, exported: Mapping[str, Any], ancestors: list[int], now: int) -> int:
    run = runs.load_details(exported["details"])
    if not _has_source(db, exported["workflow_id"], run.uid):
        run.imported_at = run.visit.number
    run.origins.append((run.uid, run.visit.number, run.events))
    run.uid, run.family.ancestors = secrets.token_hex(16), ancestors
    run.slots.ticket, run.slots.is_replaced = None, False  # the slots are the source's
    if not ancestors:
        run.family.is_leg, run.slots.held_above = False, []
    values = {
        **{column: exported[column] for column in (*export.COLUMNS, "state")},
        "format": FORMAT,
        "details": runs.dump_details(run),
        "headers": exported.get("headers"),
        "revision": run.events,
        "parent_id": ancestors[-1] if ancestors else None,
        "created_at": now,
        "finished_at": None if member(WorkflowStatus, exported["status"]) in LIVE else now,
    }
    is_new, key = False, exported["idempotency_key"]
    if key is not None:
        run_id, is_new = runs.insert_unless_key_taken(db, {**values, "key_digest": runs.key_digest(key)})
    if not is_new:
        values.update(idempotency_key=None, key_digest=bytes.fromhex(run.uid))
        run_id, _ = runs.insert_unless_key_taken(db, values)
    for table in export.TABLES:
        run_rows.insert(db, run_id, table, exported[table])
    return run_id


def _queue_again(change: Change, row: Mapping[str, Any]) -> None:
    job, in_flight = jobs.parse(row["kind"], row["details"]), row["status"] == JobStatus.RUNNING
    job.run_id, job.id, job.queue, job.priority = change.run.id, row["id"], row["queue"], row["priority"]
    job.task_number, job.headers = secrets.randbits(62), change.run.headers
    job.attempt = row["attempt"] - in_flight
    job.overran = job.missing_since = job.lacks_key = None  # these are about the source's workers
    if isinstance(job, StartJob):
        job.replaces = False
    if in_flight and isinstance(job, VISIT_JOBS) and job.visit == change.run.visit.number:
        change.run.visit.has_started = True  # it may have had its effect, so partial=True must undo it
    queueing.enqueue(change, job, row["due_at"])
