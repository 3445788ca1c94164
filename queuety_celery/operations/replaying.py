"""Making a new run that goes on from an export."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from ..engine import queueing, strays, wakeups
from ..engine.transaction import Change, Transaction
from ..errors import InvalidPayload, InvalidTransition
from ..failure import Doubt
from ..model import LIVE, WorkflowStatus
from ..store.db.columns import member
from ..store.db.database import read_clock
from ..store.queries import jobs, links, run_rows, runs, timeline
from ..store.queries.links import Link, LinkStatus
from ..store.tables.job import VISIT_JOBS, JobStatus, StartJob
from ..values.formats import FORMAT, Damaged, Unreadable
from . import dismissing, export


def replay(tx: Transaction, run: Mapping[str, Any]) -> int:
    try:
        source = _source_to_retire(tx, run)
        if source:
            runs.free_key(tx.db, source.run)
        run_id = _load(tx, run, [], read_clock(tx.db).reading)
        if source:
            dismissing.waive_all(source, "moved", {"note": f"to workflow {run_id}"})
        return run_id
    except Damaged as error:
        raise export.damaged(error) from None


def _source_to_retire(tx: Transaction, exported: Mapping[str, Any]) -> Change | None:
    """A run that was paused and exported, and still is in that pause, is being moved within its database."""
    run_id = exported["workflow_id"]
    is_here = exported["status"] == WorkflowStatus.PAUSED and _has_source(
        tx.db, run_id, runs.load_details(exported["details"]).uid
    )
    source = tx.try_lock(run_id) if is_here else None
    for moved in timeline.read(source.db, run_id, 1, only=["moved"]) if source else ():
        raise InvalidTransition(
            f"Cannot move workflow {run_id} again: it was moved {moved.details['note']}, and a second copy "
            "would owe the same compensations. Use that run, or fork it."
        )
    if source is None or not (source.run.live and source.run.is_exported) or source.run.family.ancestors:
        return None
    if links.leading_to(source.db, [run_id]):
        raise InvalidTransition(
            f"Cannot move workflow {run_id}: another run waits for it, and would not follow its copy. "
            "Resume it instead."
        )
    _require_as_exported(tx, exported)
    return source


def _require_as_exported(tx: Transaction, exported: Mapping[str, Any]) -> None:
    change = tx.lock(exported["workflow_id"])
    if change.run.events != runs.load_details(exported["details"]).events or jobs.has_lease(
        change.db, change.run.id
    ):
        raise InvalidTransition(
            f"Cannot move workflow {change.run.id}: it is at work, or has changed since the export, and its "
            "copy would miss that. Pause it and its children, let their work end, and export it again."
        )
    for link in exported["links"]:
        if link["run"]:
            _require_as_exported(tx, link["run"])


def _load(tx: Transaction, exported: Mapping[str, Any], ancestors: list[int], now: int) -> int:
    _require_needed_runs(tx, exported["needs"])
    definition = tx.context.definition(exported["definition_hash"], exported["definition"])
    tx.new_definitions[definition.hash] = definition.text
    found = runs.lock(tx.db, _insert(tx.db, exported, ancestors, now))
    assert found is not None
    change = Change(tx, *found, definition=definition)
    change.lacks_search_rows = True
    change.record("replayed", note=f"from an export of workflow {exported['workflow_id']}")
    run, home = change.run, change.run.queue
    if run.imported_at == run.visit.number:  # another deployment may have other queues
        run.queue = tx.context.code_base.default_queue
    for job in exported["jobs"]:
        _queue_again(change, {**job, "queue": run.queue} if job["queue"] == home else job)
    _link_again(change, exported["links"], now)
    if change.waits_to_start:
        change.proceed_soon()
    return change.run.id


def _link_again(change: Change, rows: Sequence[Mapping[str, Any]], now: int) -> None:
    """Legs and children are replayed too, and get new ids. The runs that it only waits for stay the same."""
    run, visit = change.run, change.run.visit
    line = [*run.family.ancestors, run.id]
    copies = {row["target_id"]: _load(change.tx, row["run"], line, now) for row in rows if row["run"]}
    visit.child = copies.get(visit.child)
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
    run.is_exported, run.schedule_id, run.round.last_child = False, None, 0
    if not ancestors:
        run.family.is_leg, run.slots.held_above = False, []
    values = {
        **{column: exported[column] for column in (*export.COLUMNS, "state")},
        "format": FORMAT,
        "details": runs.dump_details(run),
        "headers": exported.get("headers"),
        "payload_digest": exported.get("payload_digest"),
        "revision": run.events,
        "parent_id": ancestors[-1] if ancestors else None,
        "created_at": now,
        "finished_at": None if member(WorkflowStatus, exported["status"]) in LIVE else now,
    }
    is_new, key = False, exported["idempotency_key"]
    if key is not None:
        run_id, is_new = runs.insert_unless_key_taken(db, {**values, "key_digest": runs.key_digest(key)})
    if not is_new:
        values.update(idempotency_key=None, payload_digest=None, key_digest=bytes.fromhex(run.uid))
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
        change.run.visit.has_started = True
        if job.handler and not change.option(job.handler, "transactional"):
            strays.note_doubt_of_job(
                change, job, Doubt.CUT_SHORT
            )  # the source's worker may have had its effect
    queueing.enqueue(change, job, row["due_at"])
