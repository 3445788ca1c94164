"""What a run owes: compensations and hooks, each with a snapshot of the state that it will get.

A step's snapshot is numbered by its activation and a hook's below zero, so that one descending order
covers both.
"""

from ...model import COMPENSATION_STATES, WorkflowStatus
from ...store.queries import snapshots
from ...store.tables.job_details import UndoDetails
from ...values.state import Entries
from ..transaction.change import Change
from . import ending

RUNNING, COMPLETED, FAILED = COMPENSATION_STATES
_IN_CHILD = "In the child workflow"


def snapshot(change: Change, entries: Entries) -> None:
    """Owe the current step's compensation, with this state."""
    step = change.step
    assert step.compensation is not None
    change.run.ledger.has_snapshots = True
    change.store_snapshot(change.activation, step.name, step.compensation, change.pack(entries))


def hook(change: Change, name: str, handler: str, *, at_once: bool) -> None:
    """For the run's last event, which ended it. Unless ``at_once``, it comes after the compensations."""
    # A deadline can owe two hooks for one event. The event before an ending is never one itself.
    position = -change.run.ledger.events + (name == "on_failure")
    change.store_snapshot(position, name, handler, change.pack(change.run.entries))
    change.run.compensation = RUNNING
    change.run.ledger.has_snapshots |= name in ("on_cancel", "on_deadline")
    if at_once:
        start(change, position, name, handler)


def failure_event(position: int) -> int:
    """The number of the event for which the ``on_failure`` at this position is owed."""
    return 1 - position


def start(change: Change, position: int, name: str, handler: str) -> None:
    label = change.label(name if position < 0 else f"{name}.compensate")
    details = UndoDetails(
        activation=change.activation, label=label, step=name, handler=handler, position=position
    )
    change.enqueue(change.new_job(f"undo.{position}", details))


def cancel(change: Change) -> None:
    ending.end(change, WorkflowStatus.CANCELLED)
    if handler := change.definition.plan.on_cancel:
        hook(change, "on_cancel", handler, at_once=False)
    begin_undoing(change)


def begin_undoing(change: Change) -> None:
    """From here on the run cannot be retried. ``compensate.proceed`` does the work."""
    run = change.run
    run.ledger.undoing = True
    # A parent's compensation must wait even for a step that has nothing to undo.
    if may_owe(change) or run.ledger.ancestors:
        run.compensation = RUNNING


def is_stuck(child: Change) -> bool:
    """Whether undoing it has failed. A failure of ``on_failure`` or ``on_complete`` does not count."""
    run = child.run
    if not run.ledger.undoing or run.compensation != FAILED:
        return False
    return (run.ledger.undo_error or "").startswith(_IN_CHILD) or snapshots.has_failed_undo(child.db, run.id)


def error_in_child(child_id: int, error: str | None) -> str:
    return f"{_IN_CHILD} {child_id}: {error}"


def in_undoable_step(change: Change) -> bool:
    return not change.past_last_step and change.step.compensation is not None


def may_owe(change: Change) -> bool:
    ledger = change.run.ledger
    return (
        ledger.has_snapshots
        or ledger.has_legs
        or in_undoable_step(change)
        or ledger.visit.child_id is not None
    )


def for_current_step(change: Change, output: Entries | None = None) -> None:
    """The run leaves its step without completing it. What the step did all the same must stay undoable."""
    visit = change.run.visit
    if not in_undoable_step(change):
        return
    if output is None and visit.late and not visit.late["timed_out"]:
        output = visit.late["output"]
    only_join_is_left = visit.fan is not None and visit.fan.has_settled() and not visit.failed
    if output is None and (only_join_is_left or (change.step.partial and visit.started)):
        output = change.step.output_so_far(change)
        if visit.leaving and visit.leaving["kind"] == "step_skipped":
            output = {**output, **visit.leaving["output"]}
    if output is not None:
        snapshot(change, change.state.merged(output).entries)
