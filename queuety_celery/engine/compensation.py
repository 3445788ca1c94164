"""Undoing a run: its steps newest first, one at a time, each after its children; and then its hooks."""

from ..failure import IN_DOUBT, Doubt, Failure, FailureKind
from ..model import WorkflowStatus
from ..store.db.columns import member
from ..store.queries import jobs, links, snapshots
from ..store.queries.links import LinkStatus
from ..store.queries.snapshots import SnapshotStatus
from ..store.tables.job import FORWARD_JOBS, VISIT_JOBS, CompensationJob, FollowUpJob, HookJob, StartJob
from ..store.tables.run import Exit, Phase
from . import children, failing, owed, queueing, starting, strays, wakeups
from .transaction import Change

_MOST_NAMED = 10


def proceed(change: Change) -> None:
    """Queue the next compensation or hook if its turn has come, or mark the end. Safe to repeat."""
    run, is_undoing = change.run, change.run.undo.has_begun
    must_close = is_undoing and run.visit.phase is not Phase.CLOSED
    if must_close:
        children.stop(change)
    going_forward = (*FORWARD_JOBS, StartJob) if is_undoing else ()
    if jobs.any_of(change.db, run.id, (CompensationJob, HookJob, FollowUpJob, *going_forward)):
        return
    if starting.lacks_slots_to_undo(change):
        starting.request(change)
        return
    if must_close and not _close_once_stopped(change):
        return
    while True:
        newest = snapshots.next_owed(change.db, run.id, hooks_only=not is_undoing)
        if not children.undo_back_to(change, newest.position if newest else 0):
            return
        if newest is None:
            finish(change)
            return
        if newest.doubt is None:
            owed.queue(
                change, newest.position, newest.step_name, newest.handler, is_hook=newest.hook is not None
            )
            return
        _hold(change, newest.position, newest.step_name, newest.handler, member(Doubt, newest.doubt))


def _hold(change: Change, position: int, step: str, handler: str, doubt: Doubt) -> None:
    declare = (
        ""
        if doubt.defeats_partial
        else " To decide this in the code, give compensate_with partial=True or False."
    )
    title = change.definition.title_of(step)
    error = (
        f"{IN_DOUBT}step {title!r} {doubt.words}, so it may have had its effect, and its compensation "
        f"({handler}) is held. Run it with retry_compensation(held=True), or settle it by hand and call "
        f"dismiss_compensation.{declare}"
    )
    _leave_to_operator(change, position, step, SnapshotStatus.HELD, error)


def succeeded(change: Change, job: CompensationJob) -> None:
    if not (missed := strays.missed_by(change, job.snapshot)):
        snapshots.settle(change.db, job.run_id, job.snapshot, SnapshotStatus.DONE)
        return
    more = f" and {len(missed) - _MOST_NAMED:,} more" if len(missed) > _MOST_NAMED else ""
    title = change.definition.title_of(job.step)
    error = (
        f"{IN_DOUBT}the compensation of step {title!r} ({job.handler}) has run, and may have missed the "
        f"branches with the index {', '.join(map(str, missed[:_MOST_NAMED]))}{more}, which are in doubt or "
        "ended late. Settle them by hand, and call dismiss_compensation. If the compensation deals with the "
        "aggregate's in_doubt, give compensate_with partial=True."
    )
    _leave_to_operator(change, job.snapshot, str(job.step), SnapshotStatus.UNSURE, error)


def _leave_to_operator(change: Change, position: int, step: str, status: SnapshotStatus, error: str) -> None:
    run, definition = change.run, change.definition
    snapshots.settle(change.db, run.id, position, status, error)
    change.record(
        "compensation_failed", step_name=step, step_index=definition.index_of.get(step), error=error
    )
    change.log_error(step, "Workflow %s (%s): %s", run.id, definition.plan.name, error)


