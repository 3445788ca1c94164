"""``must_complete_within``. A timer prompts the check; so does every move, in case the timer is late."""

from ..failure import Failure, FailureKind
from ..store.tables.job import DeadlineJob
from ..store.tables.run import Run
from ..values.clock import micros
from . import failing, owed, queueing
from .transaction import Change


def start(change: Change, since: int | None = None) -> None:
    if seconds := change.definition.plan.deadline_seconds:
        due_at = change.run.deadline_at = (since or change.now) + micros(seconds)
        queueing.add_time_limit(change, DeadlineJob(id=f"deadline.{due_at}", label="deadline"), due_at)


def has_passed(run: Run, now: int) -> bool:
    """That of an exported run waits for a resume, or it could undo what the run's copy relies on."""
    return run.deadline_at is not None and now >= run.deadline_at and run.live and not run.is_exported


def enforce(change: Change) -> None:
    if change.tx.borrowed or not has_passed(change.run, change.now):
        return
    plan = change.definition.plan
    message = f"the run passed its deadline, must_complete_within({plan.deadline_seconds:g} s)."
    failing.fail_run(change, Failure(FailureKind.DEADLINE_EXCEEDED, message))
    if plan.on_deadline:
        # At once: whoever it alerts should not wait for the very step that is hanging.
        owed.hook(change, "on_deadline", plan.on_deadline, at_once=True)
