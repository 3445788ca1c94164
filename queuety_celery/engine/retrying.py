"""Letting a run that has failed go on."""

from ..errors import InvalidTransition
from ..failure import Doubt
from ..model import WorkflowStatus
from ..store.queries import links, snapshots
from ..store.queries.links import Link, LinkStatus
from ..store.tables.run import Phase
from . import deadline, owed
from .transaction import Change


def restart(change: Change) -> None:
    """Enter the failed step again. The visit keeps its number, and with it the idempotency keys."""
    run, visit = change.run, change.run.visit
    if visit.exit:
        visit.exit.retries_undo = True
    else:
        has_legs = visit.fan and run.undo.has_children
        legs = links.being_undone(change.db, run.id, visit.number) if has_legs else []
        for child_id in filter(None, [run.visit.child, *legs]):
            require_undo_ended(change, change.tx.lock(child_id))
        visit.phase, visit.is_retried = Phase.READY, True
        if visit.doubt is Doubt.CUT_SHORT:
            visit.late = None
    revive(change)
    change.record("retried")
    change.proceed_soon()


def revive(change: Change) -> None:
    run = change.run
    if run.compensation == "failed":
        snapshots.forget_failed_notices(change.db, run.id)  # they are about an ending that no longer holds
    run.status = WorkflowStatus.RUNNING
    run.error = run.failure = run.finished_at = run.compensation = run.undo.error = None
    run.slots.is_replaced = run.is_exported = run.undo.is_dismissed = False
    deadline.start(change)


def resume_child(link: Link, child: Change) -> bool:
    """Retry the child of a retried parent, if it has failed. False if a new child must replace it."""
    if child.run.undo.has_begun:
        links.set_status(child.tx.db, link, LinkStatus.UNDONE)
        return False
    if child.run.status is not WorkflowStatus.COMPLETED:
        links.set_status(child.tx.db, link, LinkStatus.OPEN)
    if child.run.status is WorkflowStatus.FAILED:
        restart(child)
    return True


def is_half_undone(child: Change) -> bool:
    return (child.run.undo.has_begun and child.run.compensation == "running") or owed.is_stuck(child)


def require_undo_ended(change: Change, child: Change) -> None:
    if is_half_undone(child):
        raise InvalidTransition(
            f"Cannot retry workflow {change.run.id} yet: it is failed, and the compensation of its child "
            f"{child.run.id} is {child.run.compensation}. That must complete before a new child starts."
        )
