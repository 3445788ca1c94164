"""``delete_workflow``: a run with its legs and children at any depth, all of them or none."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from ..engine import limits, unreadable, wakeups
from ..engine.core import Engine
from ..engine.transaction import Transaction, not_found
from ..errors import InvalidTransition
from ..model import LIVE, WorkflowStatus
from ..store.db.dialects import in_batches
from ..store.db.prepared import Packet
from ..store.queries import blobs, held_signals, jobs, links, purged_keys, runs
from ..store.queries.links import LinkStatus
from . import purge

_NO_CUTOFF = 2**62


def delete_tree(engine: Engine, run_id: int, write: Callable[[Callable[[Transaction], None]], None]) -> None:
    needed = purge.awaited_later(engine, _NO_CUTOFF, at_once=True)

    def delete(tx: Transaction) -> None:
        db = tx.db
        if not runs.lock_unread(db, run_id):
            if purged_keys.forget_run(db, run_id):
                return
            raise not_found(run_id)
        below = list(links.descendants(db, [run_id]))
        tree = sorted([run_id, *(one.id for one in below)])
        unfinished = [one.id for one in below if one.is_live or one.compensation in ("running", "failed")]
        if any(unreadable.why(db, tx.context, one) for one in [run_id, *unfinished]):
            _delete_unreadable(tx, run_id, tree)
            return
        runs.statuses(db, tree, lock=True)
        for some in in_batches(tree):
            doomed = purge.deletable(db, tx.context, [one for one in some if one not in needed], _NO_CUTOFF)
            if kept := set(some) - set(doomed):
                raise _refusal(tx, run_id, min(kept))
            _delete(db, some)

    write(delete)


def _delete(db: Connection, run_ids: Sequence[int]) -> None:
    held_signals.forget(db, run_ids)
    purged_keys.forget(db, run_ids)
    blobs.delete_shared(db, run_ids)  # even if a run that they started lives on, since it has copies
    purge.delete(db, run_ids)


def _delete_unreadable(tx: Transaction, run_id: int, tree: Sequence[int]) -> None:
    """Such a tree can neither end nor be undone, so it goes as it is."""
    for link in links.leading_to(tx.db, [run_id]):
        if link.status not in (LinkStatus.AWAITED, LinkStatus.RELEASED):
            raise InvalidTransition(
                f"Cannot delete workflow {run_id} by itself. Delete its parent {link.run_id}, which takes "
                "it along."
            )
    members = set(tree)
    for one in tree:
        runs.lock_unread(tx.db, one)
        if jobs.has_lease(tx.db, one):
            raise InvalidTransition(
                f"Cannot delete workflow {run_id} yet: a worker has a job of workflow {one}. Let that end."
            )
        limits.evict(tx, one, waiting_too=True)
        for link, address in links.to(Packet(tx.db), one):
            if link.run_id not in members and link.status is LinkStatus.AWAITED:
                wakeups.wake(tx, link, address)
    for some in in_batches(tree):
        _delete(tx.db, some)


def _refusal(tx: Transaction, run_id: int, kept: int) -> InvalidTransition:
    status, compensation = runs.status_of(tx.db, kept) or (None, None)
    if status in LIVE:
        reason = f"is {status}. Cancel it, or let it finish"
    elif compensation in ("running", "failed"):
        reason = f"has a compensation that is {compensation}. Let that end, retry it or dismiss it"
    elif owner := purge.owners_by_target(links.leading_to(tx.db, [kept])).get(kept):
        reason = f"is undone with workflow {owner}. Delete that one, which takes this along"
    elif status is WorkflowStatus.FAILED and purge.may_owe(tx.db, tx.context, kept):
        reason = "has failed, and has compensations that never ran. Cancel it to run them, or dismiss them"
    else:
        reason = "still has work in flight, or a run that may go on needs it. Delete it once those have ended"
    which = "it" if kept == run_id else f"its child {kept}"
    return InvalidTransition(f"Cannot delete workflow {run_id}: {which} {reason}.")
