"""One Celery task, as the engine sees it. With inline steps or a batch, it does several jobs in turn."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ...handlers.registry import Handler
from ...store.tables.job_details import BatchDetails, JobKind
from ...store.tables.records import Job, JobStatus, Run
from ...values.clock import Clock, micros
from ..transaction.change import Change
from . import faults


@dataclass(frozen=True)
class Surroundings:
    """What the process that runs a handler has to say about it."""

    call: Callable[[Handler, Callable[[], Any]], Any] = lambda handler, call: call()
    ends_the_process: Callable[[BaseException], bool] = faults.ends_the_process
    may_go_on: Callable[[], bool] = lambda: True
    """Whether the task may start another handler after its first."""


@dataclass(frozen=True)
class Delivery:
    run_id: int
    job_id: str
    task_id: str
    worker: str
    in_chord: bool = False
    surroundings: Surroundings = field(default_factory=Surroundings)


class Claimed(NamedTuple):
    job: Job
    run: Run
    clock: Clock


class TaskInHand:
    """Claims a task's next job in the commit that ends the one before, which saves a message and a commit."""

    def __init__(self, delivery: Delivery, hand_back: Callable[[Job], None]) -> None:
        """``hand_back`` undoes a claim that may or may not have been committed."""
        self.surroundings = delivery.surroundings
        self.next: Claimed | None = None
        self.was_held_up = False
        """Other work came between the claim of ``next`` and now, so its run may have changed."""
        self.items: dict[int, str] = {}
        """Of its batch, by position."""
        self._delivery = delivery
        self._hand_back = hand_back
        self._started = time.monotonic()

    def offer_next_step(self, change: Change, done: Job) -> None:
        own = change.definition.plan.inline_seconds
        seconds = change.context.settings.inline_seconds if own is None else own

        def is_next_step(job: Job) -> bool:
            return (
                job.kind is JobKind.STEP
                and job.id == str(change.activation)  # and so no join
                and (job.run_id, job.queue, job.priority) == (done.run_id, done.queue, done.priority)
                and change.context.registry.get(job.handler or "") is not None
            )

        if done.kind is JobKind.STEP and time.monotonic() - self._started < seconds:
            self._offer(change, is_next_step)

    def offer_rest_of_batch(self, change: Change, done: Job[BatchDetails]) -> None:
        def is_the_rest(job: Job) -> bool:
            return (
                isinstance(job.details, BatchDetails)
                and (job.run_id, job.activation) == (done.run_id, done.activation)
                and job.details.last_branch == done.details.last_branch
            )

        self._offer(change, is_the_rest)

    def _offer(self, change: Change, suits: Callable[[Job], bool]) -> None:
        if self.surroundings.may_go_on():
            change.tx.claim_next = partial(self._claim_if, suits)

    def _claim_if(self, suits: Callable[[Job], bool], change: Change, job: Job) -> Job | None:
        if not suits(job):
            return None
        claimed = replace(
            job,
            status=JobStatus.RUNNING,
            attempt=job.attempt + 1,
            check_at=change.now + micros(change.context.settings.lease_seconds),
            claim=secrets.randbits(62),
            worker=self._delivery.worker,
            task_id=self._delivery.task_id,
        )
        tx = change.tx
        tx.claim_next = None

        def take() -> None:
            self.next = Claimed(claimed, change.run, change.clock)
            self.was_held_up = bool(tx.outgoing or tx.has_near_timers or tx.afterwards)

        tx.after_commit.append(take)
        tx.if_in_doubt.append(partial(self._hand_back, claimed))
        return claimed
