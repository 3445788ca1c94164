"""Waking the runs that wait for another.

No wake-up is lost: a waiter writes its watch and then reads the target under a lock, while a run that ends
holds its own lock and then reads the watches. Whichever comes second sees the other.
"""

import secrets
from collections.abc import Sequence

from ... import log_context
from ...errors import describe
from ...model import Priority
from ...store.db.columns import DAMAGED, unpack
from ...store.queries import watches
from ...store.tables.records import Job, JobKind
from ...values import codec
from ..transaction.change import Change

log = log_context.get_logger(__name__)


def watch(change: Change, target_ids: Sequence[int]) -> None:
    wake = change.new_job(JobKind.WAKE, "", f"{change.step.name}.wake")
    watches.insert(
        change.db, change.run.id, target_ids, {"lane": [wake.queue, wake.priority], **wake.details}
    )


def notify(change: Change, ended: str | None = None) -> None:
    """Queue a job for each waiter. Their rows are not locked, so a child never locks its parent."""
    for waiter_id, packed in watches.on(change.db, change.run.id):
        try:
            wake = codec.load_json(unpack(packed))
            queue, priority = wake.pop("lane")
            if not all(isinstance(text, str) for text in (queue, wake["label"])):
                raise TypeError("bad queue or label")
            priority = Priority(priority).value
        except DAMAGED as error:
            log.error(
                "A watch of workflow %s is damaged (%s).",
                waiter_id,
                describe(error),
                extra=log_context.about(waiter_id),
            )
            # The row is the waiter's, and must not stop this run from ending.
            wake, queue, priority = {"activation": 0, "label": "wake"}, "", "normal"
        job_id = f"wake.{secrets.token_hex(8)}"
        change.enqueue(
            Job(
                waiter_id,
                job_id,
                JobKind.WAKE,
                queue,
                priority,
                secrets.randbits(62),
                {**wake, "ended": ended},
            )
        )
