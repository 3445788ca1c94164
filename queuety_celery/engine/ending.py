"""The one place where a run becomes completed, failed or cancelled."""

from functools import partial

import msgspec

from .. import log_context
from ..failure import Failure
from ..model import WorkflowStatus
from ..privacy import Privacy
from ..store.queries import jobs, signals
from ..store.tables.job import FORWARD_JOBS, TIME_LIMITS, DeadlineJob, StartJob
from . import owed, queueing, wakeups
from .transaction import Change

log = log_context.get_logger(__name__)


def complete(change: Change) -> None:
    _end(change, WorkflowStatus.COMPLETED)
    if handler := change.definition.plan.on_complete:
        owed.hook(change, "on_complete", handler, at_once=True)


def fail(change: Change, failure: Failure, where: str) -> None:
    """``where`` ends the run's error.

    A failure without ``undo`` lies in the deployed code and not in the run's business. So the run's steps
    stay as they are, and an operator retries or cancels it.
    """
    run, plan, error = change.run, change.definition.plan, f"{failure}{where}"
    step_name = change.definition.step_names[run.step]
    run.failure = msgspec.structs.replace(failure, step=step_name)
    _end(change, WorkflowStatus.FAILED, error)
    message = "Workflow %s (%s) failed at step %r. %s"
    change.log_error(
        step_name,
        message,
        run.id,
        plan.name,
        change.definition.title_of(step_name),
        change.privacy().for_log(error),
        report=not failure.is_passed_on,
    )
    undoes = plan.compensate_on_failure and failure.undo
    if handler := plan.on_failure or (None if run.family.is_leg else change.context.settings.failure_handler):
        owed.hook(change, "on_failure", handler, at_once=not undoes)
    if plan.link_error:
        owed.hook(change, "link_error", plan.link_error, at_once=not undoes)
    if undoes:
        _begin_undoing(change)


def cancel(change: Change) -> None:
    # First, so that the parent of a leg is not told before the leg has been undone.
    _begin_undoing(change)
    _end(change, WorkflowStatus.CANCELLED)
    if handler := change.definition.plan.on_cancel:
        owed.hook(change, "on_cancel", handler, at_once=False)


def retire(change: Change) -> None:
    """Stop a run whose copy goes on in its place, and undoes its steps if anything does."""
    _end(change, WorkflowStatus.CANCELLED)


def _begin_undoing(change: Change) -> None:
    """From here on the run cannot be retried. ``compensation.proceed`` does the work."""
    run = change.run
    run.undo.has_begun = True
    # A parent's compensation must wait even for a step that has nothing to undo.
    if owed.may_owe(change) or run.family.ancestors:
        run.compensation = "running"


def _end(change: Change, status: WorkflowStatus, error: str | None = None) -> None:
    run = change.run
    run.status, run.error, run.finished_at = status, error or run.error, change.clock.now()
    run.start.job_id = None
    if run.undo.has_children:
        run.compensation = "running"  # until it is known that none of them is being undone
    if run.undo.has_children or run.visit.child:
        change.proceed_soon()  # their news may have been left unread for a signal's handler
    change.record(status.value, error=error)
    if change.tx.borrowed:
        queueing.follow_up(change)
    else:
        clean_up(change)


def clean_up(change: Change) -> None:
    """Drop what a run that has ended no longer needs, and wake those that wait for it. Safe to repeat."""
    run = change.run
    if run.status is not WorkflowStatus.COMPLETED:
        queueing.drop(change, *FORWARD_JOBS, *TIME_LIMITS, StartJob)
    elif run.deadline_at:
        jobs.delete_unclaimed(change.db, run.id, (DeadlineJob,))
    if run.visit.wait and not run.visit.wait.for_signals:
        wakeups.stop_awaiting(change)
    if run.may_have_signals:
        _warn_of_unconsumed_signals(change)
    wakeups.notify(change)


def _warn_of_unconsumed_signals(change: Change) -> None:
    run = change.run
    if names := signals.unconsumed_names(change.db, run.id):
        message = "Workflow %s (%s) has ended, and nothing took its signal %s. Settle what that reports."
        shown = ", ".join(dict.fromkeys(map(Privacy(change.context.settings).name_for_log, names)))
        facts = (run.id, change.definition.plan.name, shown)
        change.tx.after_commit.append(partial(log.warning, message, *facts, extra=log_context.about(run.id)))
