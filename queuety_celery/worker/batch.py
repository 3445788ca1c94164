"""Running a batch's items in turn, so that they can be recorded together.

A batch is recorded after a short while, or sooner if an item fails. That commit also claims the rest of the
batch as a new job, so that repeating it can never record an item twice.
"""

import time

from ..engine.view import View
from ..errors import DatabaseUnavailable
from ..handlers.registry import Handler
from ..store.queries import branches, jobs
from ..store.tables.job import BatchJob, BranchJob, branch_id
from ..values.formats import Unreadable
from . import results
from .handler_call import HandlerCaller
from .job_kinds import KINDS
from .results import ItemsEnded, Result, Returned, Succeeded

_RECORD_AFTER_SECONDS = 0.1
# No longer than a job of its own takes from its claim to its handler.
_LOOK_AFTER_SECONDS = 0.001


def item_of(job: BatchJob, position: int, item: str) -> BranchJob:
    """An item as a job. It gets a row of its own only if it has to be tried again."""
    return BranchJob(
        run_id=job.run_id,
        id=branch_id(job.visit, position),
        queue=job.queue,
        priority=job.priority,
        task_number=job.task_number + position + 1,
        attempt=1,
        # Events name an attempt by its claim, so each item gets a number of its own.
        claim=(job.claim or 0) + position - job.position,
        worker=job.worker,
        task_id=job.task_id,
        label=job.label,
        visit=job.visit,
        step=job.step,
        handler=job.handler,
        headers=job.headers,
        options=job.options,
        position=position,
        item=item,
    )


def run(caller: HandlerCaller, view: View, job: BatchJob, handler: Handler) -> ItemsEnded:
    if handler.limits:  # it was queued by a process that did not know of them
        return ItemsEnded([], alone=True)
    delivery, fan = caller.delivery, view.run.visit.fan
    assert fan is not None
    positions = job.positions if delivery.may_go_on() else job.positions[:1]  # to read none for nothing
    if positions[0] not in delivery.items:
        delivery.items = view.query(lambda db: branches.items(db, job.run_id, positions))
    # Time-outs and partial compensations need to know exactly which items have ended.
    records_each = handler.transactional or handler.timeout or view.step.partial
    enough = len(positions) if fan.needed is None else fan.needed - fan.succeeded
    ended: list[tuple[BranchJob, Result]] = []
    record_at, look_at = time.monotonic() + _RECORD_AFTER_SECONDS, 0.0
    for position in positions[:enough]:
        if time.monotonic() >= look_at:  # also after the read above, which may have met a later step's items
            if not _is_still_wanted(view, job):
                break
            look_at = time.monotonic() + _LOOK_AFTER_SECONDS
        item = item_of(job, position, delivery.items[position])
        ended.append((item, result := _attempt(caller, view, item, handler)))
        is_due = records_each or time.monotonic() >= record_at or not isinstance(result, Succeeded)
        if is_due or caller.lease.lost or not delivery.may_go_on():
            break
    return ItemsEnded(ended)


def _attempt(caller: HandlerCaller, view: View, item: BranchJob, handler: Handler) -> Result:
    kind = KINDS[BranchJob]
    caller.has_returned = False
    try:
        result = caller.call(view, item, handler, kind.arguments(view, item))
        if isinstance(result, Returned):
            return kind.accepted(view, item, result)
        return result
    except Unreadable:
        raise
    except Exception as error:  # never the handler's own
        caller.close()
        return results.of_engine_error(
            item, error, view.now, caller.privacy(view.run), caller.duration, has_returned=caller.has_returned
        )


def _is_still_wanted(view: View, job: BatchJob) -> bool:
    try:
        found = view.context.database.run_autocommit(lambda db: jobs.run_if_mine(db, job), patience=0)
    except DatabaseUnavailable:
        return False
    return found is not None and KINDS[BatchJob].may_start(found[0], job, found[1].reading)