def finish(change: Change) -> None:
    """Nothing more will run by itself, so say whether anything is left for a person."""
    run, below = change.run, children.undo_errors(change)
    errors = dict.fromkeys([*below, *(row.error for row in snapshots.unsettled(change.db, run.id))])
    run.undo.error = "\n".join(sorted(errors, key=lambda error: not error.startswith(IN_DOUBT))) or None
    for error in below:
        if error.startswith(IN_DOUBT):
            change.log_error(
                None,
                "Workflow %s (%s): %s",
                run.id,
                change.definition.plan.name,
                change.privacy().for_log(error),
                report=False,
            )
    run.compensation = "failed" if run.undo.error else "completed" if _has_completed(change) else None
    if run.family.ancestors:
        wakeups.notify(change)


def _has_completed(change: Change) -> bool:
    """Whether there was anything to undo, and nothing is owed. A notice of the ending undoes nothing."""
    run, undo = change.run, change.run.undo
    if undo.has_begun:
        return undo.has_snapshots or undo.has_children or undo.is_dismissed or bool(run.visit.child)
    missed_deadline = run.failure is not None and run.failure.kind is FailureKind.DEADLINE_EXCEEDED
    has_run = undo.is_dismissed or (missed_deadline and bool(change.definition.plan.on_deadline))
    return has_run and not (run.failed_not_undone and owed.anything(change))


def _close_once_stopped(change: Change) -> bool:
    """Only when the step's children have stopped is it known whether they leave it in doubt."""
    child_id = change.run.visit.child
    has_completed = child_id and change.tx.lock(child_id).run.status is WorkflowStatus.COMPLETED
    if is_known := bool(has_completed) or children.undo_back_to(change, change.run.visit.number):
        close_visit(change)
    return is_known


def close_visit(change: Change) -> None:
    """Record what the current step is owed. None of its own jobs may be in flight."""
    outcome = None
    if child_id := change.run.visit.child:
        child = change.tx.lock(child_id)
        if child.run.status is WorkflowStatus.COMPLETED:
            outcome = children.outcome_of(change, child)
            children.leave_behind(change)
    owed.unfinished_step(change, outcome)
    change.run.visit.phase = Phase.CLOSED


def close_to_leave(change: Change, way_out: Exit) -> bool:
    """Whether the work of a step that is being left has stopped, and its children are undone.

    If one of them cannot be undone, the run fails.
    """
    run, visit = change.run, change.run.visit
    if way_out.retries_undo:
        way_out.retries_undo = False
        _reopen_children(change, held=False)
    children.stop(change)
    if jobs.of_visit(change.db, run.id, visit.number, VISIT_JOBS):
        return False
    if visit.phase is not Phase.CLOSED and not _close_once_stopped(change):
        return False
    if not children.undo_back_to(change, visit.number):
        return False
    if errors := children.undo_errors(change, visit.number):
        message = f"step {change.step.title!r} could not be undone to leave it. {errors[0]}"
        failing.fail_run(change, Failure(FailureKind.COMPENSATION_FAILED, message))
    return not errors


def reopen(change: Change, *, held: bool) -> None:
    """Repeat the compensations and hooks that failed, in the run and below it, and run those ``held``."""
    change.run.undo.error, change.run.compensation = None, "running"
    if change.tx.borrowed:
        queueing.follow_up(change, retries_compensation=True, runs_held=held)
    else:
        snapshots.reopen(change.db, change.run.id, held=held)
        _reopen_children(change, held=held)


def _reopen_children(change: Change, *, held: bool) -> None:
    for link in links.having(change.db, change.run.id, LinkStatus.STUCK):
        child = change.tx.lock(link.target_id)
        if child.run.compensation == "failed":
            child.record("compensation_retried")
            reopen(child, held=held)
        children.note_undoing(change, link, child)


def why_final(change: Change) -> str:
    """What has become of a run that has begun undoing, in words that follow "it is failed and"."""
    run = change.run
    if run.compensation == "running":
        return "its compensation has begun"
    if run.undo.is_in_doubt:
        return "its compensation is held, because a step is in doubt"
    if run.compensation == "failed":
        return "its compensation has failed, which retry_compensation repeats"
    if run.undo.is_dismissed:
        return "its compensations were dismissed"
    if run.undo.has_children or snapshots.has_step(change.db, run.id):
        return "its steps are compensated"
    cause = "a cancel" if run.status is WorkflowStatus.CANCELLED else "compensate_on_failure()"
    return f"{cause} makes that final, although it had no step of its own to undo"
