"""Undoing a run: its snapshots newest first, one job at a time, and then its hooks.

A step's snapshot is numbered by its activation and a hook's below zero, so that one descending order
covers both.
"""

from ...model import COMPENSATION_STATES, WorkflowStatus
from ...store.queries import jobs, snapshots, watches
from ...store.tables.job_details import STEP_JOBS, JobKind, UndoDetails
from ...values.state import Entries
from ..transaction.change import Change
from . import ending, wakeups

RUNNING, COMPLETED, FAILED = COMPENSATION_STATES


def snapshot(change: Change, entries: Entries) -> None:
    """Owe the current step's compensation, with this state."""
    step = change.step
    assert step.compensation is not None
    _store(change, change.run.ledger.activation, step.name, step.compensation, entries)


def owe_hook(change: Change, name: str, handler: str) -> int:
    position = -change.run.ledger.events
    _store(change, position, name, handler, change.run.entries)
    change.run.compensation = RUNNING
    return position


def _store(change: Change, position: int, name: str, handler: str, entries: Entries) -> None:
    change.run.ledger.has_snapshots = True
    change.store_snapshot(position, name, handler, change.pack(entries))


def cancel(change: Change) -> None:
    ending.end(change, WorkflowStatus.CANCELLED)
    if hook := change.definition.plan.on_cancel:
        owe_hook(change, "on_cancel", hook)
    begin(change)


def begin(change: Change) -> None:
    """From here on the run cannot be retried. ``proceed`` does the work."""
    run = change.run
    run.ledger.undoing = True
    # A parent's compensation must wait even for a step that has nothing to undo.
    if may_owe(change) or run.ledger.ancestors:
        run.compensation = RUNNING


def why_final(change: Change) -> str:
    """What has really become of a run since ``begin``, to follow "it is failed and"."""
    run = change.run
    if run.compensation == RUNNING:
        return "its compensation has begun"
    if run.compensation == FAILED:
        return "its compensation has failed, which retry_compensation repeats"
    if snapshots.has_step(change.db, run.id):
        return "its steps are compensated"
    cause = "a cancel" if run.status is WorkflowStatus.CANCELLED else "compensate_on_failure()"
    return f"{cause} makes that final, although it had no step of its own to undo"


def in_undoable_step(change: Change) -> bool:
    return not change.past_last_step and change.step.compensation is not None


def may_owe(change: Change) -> bool:
    return (
        change.run.ledger.has_snapshots or in_undoable_step(change) or change.run.visit.child_id is not None
    )


def proceed(change: Change) -> None:
    """Queue the next compensation or hook if its turn has come, or mark the end. Safe to call at any time."""
    run, ledger = change.run, change.run.ledger
    if run.compensation != RUNNING:
        return
    in_the_way = (JobKind.UNDO, JobKind.FOLLOW_UP, *(STEP_JOBS if ledger.undoing else ()))
    if jobs.ids(change.db, run.id, in_the_way, limit=1):
        return
    if ledger.undoing and not run.visit.closed and not _close_current_step(change):
        return
    child = _child_to_undo(change)
    if child and child.run.compensation == RUNNING:
        return
    owed = snapshots.newest_stored(change.db, run.id, below=None if ledger.undoing else 0)
    if owed is not None:
        start(change, *owed)
        return
    errors = snapshots.failures(change.db, run.id)
    if child and child.run.compensation == FAILED:
        errors.insert(0, f"In the child workflow {child.run.id}: {child.run.ledger.undo_error}")
    elif child:
        watches.delete(change.db, run.id)
    ledger.undo_error = "\n".join(errors) or None
    run.compensation = (
        FAILED if ledger.undo_error else COMPLETED if ledger.has_snapshots or run.visit.child_id else None
    )
    if ledger.ancestors:
        wakeups.notify(change)


def start(change: Change, position: int, name: str, handler: str) -> None:
    label = change.label(name if position < 0 else f"{name}.compensate")
    details = UndoDetails(
        activation=change.activation, label=label, step=name, handler=handler, position=position
    )
    change.enqueue(change.new_job(f"undo.{position}", details))


def _child_to_undo(change: Change) -> Change | None:
    child_id = change.run.visit.child_id
    return change.tx.lock(child_id) if child_id is not None and change.run.ledger.undoing else None


def _close_current_step(change: Change) -> bool:
    """Nothing is in flight any more, so it is known how far the step got. False while its child unwinds."""
    visit = change.run.visit
    output = None
    if child := _child_to_undo(change):
        if child.run.status is WorkflowStatus.COMPLETED:
            output = child.state.texts()
        elif child.run.status is not WorkflowStatus.CANCELLED:
            cancel(child)
            proceed(child)
        if child.run.compensation == RUNNING:
            return False
    visit.closed = True
    owe_for_current_step(change, output)
    return True


def owe_for_current_step(change: Change, output: Entries | None = None) -> None:
    """The run leaves its step without completing it. What the step did all the same must stay undoable."""
    visit = change.run.visit
    if not in_undoable_step(change):
        return
    if output is None and visit.late and not visit.late["timed_out"]:
        output = visit.late["output"]
    only_join_is_left = visit.fan is not None and visit.fan.has_settled() and not visit.failed
    if output is None and (only_join_is_left or (change.step.partial and visit.started)):
        output = change.step.output_so_far(change)
    if output is not None:
        snapshot(change, change.state.merged(output).entries)


def reopen(change: Change) -> None:
    change.run.ledger.undo_error = None
    change.run.compensation = RUNNING
    if change.tx.borrowed:
        change.follow_up(retries_compensation=True)
        return
    snapshots.reopen_failed(change.db, change.run.id)
    if (child := _child_to_undo(change)) and child.run.compensation == FAILED:
        child.record("compensation_retried")
        reopen(child)
