"""Reading runs for users."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection

from .. import log_context
from ..engine import budgets
from ..engine.core import Engine
from ..engine.transaction import not_found
from ..engine.view import Context, View
from ..engine.visits import wait as wait_visit
from ..model import WaitType, WorkflowSignal, WorkflowState, WorkflowStatus, WorkflowSummary
from ..operations import gates
from ..steps.outcomes import AwaitSignals
from ..store.db.columns import Row, member
from ..store.db.database import read_clock
from ..store.queries import artifacts, jobs, runs, search, signals, tickets
from ..store.tables.job import Job, JobStatus
from ..store.tables.run import Run, Wait
from ..values import codec
from ..values.clock import MOMENTS, to_datetime
from ..values.formats import Damaged
from ..worker.recording import missing_handler_failure

log = log_context.get_logger(__name__)

_CANDIDATES_AT_ONCE = 100


def _moment(stored: int) -> datetime:
    if stored not in MOMENTS:
        raise Damaged(f"{stored} is no time")
    return to_datetime(stored)


def _summary_fields(row: Row) -> dict[str, Any]:
    return {
        "workflow_id": row.id,
        "name": row.name,
        "status": member(WorkflowStatus, row.status),
        "current_step": row.step,
        "current_step_name": row.step_name,
        "total_steps": row.total_steps,
        "error": row.error,
        "compensation": row.compensation,
        "parent_workflow_id": row.parent_id,
        "definition_version": row.definition_version,
        "definition_hash": row.definition_hash,
        "idempotency_key": row.idempotency_key,
        "created_at": _moment(row.created_at),
        "finished_at": None if row.finished_at is None else _moment(row.finished_at),
    }


def summaries(
    engine: Engine, filters: search.Filters, limit: int, before: int | None
) -> list[WorkflowSummary]:
    """A run that is left out is made up for, because a short page means the last."""
    found: list[WorkflowSummary] = []
    while len(found) < limit:
        wanted = limit - len(found) if filters.wait_type is None else max(limit, _CANDIDATES_AT_ONCE)
        rows = engine.database.run(partial(search.newest, filters=filters, limit=wanted, before=before))
        wait_type = filters.wait_type
        fitting = engine.database.run(partial(_waiting_so, wait_type, rows)) if wait_type else rows
        for row in fitting:
            try:
                found.append(WorkflowSummary(**_summary_fields(row)))
            except Damaged as error:
                message = "Workflow %s is damaged (%s), and is not listed."
                log.error(message, row.id, error, extra=log_context.about(row.id))
        if len(rows) < wanted:
            break
        before = rows[-1].id
    return found[:limit]


def _waiting_so(wait_type: WaitType, rows: Sequence[Row], db: Connection) -> list[Row]:
    found, now = runs.those_readable(db, [row.id for row in rows]), read_clock(db).reading

    def fits(row: Row) -> bool:
        if row.id not in found:
            return False
        if own := _wait_type_of(found[row.id], now):
            return own == wait_type
        if wait_type in ("handler", "limit") and _missing_handlers(jobs.sample(db, row.id)):
            return wait_type == "handler"
        return wait_type == "limit" and bool(tickets.awaited_limits(db, row.id))

    return list(filter(fits, rows))


def _wait_type_of(run: Run, now: int) -> WaitType | None:
    """As far as its row tells. A run that waits for nothing of these may wait for a handler or a limit."""
    visit = run.visit
    if visit.fan or not run.live:
        return None
    if visit.status is not WorkflowStatus.RUNNING:
        return "signal" if visit.status is WorkflowStatus.WAITING_FOR_SIGNAL else "workflow"
    return "delay" if visit.due_at or (run.start.at or 0) > now else None


def _missing_handlers(sample: Sequence[tuple[Job, str | None]]) -> list[str]:
    waiting = (job for job, _ in sample if job.status is not JobStatus.RUNNING and not job.lacks_key)
    return [job.handler for job in waiting if job.missing_since and job.handler]


def summary_of(view: View) -> WorkflowSummary:
    row = view.query(lambda db: runs.summary(db, view.run.id))
    if row is None:
        raise not_found(view.run.id)
    return WorkflowSummary(**_summary_fields(row))


def of_run(engine: Engine, run_id: int) -> WorkflowState:
    return engine.database.run(lambda db: _read(engine.context, db, run_id))


def _read(context: Context, db: Connection, run_id: int) -> WorkflowState:
    if (found := runs.with_summary(db, run_id)) is None:
        raise not_found(run_id)
    row, run, clock = found
    view = View(context, run, clock, lambda work: work(db))
    fields: dict[str, Any] = dict.fromkeys(["wait_type", "wait_mode", "wait_details", "progress"])
    fields.update(_summary_fields(row), state=view.values(run.entries), budget=budgets.summary(view))
    fields.update(
        round=run.round.number,
        waiting_for=[],
        artifact_keys=artifacts.names(db, run_id) if run.has_artifacts else [],
    )
    errors = [run.shown_error, None if (run.undo.error or "") in (run.shown_error or "") else run.undo.error]
    if run.live or run.compensation == "running":
        for job, progress in (sample := jobs.sample(db, run_id)):
            if progress is not None:
                fields["progress"] = codec.decode(progress)
            if job.lacks_key and job.status is not JobStatus.RUNNING:
                errors.append(f"MissingKey: {job.lacks_key}")
        for handler in _missing_handlers(sample):
            errors.append(str(missing_handler_failure(handler)))
            fields.update(wait_type="handler", waiting_for=[handler])
    wait_type = _wait_type_of(run, view.now)
    if fan := run.visit.fan:
        fields["progress"] = {"total": fan.total, "succeeded": fan.succeeded, "failed": fan.failed}
    elif wait_type == "delay":
        until = to_datetime(run.visit.due_at or run.start.at or 0)
        fields.update(wait_type="delay", wait_details={"until": until})
    elif wait_type:
        fields.update(_wait_fields(view), wait_type=wait_type)
    if run.slots.has_tickets and not fields["wait_type"] and (names := tickets.awaited_limits(db, run_id)):
        fields.update(wait_type="limit", waiting_for=names)
    return WorkflowState(**{**fields, "error": "\n".join(dict.fromkeys(filter(None, errors))) or None})


def _wait_fields(view: View) -> dict[str, Any]:
    awaited, wait = wait_visit.awaited_by(view), view.run.visit.wait or Wait(for_signals=False)
    lost: set[str] = set()
    details = dict(awaited.details)
    if isinstance(awaited, AwaitSignals):
        everything, matched = list(awaited.names), set(wait.matched)
        details["gate_id"] = gates.id_of(view)
    else:
        statuses = view.query(lambda db: runs.statuses(db, awaited.ids))
        everything = [str(run_id) for run_id in awaited.ids]
        matched = {str(run_id) for run_id, status in statuses.items() if status is WorkflowStatus.COMPLETED}
        lost = {str(run_id) for run_id, status in statuses.items() if status in wait_visit.LOST}
        details["failed"] = [one for one in everything if one in lost]
    details["matched"] = [one for one in everything if one in matched]
    details["remaining"] = [one for one in everything if one not in matched and one not in lost]
    details["timeout_at"] = to_datetime(wait.timeout_at) if wait.timeout_at else None
    details.setdefault("result_key", None)
    return {"wait_mode": awaited.mode, "waiting_for": everything, "wait_details": details}


def signals_of(view: View) -> list[WorkflowSignal]:
    rows = view.query(lambda db: signals.of_run(db, view.run.id))
    return [
        WorkflowSignal(name, codec.decode(data), signal_id, to_datetime(received_at), consumed)
        for name, data, signal_id, received_at, consumed, reply in rows
        if "withdrawn" not in (reply or ())
    ]
