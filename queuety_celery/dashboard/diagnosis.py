"""Why a run is where it is, and what would move it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..engine.flow import compensate, waits
from ..engine.transaction.view import View
from ..inspection import following
from ..model import WorkflowStatus
from ..steps.outcomes import AwaitRuns, AwaitSignals
from ..store.queries import browsing, relays, runs
from ..store.tables.job_details import TIME_LIMITS, JobKind
from ..store.tables.records import Event, JobStatus, Row
from ..values import codec
from ..values.clock import SECOND
from . import values
from .formats import moment, shorten, span

_PATIENCE = 10 * SECOND
_RUNS_LOOKED_AT = 2000
_RUNS_NAMED = 10
_EVENTS_SEARCHED = 200
_GATES = {"approval": "approval", "decision": "a decision", "input": "input"}


@dataclass
class Diagnosis:
    tone: str
    """good, busy, waiting, bad or quiet."""
    headline: str
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    blockers: dict[int, WorkflowStatus] = field(default_factory=dict)
    """Other runs to look at next."""


def explain(view: View, jobs: Sequence[Row]) -> Diagnosis:
    run = view.run
    recent = view.query(lambda db: browsing.page_of_events(db, run.id, 1))
    idle = view.now - recent[0].created_at if recent else 0
    if run.compensation == compensate.FAILED:
        headline = "Compensation failed: the run is not fully undone"
        found = Diagnosis("bad", headline if run.ledger.undoing else "The deadline's hook failed")
        found.error = run.ledger.undo_error
        found.notes.append("Mend the cause, then retry the compensation. Only what failed runs again.")
    elif run.compensation == compensate.RUNNING:
        found = _working(view, jobs, idle) or Diagnosis("busy", "Waiting for its child to be undone")
        found.notes.insert(0, f"The run is {run.status}, and its compensation has not ended.")
    elif not run.live:
        found = _ended(view)
    elif run.status is WorkflowStatus.PAUSED:
        found = Diagnosis("waiting", "Paused", ["No further step starts until the run is resumed."])
    elif run.visit.wait and run.visit.entered and run.status is not WorkflowStatus.RUNNING:
        found = _waiting(view, jobs, idle)
    else:
        found = _working(view, jobs, idle) or Diagnosis("busy", "Between steps")
    if found.error:
        found.traceback = _traceback(view, found.error)
    if not run.live and run.error and run.error != found.error:
        found.notes.append(f"It had failed with {shorten(run.error, 300)}")
    if run.visit.child_id and not found.blockers:
        found.blockers = view.query(lambda db: runs.statuses(db, [run.visit.child_id or 0]))
    if run.live and run.ledger.deadline_at:
        found.notes.append(f"Its deadline is {_when(view, run.ledger.deadline_at)}.")
    return found


def _when(view: View, at: int) -> str:
    distance = f"in {span(at - view.now)}" if at > view.now else f"{span(view.now - at)} ago"
    return f"{moment(at)} UTC, {distance}"


def _ended(view: View) -> Diagnosis:
    run = view.run
    if run.status is WorkflowStatus.COMPLETED:
        return Diagnosis("good", "Completed")
    undone = "Its compensations have all run." if run.compensation else "It had nothing to undo."
    where = "" if view.past_last_step else f" at step “{view.step.name}”"
    if run.status is WorkflowStatus.CANCELLED:
        return Diagnosis("quiet", f"Cancelled{where}", [undone])
    remedy = "Retry goes on from this step with fresh attempts. Cancel undoes the completed steps."
    note = f"{undone} It cannot be retried; dispatch a new run." if run.ledger.undoing else remedy
    return Diagnosis("bad", f"Failed{where}", [note], run.error)


def _traceback(view: View, error: str) -> str | None:
    """Of the latest attempt that ended with this error. Later events are few, so the search is short."""
    floor = max(view.run.ledger.events - _EVENTS_SEARCHED, 0)
    attempts: list[Event] = view.query(
        lambda db: browsing.page_of_events(
            db, view.run.id, _EVENTS_SEARCHED, only=["attempt_failed"], after=floor
        )
    )
    matching = (event.details for event in reversed(attempts) if event.details["error"] in error)
    return next((details.get("traceback") for details in matching), None)


def _waiting(view: View, jobs: Sequence[Row], idle: int) -> Diagnosis:
    wait, awaited = view.run.visit.wait, waits.awaited_by(view)
    assert wait is not None
    if isinstance(awaited, AwaitSignals):
        found = _for_signals(view, awaited, [name for name in awaited.names if name not in wait.matched])
    else:
        found = _for_runs(view, awaited, wait.needed)
    if wait.timeout_at:
        found.notes.append(f"It times out at {_when(view, wait.timeout_at)}.")
    # What it waits for may have come, with nobody there to notice.
    if (stalled := _working(view, jobs, idle)) and stalled.tone == "bad":
        stalled.notes.append(f"{found.headline}.")
        return stalled
    return found


def _for_signals(view: View, awaited: AwaitSignals, remaining: list[str]) -> Diagnosis:
    names = (" and " if awaited.mode == "all" else " or ").join(f"“{name}”" for name in remaining)
    what = _GATES.get(view.step.kind, "a signal")
    found = Diagnosis("waiting", f"Waiting for {what} at step “{view.step.name}”", [f"It needs {names}."])
    if expected := following.expected_data(view):
        found.notes.append(f"The signal's data must contain {values.brief(codec.encode_trusted(expected))}.")
    return found


def _for_runs(view: View, awaited: AwaitRuns, needed: int) -> Diagnosis:
    statuses = view.query(lambda db: runs.statuses(db, awaited.ids[-_RUNS_LOOKED_AT:]))
    unfinished = [pair for pair in statuses.items() if pair[1] is not WorkflowStatus.COMPLETED]
    what = "its child" if view.run.visit.child_id else f"{max(needed, 0):,} more of {len(awaited.ids):,} runs"
    headline = f"Waiting for {what} at step “{view.step.name}”"
    return Diagnosis("waiting", headline, blockers=dict(unfinished[:_RUNS_NAMED]))


def _working(view: View, jobs: Sequence[Row], idle: int) -> Diagnosis | None:
    """From the first job that is more than a timer for later."""
    job = next((job for job in jobs if job.kind not in TIME_LIMITS or job.due_at <= view.now), None)
    if job is None:
        return None
    details = job.details
    step = details.get("step") or view.definition.step_name(view.run.step)
    is_compensation = job.kind == JobKind.UNDO and details["position"] >= 0
    noun = "The compensation of" if is_compensation else "The hook" if job.kind == JobKind.UNDO else "Step"
    subject, error = f"{noun} “{step}”", details.get("error")
    if job.status == JobStatus.RUNNING:
        if job.check_at < view.now:
            notes = [
                f"{job.worker} has not renewed its lease, which ended {span(view.now - job.check_at)} ago."
            ]
            return Diagnosis("bad", f"{subject} has lost its worker", [*notes, _relay(view)])
        return Diagnosis("busy", f"{subject} is running", [f"Attempt {job.attempt}, on {job.worker}."], error)
    if "missing_since" in details:
        missing_for = span(view.now - details["missing_since"])
        note = f"Deploy a worker that registers it. It has been missing for {missing_for}."
        return Diagnosis("bad", f"No worker has the handler “{details['handler']}”", [note])
    if job.due_at > view.now:
        if error:
            note = f"Attempt {job.attempt + 1} is due at {_when(view, job.due_at)}."
            return Diagnosis("waiting", f"{subject} failed, and will be tried again", [note], error)
        return Diagnosis("waiting", f"Sleeping at step “{step}”", [f"It wakes at {_when(view, job.due_at)}."])
    return _queued(view, job, subject, min(view.now - job.due_at, idle))


def _queued(view: View, job: Row, subject: str, waited: int) -> Diagnosis:
    if waited < _PATIENCE:
        return Diagnosis("busy", f"{subject} is queued")
    if job.status == JobStatus.PENDING:
        notes = [f"It has been due for {span(waited)}. Check the broker and the relay.", _relay(view)]
        return Diagnosis("bad", f"{subject} has not reached the broker", notes)
    queue = f"the queue “{job.queue}”" if job.queue else "the default queue"
    note = f"Nothing has happened for {span(waited)}. Check that a worker consumes {queue}, and its backlog."
    return Diagnosis("bad", f"{subject} is waiting for a worker", [note, _relay(view)])


def _relay(view: View) -> str:
    seconds = view.query(relays.seconds_since_last_beat)
    if seconds is None:
        return "No relay has been seen. Start a worker, or “queuety relay”."
    return f"A relay was last seen {span(int(seconds * SECOND))} ago."
