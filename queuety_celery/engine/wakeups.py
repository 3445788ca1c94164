"""Linking a run to others, and waking it when one of them has ended or has been undone.

A run never locks the runs that are linked to it. It marks each link as having news, and makes sure that the
link's run has a wake job, which ``linked_runs`` answers. No wake-up is lost: a run writes its link and then
reads the target under a lock, while a target that ends holds its own lock and then reads its links.
"""

from collections.abc import Sequence

from .. import log_context
from ..handlers.job_options import NO_PRIORITY
from ..model import Priority, WorkflowStatus
from ..store.queries import jobs, links
from ..store.queries.links import Address, Link, LinkStatus
from ..store.tables.job import WakeJob
from ..store.tables.run import Run
from ..values import headers
from ..values.formats import Damaged
from . import queueing
from .transaction import Change, Transaction

log = log_context.get_logger(__name__)

_PRIORITIES = frozenset([NO_PRIORITY, *(priority.value for priority in Priority)])


def link(change: Change, new: Sequence[Link], *, has_news: bool = False) -> None:
    definition = change.definition
    label = ".".join(filter(None, [definition.plan.name, definition.step_names[change.run.step], "wake"]))
    links.insert(change.tx.db, new, Address(*change.lane(None), label, change.run.headers), has_news=has_news)


def await_runs(change: Change, run_ids: Sequence[int]) -> None:
    run = change.run
    link(change, [Link(run.id, run.visit.number, run_id, LinkStatus.AWAITED) for run_id in run_ids])


def stop_awaiting(change: Change) -> None:
    if change.tx.borrowed:
        queueing.follow_up(change)  # an awaited run that ended would have to wait for the caller's commit
    else:
        links.delete_awaited(change.db, change.run.id)


def notify(change: Change) -> None:
    """Tell every run that is linked to this one to look at it."""
    run, tx = change.run, change.tx
    for one, address in links.to(change.unsent_rows(), run.id):
        if not _has_no_use_for_news(one, run):
            wake(tx, one, address)


def wake(tx: Transaction, one: Link, address: Address) -> None:
    if links.mark_news(tx.db, one) and one.run_id not in tx.woken:
        tx.woken.add(one.run_id)
        # A wake job that is still queued will read this news too, so many targets share one.
        if not jobs.hold_wake_job(tx.db, one.run_id):
            queueing.add_without_lock(tx, _wake_job(one, address))


def follow_in_this_transaction(change: Change) -> None:
    """This transaction follows the run's children itself, so they queue no wake job for it."""
    change.tx.woken.add(change.run.id)


def _has_no_use_for_news(one: Link, target: Run) -> bool:
    if one.status is LinkStatus.RELEASED:
        return not target.slots.held_above
    # A leg that is cancelled tells its parent once it has been undone.
    is_being_undone = target.status is WorkflowStatus.CANCELLED and target.compensation == "running"
    return is_being_undone and target.family.is_leg and one.status is not LinkStatus.AWAITED


def _wake_job(one: Link, address: Address) -> WakeJob:
    queue, priority, label, run_headers = address
    try:
        headers.decode(run_headers)
        if priority not in _PRIORITIES or "\N{REPLACEMENT CHARACTER}" in queue:
            raise Damaged("bad queue or priority")
    except Damaged as error:
        message = "A link of workflow %s is damaged (%s)."
        log.error(message, one.run_id, error, extra=log_context.about(one.run_id))
        queue, priority, run_headers = "", Priority.NORMAL.value, None
    return WakeJob(run_id=one.run_id, label=label, headers=run_headers, queue=queue, priority=priority)
