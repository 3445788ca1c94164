"""What a run owes: compensations and hooks, each with a snapshot of the state that it will get.

Snapshots run from the highest position down. A step's position is the number of its visit, and a hook's is
below zero, so hooks come last and in the order in which they were owed.
"""

from ..failure import Doubt
from ..model import WorkflowStatus
from ..steps.outcomes import Advance
from ..store.queries import links, snapshots
from ..store.queries.links import BEING_UNDONE, STANDING, LinkStatus
from ..store.queries.snapshots import Snapshot
from ..store.tables.job import CompensationJob, HookJob
from ..store.tables.run import Phase, Visit
from ..values.state import Entries
from . import queueing
from .transaction import Change
from .view import View


def completed_step(change: Change, outcome: Advance) -> None:
    """Owe the current step's compensation, with the state that this outcome leads to."""
    visit, step = change.run.visit, change.step
    if outcome.is_cut_off:
        doubt = None if step.partial else Doubt.HALF_DONE
        _owe_step(change, {**change.run.entries, **step.output_so_far(change)}, doubt=doubt)
        return
    # Its work may have ended, or have been a child's, before the state was mended.
    unmended = (visit.began_with or {}) if visit.late or visit.child else {}
    state = {**change.run.entries, **unmended, **step.output_to_undo(change, outcome)}
    _owe_step(change, state, has_aggregate=not outcome.replaces_aggregate)


def unfinished_step(change: Change, of_child: Advance | None = None) -> None:
    """The run leaves its step without completing it. Owe a compensation for what the step did all the same.

    ``of_child`` is the outcome that comes from the step's child, if that has completed.
    """
    run, visit = change.run, change.run.visit
    if not is_in_undoable_step(change):
        return
    if of_child is not None:
        completed_step(change, of_child)
    elif visit.late and not visit.late.timed_out:
        completed_step(change, visit.late)
    elif visit.exit and visit.exit.completes:
        given = visit.exit.outcome.output
        state = {**run.entries, **change.step.output_so_far(change), **given}
        _owe_step(change, state, has_aggregate=change.step.aggregate_key not in given)
    elif _is_owed_unfinished(change):
        before = run.entries if visit.began_with is None else visit.began_with
        _owe_step(change, {**before, **change.step.output_so_far(change)}, doubt=_reason_to_hold(change))


def _owe_step(
    change: Change, state: Entries, *, doubt: Doubt | None = None, has_aggregate: bool = True
) -> None:
    run, step = change.run, change.step
    assert step.compensation is not None
    run.undo.has_snapshots = True
    key, packed = step.aggregate_key if has_aggregate else None, change.pack(state)
    change.new_snapshots.append(
        Snapshot(
            run.visit.number,
            step.name,
            step.compensation,
            packed,
            doubt=doubt,
            is_partial=step.partial,
            aggregate_key=key,
        )
    )


def doubt_of(view: View) -> Doubt | None:
    """Why the current step may have had its effect, although it has not completed."""
    visit = view.run.visit
    return visit.doubt or (Doubt.PARTLY_DONE if visit.fan and visit.fan.succeeded else None)


def _has_only_its_join_left(visit: Visit) -> bool:
    return bool(visit.fan and visit.fan.has_settled() and visit.phase in (Phase.READY, Phase.ACTIVE))


def _is_owed_unfinished(view: View) -> bool:
    visit, is_partial = view.run.visit, view.step.partial
    if is_partial is None and doubt_of(view):
        return True
    return _has_only_its_join_left(visit) or bool(is_partial and visit.has_started)


def _reason_to_hold(view: View) -> Doubt | None:
    visit, doubt = view.run.visit, doubt_of(view)
    if visit.fan and view.fan_step.clash(view):
        return Doubt.CLASH
    if doubt and doubt.defeats_partial:
        return doubt
    return None if view.step.partial or _has_only_its_join_left(visit) else doubt


def anything(view: View) -> bool:
    """Whether the run, or one below it, has a compensation that has neither run nor been dismissed."""
    run, visit = view.run, view.run.visit
    if run.undo.has_begun:
        return run.compensation in ("running", "failed")
    if run.undo.has_snapshots and view.query(lambda db: snapshots.has_step(db, run.id)):
        return True
    is_open = is_in_undoable_step(view) and visit.phase is not Phase.CLOSED
    if is_open and (visit.late or (visit.exit and visit.exit.completes) or _is_owed_unfinished(view)):
        return True
    if not (run.undo.has_children or visit.child):
        return False
    for link in view.query(lambda db: links.of_run(db, run.id)):
        if link.status in (*BEING_UNDONE, LinkStatus.STUCK):
            return True
        if link.status in STANDING and (child := view.other(link.target_id)):
            is_complete = child.run.status is WorkflowStatus.COMPLETED
            is_own = is_open and link.visit == visit.number
            if is_own and (is_complete or doubt_left_to_parent(child) or is_half_done(child)):
                return True
            if (link.is_part or not is_complete) and anything(child):
                return True
    return False


def doubt_left_to_parent(child: View) -> Doubt | None:
    """What a child or a leg that has stopped may have done in a step that it has no way to undo."""
    if child.past_last_step or child.step.compensation:
        return None
    visit = child.run.visit
    return visit.doubt or (Doubt.CUT_SHORT if visit.late and not child.run.undo.has_snapshots else None)


def is_half_done(child: View) -> bool:
    """Whether a child or a leg has stopped after work for which it has no compensation of its own."""
    run, layout = child.run, child.definition.layout
    if child.past_last_step or child.step.compensation or run.undo.has_snapshots:
        return False
    below = child.other(run.visit.child) if run.visit.child else None
    if doubt_of(child) or (below and is_half_done(below)):
        return True
    return bool(run.usage.transitions) and any(
        step.handlers() or (step.name in child.definition.children and not run.undo.has_children)
        for index, step in enumerate(child.definition.steps)
        if layout.precedes(index, run.step) or run.step in layout.reachable(index)
    )


def hook(change: Change, name: str, handler: str, *, at_once: bool) -> None:
    """Owe a hook for the run's ending. Unless ``at_once``, it follows the compensations."""
    run, is_on_failure = change.run, name == "on_failure"
    # A deadline can owe two hooks for one event. The event before an ending is never one itself.
    position = -run.events + is_on_failure
    failure = run.failure if name in ("on_failure", "link_error") else None
    change.new_snapshots.append(Snapshot(position, name, handler, change.pack(run.entries), name, failure))
    run.compensation = "running"
    run.undo.has_snapshots |= name not in snapshots.NOTICES
    if at_once:
        queue(change, position, name, handler, is_hook=True)


def queue(change: Change, position: int, name: str, handler: str, *, is_hook: bool) -> None:
    """Queue the job for a snapshot."""
    title = change.definition.title_of(name)
    kind, label = (HookJob, name) if is_hook else (CompensationJob, f"{title}.compensate")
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
    return bool(stuck_children) or snapshots.has_unsettled_undo(change.db, run.id)
