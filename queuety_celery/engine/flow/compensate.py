"""Undoing a run: its steps newest first, one at a time, each after its legs; and then its hooks."""

from ...model import WorkflowStatus
from ...store.queries import jobs, snapshots, watches
from ...store.tables.job_details import STEP_JOBS, JobKind
from ..transaction.change import Change
from . import children, legs, owed, starting, wakeups
from .owed import COMPLETED, FAILED, RUNNING


def why_final(change: Change) -> str:
    """What has really become of a run that has begun undoing, to follow "it is failed and"."""
    run = change.run
    if run.compensation == RUNNING:
        return "its compensation has begun"
    if run.compensation == FAILED:
        return "its compensation has failed, which retry_compensation repeats"
    if run.ledger.has_legs or snapshots.has_step(change.db, run.id):
        return "its steps are compensated"
    cause = "a cancel" if run.status is WorkflowStatus.CANCELLED else "compensate_on_failure()"
    return f"{cause} makes that final, although it had no step of its own to undo"


def proceed(change: Change) -> None:
    """Queue the next compensation or hook if its turn has come, or mark the end. Safe to call at any time."""
    run, ledger = change.run, change.run.ledger
    if run.compensation != RUNNING:
        return
    if ledger.undoing and not run.visit.closed:
        legs.stop(change, change.activation)
    in_the_way = (JobKind.UNDO, JobKind.FOLLOW_UP, *((*STEP_JOBS, JobKind.START) if ledger.undoing else ()))
    if jobs.ids(change.db, run.id, in_the_way, limit=1):
        return
    if starting.lacks_slots_to_undo(change):
        starting.request(change)
        return
    if ledger.undoing and not run.visit.closed:
        if not close_current_step(change):
            return
        run.visit.closed = True
    child = _child_to_undo(change)
    if child and child.run.compensation == RUNNING:
        return
    newest = snapshots.newest_stored(change.db, run.id, below=None if ledger.undoing else 0)
    if not legs.undo_since(change, newest.position if newest else 0):
        return
    if newest is not None:
        owed.start(change, *newest)
    else:
        _finish(change, child)


def _finish(change: Change, child: Change | None) -> None:
    run, ledger = change.run, change.run.ledger
    errors = [*legs.undo_errors(change), *snapshots.failures(change.db, run.id)]
    if child and owed.is_stuck(child):
        errors.insert(0, owed.error_in_child(child.run.id, child.run.ledger.undo_error))
    elif child:
        watches.delete(change.db, run.id)
    ledger.undo_error = "\n".join(dict.fromkeys(errors)) or None
    if ledger.undoing:
        has_run = bool(ledger.has_snapshots or ledger.has_legs or run.visit.child_id)
    else:  # on_failure and on_complete do not count
        has_run = bool(change.definition.plan.on_deadline) and (run.error or "").startswith(
            "DeadlineExceeded"
        )
    run.compensation = FAILED if ledger.undo_error else COMPLETED if has_run else None
    if ledger.ancestors:
        wakeups.notify(change)


def _child_to_undo(change: Change) -> Change | None:
    child_id = change.run.visit.child_id
    return change.tx.lock(child_id) if child_id is not None and change.run.ledger.undoing else None


def close_current_step(change: Change) -> bool:
    """Nothing is in flight any more, so it is known how far the step got. False while its child unwinds."""
    child_id, output = change.run.visit.child_id, None
    if child_id is not None:
        child = change.tx.lock(child_id)
        if child.run.status is WorkflowStatus.COMPLETED:
            output = children.changes(change, child.run.id, child.state).texts()
            legs.keep_child(change)
        else:
            if child.run.status is not WorkflowStatus.CANCELLED:
                owed.cancel(child)
                proceed(child)
            if child.run.compensation == RUNNING:
                return False
    owed.for_current_step(change, output)
    return True


def reopen(change: Change) -> None:
    change.run.ledger.undo_error = None
    change.run.compensation = RUNNING
    if change.tx.borrowed:
        change.follow_up(retries_compensation=True)
        return
    snapshots.reopen_failed(change.db, change.run.id)
    reopen_below(change)


def reopen_below(change: Change) -> None:
    """Repeat what failed in undoing the run's legs and the child of its step."""
    visit = change.run.visit
    if visit.child_id is not None and (change.run.ledger.undoing or visit.leaving):
        _reopen_if_failed(change.tx.lock(visit.child_id))
    for leg in legs.stuck(change):
        _reopen_if_failed(leg)
        legs.note_undoing(change, leg)


def _reopen_if_failed(child: Change) -> None:
    if child.run.compensation == FAILED:
        child.record("compensation_retried")
        reopen(child)
