"""What a run owes: compensations and hooks, each with a snapshot of the state that it will get.

Snapshots run from the highest position down. A step's position is the number of its visit, and a hook's is
below zero, so hooks come last and in the order in which they were owed.
"""

from ..store.queries import links, snapshots
from ..store.queries.links import LinkStatus
from ..store.queries.snapshots import Snapshot
from ..store.tables.job import CompensationJob, HookJob
from ..store.tables.run import Phase
from ..values.state import Entries
from . import queueing
from .transaction import Change
from .view import View


def step(change: Change, output: Entries) -> None:
    """Owe the current step's compensation, with the state that this output leads to."""
    run, name, handler = change.run, change.step.name, change.step.compensation
    assert handler is not None
    run.undo.has_snapshots = True
    state = change.pack({**run.entries, **output})
    change.new_snapshots.append(Snapshot(run.visit.number, name, handler, state))


def unfinished_step(change: Change, output: Entries | None = None) -> None:
    """The run leaves its step without completing it. Owe a compensation for what the step did all the same.

    ``output`` is the step's result, if it is known to have one.
    """
    visit = change.run.visit
    if not is_in_undoable_step(change):
        return
    if output is None and visit.late and not visit.late.timed_out:
        output = visit.late.output
    only_join_is_left = visit.fan and visit.fan.has_settled() and visit.phase in (Phase.READY, Phase.ACTIVE)
    if output is None and (only_join_is_left or (change.step.partial and visit.has_started)):
        output = change.step.output_so_far(change)
        if visit.exit and visit.exit.event == "step_skipped":
            output = {**output, **visit.exit.outcome.output}
    if output is not None:
        step(change, output)


def hook(change: Change, name: str, handler: str, *, at_once: bool) -> None:
    """Owe a hook for the run's ending. Unless ``at_once``, it follows the compensations."""
    run, is_on_failure = change.run, name == "on_failure"
    # A deadline can owe two hooks for one event. The event before an ending is never one itself.
    position = -run.events + is_on_failure
    failure = run.failure if is_on_failure else None
    change.new_snapshots.append(Snapshot(position, name, handler, change.pack(run.entries), name, failure))
    run.compensation = "running"
    run.undo.has_snapshots |= name not in snapshots.NOTICES
    if at_once:
        queue(change, position, name, handler, is_hook=True)


def queue(change: Change, position: int, name: str, handler: str, *, is_hook: bool) -> None:
    """Queue the job for a snapshot."""
    kind, label = (HookJob, name) if is_hook else (CompensationJob, f"{name}.compensate")
    job = kind(id=f"undo.{position}", label=label, step=name, handler=handler, snapshot=position)
    queueing.add(change, job)


def is_in_undoable_step(view: View) -> bool:
    return not view.past_last_step and view.step.compensation is not None


def may_owe(view: View) -> bool:
    run = view.run
    return bool(
        run.undo.has_snapshots or run.undo.has_children or run.visit.child or is_in_undoable_step(view)
    )


def is_stuck(change: Change) -> bool:
    """Whether undoing the run has failed. A failure of ``on_failure`` or ``on_complete`` does not count."""
    run = change.run
    if not run.undo.has_begun or run.compensation != "failed":
        return False
    stuck_children = links.having(change.db, run.id, LinkStatus.STUCK, most=1)
    return bool(stuck_children) or snapshots.has_failed_undo(change.db, run.id)
