"""Running a batch's items in turn, and recording them together.

A batch is recorded after a short while, or sooner if an item fails. That commit also claims the rest of the
batch as a new job, so that repeating it can never record an item twice.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from ...errors import DatabaseUnavailable
from ...handlers.registry import Handler
from ...store.queries import branches, jobs
from ...store.tables.job_details import BatchDetails, BranchDetails, JobKind
from ...store.tables.records import BatchItem, Job
from ...values.formats import Unreadable
from ..core import Engine
from ..flow import batches
from ..transaction.change import Change
from ..transaction.view import View
from . import record
from .delivery import TaskInHand
from .endings import Ending, Endings, TaskResult, Write
from .handler_call import HandlerCall
from .recording import Recorder
from .shared_transaction import SharedTransaction
from .work import WORK

_RECORD_AFTER_SECONDS = 0.1
# No longer than a job of its own takes from its claim to its handler.
_LOOK_AFTER_SECONDS = 0.001


def item_of(job: Job[BatchDetails], position: int, items: Mapping[int, str]) -> BatchItem:
    ours = job.details
    details = BranchDetails(
        activation=ours.activation,
        label=ours.label,
        step=ours.step,
        handler=ours.handler,
        branch=position,
        headers=ours.headers,
        item=items[position],
    )
    # Events name an attempt by its claim, so each item gets a number of its own.
    claim, number = (job.claim or 0) + position - ours.branch, job.task_number + position + 1
    work = (f"{ours.activation}.{position}", job.queue, job.priority, number, details)
    return BatchItem(job.run_id, *work, 0, 1, job.status, job.check_at, claim, job.worker, job.task_id)


def fail_first_item(change: Change, job: Job[Any], failure: record.Failure) -> None:
    """It overran its time-out. Such items are recorded one by one, so it is the only one that began."""
    first = job.details.positions[:1]
    item = item_of(job, first[0], branches.items(change.db, job.run_id, first))
    fail = partial(record.failed_attempt, job=item, failure=failure, facts=record.facts_of(item))
    change.finish(job)
    batches.break_up(change, job, [fail], alone=False)


class Batch:
    def __init__(self, engine: Engine, recorder: Recorder, task: TaskInHand) -> None:
        self._engine = engine
        self._recorder = recorder
        self._task = task
        self._job = cast(Job[BatchDetails], recorder.job)
        self._ended: list[Write] = []
        self._is_committed = False
        self._looked_at = 0.0

    def run(self, view: View, handler: Handler) -> Ending:
        if handler.limits:  # it was queued by a process that did not know of them
            return partial(self._commit_all, alone=True)
        positions, fan = self._job.details.positions, view.run.visit.fan
        assert fan is not None
        if not self._task.surroundings.may_go_on():
            positions = positions[:1]  # so that the others are not read for nothing
        if positions[0] not in self._task.items:
            self._task.items = view.query(lambda db: branches.items(db, self._job.run_id, positions))
        if not self._is_still_wanted():  # after the read, which may have met the items of a later step
            return self._commit_all
        # Time-outs and partial compensations need to know exactly which items have ended.
        records_each = handler.transactional or handler.timeout or view.step.partial
        enough = len(positions) if fan.needed is None else fan.needed - fan.succeeded
        record_at = time.monotonic() + _RECORD_AFTER_SECONDS
        for position in positions[:enough]:
            result = self._attempt(view, handler, position)
            if result.error or records_each or time.monotonic() >= record_at or not self._goes_on():
                break
        return self._commit_all

    def _attempt(self, view: View, handler: Handler, position: int) -> TaskResult:
        endings = _ItemEndings(self, item_of(self._job, position, self._task.items), self._recorder, view)
        try:
            arguments = WORK[JobKind.BRANCH].arguments(view, endings.job)
            return HandlerCall(self._engine, endings, self._task.surroundings).run(view, handler, arguments)()
        except Unreadable:
            raise
        except Exception as error:  # never the handler's own
            return endings.after_engine_error(error)()

    def _goes_on(self) -> bool:
        return (
            not self._recorder.lease.lost and self._task.surroundings.may_go_on() and self._is_still_wanted()
        )

    def _is_still_wanted(self) -> bool:
        if time.monotonic() - self._looked_at < _LOOK_AFTER_SECONDS:
            return True
        found = None
        with suppress(DatabaseUnavailable):
            found = self._engine.database.run_autocommit(
                lambda db: jobs.run_if_mine(db, self._job), patience=0
            )
        self._looked_at = time.monotonic()
        return found is not None and WORK[JobKind.BATCH].may_start(found[0], self._job, found[1].reading)

    def add(self, write: Write, shared: SharedTransaction | None) -> None:
        """A transactional item is committed at once, with its handler's writes."""
        if shared is None:
            self._ended.append(write)
        else:
            self._commit([*self._ended, write], shared, alone=False)
            self._is_committed = True

    def _commit_all(self, *, alone: bool = False) -> TaskResult:
        if not self._is_committed:
            self._commit(self._ended, None, alone=alone)
        return TaskResult("done")

    def _commit(self, ended: list[Write], shared: SharedTransaction | None, *, alone: bool) -> None:
        def write(change: Change) -> None:
            if self._recorder.is_in_its_task:
                self._task.offer_rest_of_batch(change, self._job)
            change.finish(self._job)
            batches.break_up(change, self._job, ended, alone=alone)

        self._recorder.commit(write, shared)


class _ItemEndings(Endings):
    def __init__(self, batch: Batch, item: BatchItem, of_batch: Recorder, view: View) -> None:
        super().__init__(item, of_batch.keeper, of_batch.lease, view.clock)
        self._batch = batch

    def end_with(self, write: Write, shared: SharedTransaction | None = None) -> None:
        self._batch.add(write, shared)

    def give_back(self, job: Job, pause: int) -> None:
        self.end_with(lambda change: record.put_back(change, job, change.now + pause))
