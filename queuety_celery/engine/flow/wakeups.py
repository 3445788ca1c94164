"""Waking the runs that wait for another.

No wake-up is lost: a waiter writes its watch and then reads the target under a lock, while a run that ends
holds its own lock and then reads the watches. Whichever comes second sees the other.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from ... import log_context
from ...model import WorkflowStatus
from ...store.queries import jobs, legs, watches
from ...store.tables.job_details import WakeDetails
from ...store.tables.records import Job
from ...values import headers
from ...values.formats import Damaged
from ..transaction.change import Change

log = log_context.get_logger(__name__)

_FOR_LEGS = "legs."


def watch(change: Change, target_ids: Sequence[int]) -> None:
    label = change.label(f"{change.step.name}.wake")
    details = WakeDetails(activation=change.activation, label=label, headers=change.run.headers)
    watches.insert(change.db, change.run.id, target_ids, watches.Wake(*change.lane(None), details))


def notify(change: Change, ended: str | None = None) -> None:
    """Queue a job for each waiter. Their rows are not locked, so a child never locks its parent."""
    # A run that is cancelled tells its parent when it has been undone.
    if change.run.ledger.reports_to and ended != WorkflowStatus.CANCELLED:
        _tell_parent(change, *change.run.ledger.reports_to)
    for waiter_id, packed in watches.on(change.unsent_writes(), change.run.id):
        try:
            queue, priority, details = watches.parse_wake(packed)
        except Damaged as error:
            log.error(
                "A watch of workflow %s is damaged (%s).",
                waiter_id,
                error,
                extra=log_context.about(waiter_id),
            )
            # The row is the waiter's, and must not stop this run from ending.
            queue, priority, details = (
                "",
                "normal",
                WakeDetails(activation=0, label="wake", headers=headers.NONE),
            )
        job_id, details = f"wake.{secrets.token_hex(8)}", replace(details, ended=ended)
        change.enqueue(Job(waiter_id, job_id, queue, priority, secrets.randbits(62), details))


def _tell_parent(leg: Change, queue: str, priority: str, label: str) -> None:
    """A wake job that is still queued will read this news too, so many legs share one."""
    parent_id, tx = leg.run.ledger.ancestors[-1], leg.tx
    if not legs.mark_news(leg.db, parent_id, leg.run.id) or parent_id in tx.woken:
        return
    tx.woken.add(parent_id)
    if not jobs.hold_unclaimed(tx.db, parent_id, _FOR_LEGS):
        job_id, details = (
            _FOR_LEGS + secrets.token_hex(8),
            WakeDetails(activation=0, label=label, ended="leg", headers=leg.run.headers),
        )
        leg.enqueue(Job(parent_id, job_id, queue, priority, secrets.randbits(62), details))
