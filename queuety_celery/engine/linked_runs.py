"""Reading the news on a run's links: which legs, children and awaited runs have ended or been undone."""

from ..failure import Doubt, Failure
from ..model import WorkflowStatus
from ..store.queries import links, runs
from ..store.queries.links import Link, LinkStatus
from . import children, queueing, strays
from .transaction import Change
from .visits import fan_out, wait

_MOST_AT_ONCE = 200


def read_news(change: Change) -> None:
    run, db = change.run, change.db
    found = links.with_news(db, run.id, _MOST_AT_ONCE)
    awaited = []
    for link in found:
        if link.status in (LinkStatus.UNDOING, LinkStatus.STUCK):
            children.note_undoing(change, link, change.tx.lock(link.target_id))
        elif link.status is LinkStatus.OPEN and not (target := change.tx.lock(link.target_id)).run.live:
            if not target.run.family.is_leg:
                is_complete = target.run.status is WorkflowStatus.COMPLETED
                links.set_status(db, link, LinkStatus.COUNTED if is_complete else LinkStatus.FAILED)
            elif _count_leg(change, link, target):
                change.proceed_soon()  # the other legs are being undone now, so their links have changed
                break
        else:
            # The mark goes before the target is read, so that a later ending leaves a new one.
            links.set_status(db, link, link.status)
            if link.status is LinkStatus.AWAITED and link.visit == run.visit.number:
                awaited.append(link.target_id)
    if len(found) == _MOST_AT_ONCE:
        queueing.wake(change)
    if awaited and run.visit.wait:
        statuses = runs.statuses(db, awaited)
        wait.count_endings(run.visit.wait, statuses.values())
        if len(statuses) < len(awaited):
            run.visit.wait.needed = 0  # one was deleted, so have them all read again
    if run.undo.has_children:
        fan_out.release_legs(change)
        if found:
            children.fill_undo_window(change)


def _count_leg(change: Change, link: Link, leg: Change) -> bool:
    """Give the leg's result to its fan-out. True if that settles the fan-out."""
    fan, result = change.run.visit.fan, None
    if fan and link.visit == change.run.visit.number and not fan.has_settled():
        result = children.result_of_leg(change, leg)
    # A leg that the step has no use for is as good as failed.
    links.set_status(change.tx.db, link, LinkStatus.COUNTED if isinstance(result, str) else LinkStatus.FAILED)
    if fan is None or result is None:
        return False
    note = f"workflow {leg.run.id}"
    if isinstance(result, Failure):
        change.record("leg_failed", error=str(result), branch=link.position, note=note, **result.to_event())
        if leg.run.status is WorkflowStatus.COMPLETED:
            strays.note_doubt(
                change, link.visit, range(link.position, link.position + 1), Doubt.OUTPUT_REFUSED
            )
        children.inherit_doubt(change, link, leg)
    fan_out.branch_ended(change, link.position, result, {"note": note})
    return fan.has_settled()
