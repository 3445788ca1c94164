"""What users and operators do to a run."""

from ..engine import advance, compensation, ending, queueing, retrying
from ..engine.transaction import Change
from ..errors import InvalidTransition
from ..model import WorkflowStatus, require_status
from ..store.queries import runs


def pause(change: Change) -> None:
    """Queued jobs stay queued: a worker that claims one parks it."""
    require_status("pause", change.run.id, change.run.status)
    change.run.status = WorkflowStatus.PAUSED
    change.record("paused")


def resume(change: Change) -> None:
    require_status("resume", change.run.id, change.run.status)
    change.run.status, change.run.is_exported = WorkflowStatus.RUNNING, False
    change.record("resumed")
    if change.tx.borrowed:
        queueing.follow_up(change)
    else:
        queueing.release_parked(change)
    advance.proceed(change)


def retry(change: Change) -> None:
    require_status("retry", change.run.id, change.run.status)
    require_retriable(change, "retry")
    retrying.restart(change)


def require_retriable(change: Change, verb: str) -> None:
    """Refuse a failed run that may not go on by itself."""
    run = change.run
    if run.undo.has_begun:
        raise InvalidTransition(
            f"Cannot {verb} workflow {run.id}: it is failed and {compensation.why_final(change)}. "
            "Dispatch a new run."
        )
    if run.family.is_leg:
        raise InvalidTransition(
            f"Cannot {verb} workflow {run.id}: it is a failed leg. "
            f"Retry its parent {run.family.ancestors[-1]}, which retries its failed legs."
        )
    # The parent needs no lock: it leaves a child under the child's.
    for parent in runs.without_state(change.db, run.family.ancestors[-1:], lock=change.tx.borrowed).values():
        if parent.visit.child != run.id:
            raise InvalidTransition(
                f"Cannot {verb} workflow {run.id}: it is failed, and its parent {parent.id} has been rewound "
                "and no longer waits for it, so its work could happen twice. Cancel it instead."
            )


def cancel(change: Change) -> None:
    require_status("cancel", change.run.id, change.run.status)
    ending.cancel(change)


def retry_compensation(change: Change, *, held: bool = False) -> None:
    run = change.run
    if run.compensation != "failed":
        raise InvalidTransition(
            f"Cannot retry the compensation of workflow {run.id}: it is {run.status}, "
            f"and its compensation is {run.compensation or 'not started'}, not failed."
        )
    change.record("compensation_retried", note="held ones too" if held else None)
    compensation.reopen(change, held=held)
