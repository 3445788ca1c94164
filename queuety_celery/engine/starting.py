"""A run that cannot start yet gets a start job, which waits for its debounce and its limits.

The run takes over that job's slots, and keeps them to its end. A run that has given its slots up waits for
them again before it goes on, or is undone.
"""

from ..failure import Failure, FailureKind
from ..store.queries import jobs
from ..store.tables.job import FORWARD_JOBS, PAUSED_JOBS, CompensationJob, HookJob, ReminderJob, StartJob
from ..store.tables.run import Run
from ..values.state import State
from . import children, ending, failing, limits, owed, queueing, wakeups
from .transaction import Change
from .view import View


def request(change: Change, *, replaces: bool = False) -> None:
    """Queue the start job. Only a dispatch ``replaces`` other runs; a retry, fork or replay waits."""
    run, job = change.run, StartJob(id=queueing.random_id(StartJob), label="start")
    if run.start.at is None:
        if problem := limits.problem_with(change, job):
            failing.fail_run(change, problem)
            return
        if replaces and not change.tx.borrowed:
            _replace(change)
            replaces = False
    if run.live or lacks_slots_to_undo(change):
        run.start.job_id, job.replaces = job.id, replaces
        queueing.add(change, job, run.start.at or 0)


def lacks_slots_to_undo(change: Change) -> bool:
    run = change.run
    has_freed_slots = bool(run.slots.allowances) and run.slots.ticket is None
    return run.undo.has_begun and has_freed_slots and owed.may_owe(change)


def finish(change: Change, job: StartJob) -> bool:
    """The start job has had its turn. True if the run may go forward."""
    run = change.run
    if run.start.at is not None and run.start.at <= change.now:
        run.start.at = None
    if job.ticket:
        limits.keep_for_run(change, job.ticket)
    if change.waits_to_start:
        request(change, replaces=job.replaces)
        return False
    run.start.job_id = None
    if run.live:
        change.record("started")
    return run.live


def record_skip(change: Change, key: str | None) -> None:
    """A dispatch has given way to this run under ``when_full="skip"``."""
    change.record("dispatch_skipped", step_index=None, step_name=None, note=key and f"with the key {key}")


def problem_with_new_keys(view: View, state: State) -> Failure | None:
    """Why a signal or an operator may not give the run this state, if its slots would have to move for it."""
    if (name := limits.changed_by(view, state)) is None:
        return None
    visit = view.run.visit
    if visit.child or (visit.fan and (visit.fan.has_legs or view.fan_step.legs())) or owed.anything(view):
        message = (
            f"the change would give the run another key of the limit {name!r}, and it has children or steps "
            "to undo under its present one. Cancel the run, and dispatch a new one."
        )
        return Failure(FailureKind.INVALID_STATE, message, undo=False)
    return None


def change_state(change: Change, state: State) -> None:
    """Give the run a state that no step made. With another key of a limit, it waits for that key's slot."""
    slots, must_move = change.run.slots, limits.changed_by(change, state)
    change.run.entries = state.entries
    if must_move:
        if slots.ticket:
            limits.release(change.tx, change.run.id, slots.ticket)
        slots.ticket, slots.allowances = None, {}
        queueing.queue_again(change, PAUSED_JOBS)
        change.proceed_soon()


def ask_for_lost_slots(change: Change) -> None:
    """The run can be read again, and its slots have been given to others meanwhile."""
    change.run.has_lost_slots = False
    queueing.queue_again(change, (*PAUSED_JOBS, CompensationJob, HookJob))
    change.proceed_soon()


def free_slots_if_over(change: Change) -> None:
    """A run frees its slots once nothing of it, or of any run below it, is working."""
    run = change.run
    if not run.is_over:
        return
    if run.slots.held_above and change.has_ended_a_job:
        wakeups.notify(change)  # an ancestor may be keeping its slots for this run alone
    # Its replacement must not start on top of what could not be undone.
    if run.slots.ticket is None or (run.slots.is_replaced and owed.is_stuck(change)):
        return
    if not (jobs.any_of(change.db, run.id, (*FORWARD_JOBS, ReminderJob)) or children.is_any_working(change)):
        limits.release(change.tx, run.id, run.slots.ticket)
        run.slots.ticket, run.slots.is_replaced = None, False


def _replace(new: Change) -> None:
    """Cancel the run that has to make way under ``when_full="replace"``."""
    if (other := limits.run_to_replace(new)) is None:
        return
    # A worker may come to a caller's dispatch, or to the end of a debounce, after a later one.
    old, by = (other, new) if _came_before(other.run, new.run) else (new, other)
    old.run.slots.is_replaced = True
    old.record("replaced", note=f"by workflow {by.run.id}")
    if old.run.live or old.run.failed_not_undone:
        ending.cancel(old)


def _came_before(one: Run, other: Run) -> bool:
    if one.start.first_dispatch_at or other.start.first_dispatch_at:
        return (one.start.last_dispatch_at or 0) <= (other.start.last_dispatch_at or 0)
    return one.id < other.id
