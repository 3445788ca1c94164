"""Undoing a run: its steps newest first, one at a time, each after its children; and then its hooks."""

from ..failure import Failure, FailureKind
from ..model import WorkflowStatus
from ..store.queries import jobs, links, snapshots
from ..store.queries.links import LinkStatus
from ..store.tables.job import FORWARD_JOBS, VISIT_JOBS, CompensationJob, FollowUpJob, HookJob, StartJob
from ..store.tables.run import Exit, Phase
from . import children, failing, owed, queueing, starting, wakeups
from .transaction import Change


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
    if must_close:
        close_visit(change)
    newest = snapshots.next_owed(change.db, run.id, hooks_only=not is_undoing)
    if not children.undo_back_to(change, newest.position if newest else 0):
        return
    if newest is None:
        _finish(change)
    else:
        owed.queue(change, newest.position, newest.step_name, newest.handler, is_hook=newest.hook is not None)


def _finish(change: Change) -> None:
    run = change.run
    errors = [*children.undo_errors(change), *snapshots.errors(change.db, run.id)]
    run.undo.error = "\n".join(dict.fromkeys(errors)) or None
    if run.undo.has_begun:
        has_run = run.undo.has_snapshots or run.undo.has_children or bool(run.visit.child)
    else:  # on_failure and on_complete do not count
        missed_deadline = run.failure is not None and run.failure.kind is FailureKind.DEADLINE_EXCEEDED
        has_run = missed_deadline and bool(change.definition.plan.on_deadline)
    run.compensation = "failed" if run.undo.error else "completed" if has_run else None
    if run.family.ancestors:
        wakeups.notify(change)


def close_visit(change: Change) -> None:
    """Record what the current step is owed. None of its own jobs may be in flight."""
    output = None
    if child_id := change.run.child_id:
        child = change.tx.lock(child_id)
        if child.run.status is WorkflowStatus.COMPLETED:
            output = children.changes_of(change, child).texts()
            children.leave_behind(change)
    owed.unfinished_step(change, output)
    change.run.visit.phase = Phase.CLOSED


def close_to_leave(change: Change, way_out: Exit) -> bool:
    """Whether the work of a step that is being left has stopped, and its children are undone.

    If one of them cannot be undone, the run fails.
    """
    run, visit = change.run, change.run.visit
    if way_out.retries_undo:
        way_out.retries_undo = False
        _reopen_children(change)
    children.stop(change)
    if jobs.of_visit(change.db, run.id, visit.number, VISIT_JOBS):
        return False
    if visit.phase is not Phase.CLOSED:
        close_visit(change)
    if not children.undo_back_to(change, visit.number):
        return False
    if errors := children.undo_errors(change, visit.number):
        message = f"step {change.step.name!r} could not be undone to leave it. {errors[0]}"
        failing.fail_run(change, Failure(FailureKind.COMPENSATION_FAILED, message))
    return not errors


def reopen(change: Change) -> None:
    """Repeat the compensations and hooks that have failed, in the run and below it."""
    change.run.undo.error, change.run.compensation = None, "running"
    if change.tx.borrowed:
        queueing.follow_up(change, retries_compensation=True)
    else:
        snapshots.reopen_failed(change.db, change.run.id)
        _reopen_children(change)


def _reopen_children(change: Change) -> None:
    for link in links.having(change.db, change.run.id, LinkStatus.STUCK):
        child = change.tx.lock(link.target_id)
        if child.run.compensation == "failed":
            child.record("compensation_retried")
            reopen(child)
        children.note_undoing(link, child)


def why_final(change: Change) -> str:
    """What has become of a run that has begun undoing, in words that follow "it is failed and"."""
    run = change.run
    if run.compensation == "running":
        return "its compensation has begun"
    if run.compensation == "failed":
        return "its compensation has failed, which retry_compensation repeats"
    if run.undo.has_children or snapshots.has_step(change.db, run.id):
        return "its steps are compensated"
    cause = "a cancel" if run.status is WorkflowStatus.CANCELLED else "compensate_on_failure()"
    return f"{cause} makes that final, although it had no step of its own to undo"
