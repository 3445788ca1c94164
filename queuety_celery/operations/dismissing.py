"""Closing what a run owes without running it: a person has settled it, or a copy has taken it over."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..engine import actors, children, compensation, ending, owed, rounds, wakeups
from ..engine.transaction import Change
from ..errors import InvalidTransition
from ..model import WorkflowStatus
from ..store.queries import jobs, links, snapshots
from ..store.queries.links import BEING_UNDONE, STANDING, LinkStatus
from ..store.queries.snapshots import SnapshotStatus
from ..store.tables.run import Phase
from ..values import codec


def dismiss(change: Change, reason: str) -> None:
    run = change.run
    facts = {"actor": actors.current.get() or actors.of_this_process(), "note": reason}
    if run.cannot_restart and run.is_over:
        _dismiss_doubts(change, facts)
    elif run.compensation == "failed":
        _dismiss_unsettled(change, facts)
    elif (run.failed_not_undone and run.is_over) or (run.status is WorkflowStatus.PAUSED and run.is_exported):
        if jobs.has_lease(change.db, run.id) or (not run.live and children.is_any_working(change)):
            raise InvalidTransition(
                f"Cannot dismiss the compensations of workflow {run.id} yet: it or one of its children is "
                "still at work. Let that end."
            )
        waive_all(change, "compensation_dismissed", facts)
    else:
        raise InvalidTransition(
            f"Cannot dismiss the compensation of workflow {run.id}: it is {run.status}, and its "
            f"compensation is {run.compensation or 'not started'}. That takes one that is held or has "
            "failed, or a failed run."
        )


def _record(change: Change, event: str, steps: Sequence[str], facts: Mapping[str, Any]) -> None:
    output = change.pack({"dismissed": codec.encode(list(steps))})
    change.record(event, step_index=None, step_name=None, output=output, **facts)


def _dismiss_doubts(change: Change, facts: Mapping[str, Any]) -> None:
    """Only what keeps the round from being settled, so that the run can be retried."""
    tree = rounds.tree_of(change)
    while stuck := links.one_stuck(change.db, tree):
        (link, *_) = (one for one in links.leading_to(change.db, [stuck]) if one.status is LinkStatus.STUCK)
        _dismiss_unsettled(change.tx.lock(link.run_id), facts)
    while row := snapshots.one_in_doubt(change.db, tree):
        owner = change.tx.lock(row.run_id)
        _record(owner, "compensation_dismissed", snapshots.waive_those_in_doubt(owner.db, row.run_id), facts)


def _dismiss_unsettled(change: Change, facts: Mapping[str, Any]) -> None:
    run = change.run
    wakeups.follow_in_this_transaction(change)
    for link in links.having(change.db, run.id, LinkStatus.STUCK):
        child = change.tx.lock(link.target_id)
        if child.run.compensation == "failed":
            _dismiss_unsettled(child, facts)
        children.note_undoing(change, link, child)
    _record(change, "compensation_dismissed", snapshots.waive(change.db, run.id, snapshots.UNSETTLED), facts)
    run.undo.is_dismissed = True
    if links.newest_visits(change.db, run.id, BEING_UNDONE):
        run.compensation = "running"  # somebody has retried that child by its own id
    else:
        compensation.finish(change)


def waive_all(change: Change, event: str, facts: Mapping[str, Any]) -> None:
    """End the run and those below it for good, with nothing undone and no hook called."""
    run = change.run
    wakeups.follow_in_this_transaction(change)
    if run.live:
        ending.retire(change)
    if run.visit.phase is not Phase.CLOSED and not run.undo.has_begun:
        compensation.close_visit(change)
    for link in links.of_run(change.db, run.id):
        if link.status in (*STANDING, *BEING_UNDONE, LinkStatus.STUCK):
            child = change.tx.lock(link.target_id)
            if child.run.status is not WorkflowStatus.COMPLETED or owed.anything(child):
                waive_all(child, event, facts)
            links.set_status(change.db, link, LinkStatus.UNDONE)
    _record(
        change,
        event,
        snapshots.waive(change.db, run.id, (SnapshotStatus.STORED, *snapshots.UNSETTLED)),
        facts,
    )
    run.undo.has_begun = run.undo.is_dismissed = True
    compensation.finish(change)
