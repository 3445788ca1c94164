"""``must_complete_within``. A timer prompts the check; so does every move, in case the timer is late."""

from dataclasses import replace

from ...steps.outcomes import Fail
from ...store.tables.job_details import DeadlineDetails
from ...store.tables.records import JobStatus, Run
from ...values.clock import micros
from ..transaction.change import Change
from . import failure, owed


def start(change: Change, since: int | None = None) -> None:
    if seconds := change.definition.plan.deadline_seconds:
        due_at = change.run.ledger.deadline_at = (since or change.now) + micros(seconds)
        details = DeadlineDetails(activation=change.activation, label=change.label("deadline"))
        job = change.new_job(f"deadline.{due_at}", details)
        change.hold(replace(job, due_at=due_at), JobStatus.PENDING, due_at)


def has_passed(run: Run, now: int) -> bool:
    return run.ledger.deadline_at is not None and now >= run.ledger.deadline_at and run.live


def enforce(change: Change) -> None:
    if change.tx.borrowed or not has_passed(change.run, change.now):
        return
    plan = change.definition.plan
    error = (
        f"DeadlineExceeded: the run passed its deadline, must_complete_within({plan.deadline_seconds:g} s)."
    )
    failure.fail(change, Fail(error), by_step=False)
    if plan.on_deadline:
        # At once: whoever it alerts should not wait for the very step that is hanging.
        owed.hook(change, "on_deadline", plan.on_deadline, at_once=True)
