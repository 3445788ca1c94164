"""``Sleep``: a job that is due later completes the step."""

from ...steps.outcomes import Sleep
from ...store.queries import jobs
from ...store.tables.job import DelayJob
from .. import queueing
from ..transaction import Change

_NEVER = 2**57


def start(change: Change, outcome: Sleep) -> None:
    run, visit, name = change.run, change.run.visit, change.step.name
    visit.has_started = True
    visit.due_at = outcome.until if outcome.follows_state else visit.due_at or outcome.until
    # A job that is still running finds the new time when it is recorded.
    if not (visit.is_retried and jobs.of_visit(change.db, run.id, visit.number, (DelayJob,))):
        job = DelayJob(id=str(visit.number), label=change.step.title, step=name)
        queueing.add(change, job, max(visit.due_at, 0))


def refresh(change: Change) -> None:
    """The state has changed. If that moves the delay's end, or makes it invalid, enter the step again."""
    visit, again = change.run.visit, change.step.enter(change)
    if not isinstance(again, Sleep) or (again.follows_state and again.until != visit.due_at):
        queueing.drop(change, DelayJob)
        visit.enter_again()
        visit.is_retried, visit.due_at = True, again.until if isinstance(again, Sleep) else _NEVER
