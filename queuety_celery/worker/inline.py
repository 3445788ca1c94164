"""Claiming a task's next job in the commit that ends the one before, which saves a message and a commit."""

import secrets
from functools import partial

from ..engine.transaction import Change
from ..store.tables.job import BatchJob, Job, JobStatus, StepJob
from ..values.clock import micros
from .delivery import Claimed, Delivery


class InlineClaims:
    """The claims that the tries at one attempt's commit have made."""

    def __init__(self, delivery: Delivery, done: Job) -> None:
        self._delivery = delivery
        self._done = done
        self._made: list[tuple[Change, Job]] = []
        self.next: Claimed | None = None
        self.was_held_up = False
        """Other work came between the claim of ``next`` and now, so its run may have changed."""

    def claim(self, change: Change, job: Job) -> Job | None:
        """The new job as claimed, if it is the next step or the rest of the batch."""
        if not self._follows(change, job):
            return None
        change.tx.claim_inline = None
        job.status, job.attempt, job.claim = JobStatus.RUNNING, job.attempt + 1, secrets.randbits(62)
        job.check_at = change.now + micros(change.context.settings.lease_seconds)
        job.worker, job.task_id = self._delivery.worker, self._delivery.task_id
        self._made.append((change, job))
        change.tx.after_commit.append(partial(self._confirm, change, job))
        return job

    def _follows(self, change: Change, job: Job) -> bool:
        done = self._done
        if job.run_id != done.run_id:
            return False
        if isinstance(done, BatchJob):
            is_same_visit = job.visit == done.visit
            return isinstance(job, BatchJob) and is_same_visit and job.last_position == done.last_position
        has_handler = change.context.registry.get(job.handler or "") is not None
        is_same_lane = (job.queue, job.priority) == (done.queue, done.priority)
        return isinstance(job, StepJob) and has_handler and is_same_lane

    def _confirm(self, change: Change, job: Job) -> None:
        self._made.pop()
        self.next = Claimed(job, change.run, change.clock)
        self.was_held_up = bool(change.tx.outgoing) or len(change.tx.after_commit) > 1

    def in_doubt(self) -> list[Job]:
        """The claims of commits that went unanswered, which must be given up."""
        return [job for change, job in self._made if change.tx.is_written]
