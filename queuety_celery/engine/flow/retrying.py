"""Letting a run that has failed go on."""

from ...errors import InvalidTransition
from ...model import WorkflowStatus
from ...store.queries import legs, snapshots
from ..transaction.change import Change
from . import deadline, owed


def restart(change: Change) -> None:
    """Enter the failed step again. The activation stays, and with it the idempotency keys."""
    run, visit = change.run, change.run.visit
    if visit.leaving is None:
        failed = legs.LegStatus.FAILED
        busy = legs.not_at_rest(change.db, run.id, change.activation, failed) if run.ledger.has_legs else []
        for child_id in filter(None, [visit.child_id, *busy]):
            require_undo_ended(change, change.tx.lock(child_id))
        visit.entered = visit.failed = False
    visit.retried = True
    revive(change)
    change.record("retried")
    change.proceed_soon()


def revive(change: Change) -> None:
    run = change.run
    if run.compensation == owed.FAILED:
        snapshots.forget_failed_notices(change.db, run.id)  # they are about an ending that no longer holds
    run.status, run.error, run.finished_at = WorkflowStatus.RUNNING, None, None
    run.compensation = run.ledger.undo_error = None
    run.ledger.is_replaced = False
    deadline.start(change)


def is_half_undone(child: Change) -> bool:
    return (child.run.ledger.undoing and child.run.compensation == owed.RUNNING) or owed.is_stuck(child)


def require_undo_ended(change: Change, child: Change) -> None:
    if is_half_undone(child):
        raise InvalidTransition(
            f"Cannot retry workflow {change.run.id} yet: it is failed, and the compensation of its child "
            f"{child.run.id} is {child.run.compensation}. That must complete before a new child starts."
        )
