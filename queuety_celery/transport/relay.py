"""The only code that publishes jobs.

A row is marked sent before its message goes out, and marked back if that fails. So no lock is held
while the broker is slow, and a crash in between looks like any other lost message.
"""

from collections.abc import Callable
from contextlib import suppress

from celery import Celery
from sqlalchemy import Connection

from .. import log_context
from ..errors import DatabaseUnavailable
from ..process import PerProcess
from ..settings import Settings
from ..store.db.database import Database, read_clock
from ..store.queries import outbox
from ..store.tables.job import Job
from ..values.clock import Clock, micros
from . import chords, messages
from .host import Host
from .publisher import Publisher
from .reminders import Reminders

log = log_context.get_logger(__name__)

BATCH = 200
MAX_COUNTDOWNS = 1000
_SHORTEST_PAUSE, _LONGEST_PAUSE = micros(1), micros(15)


class Relay:
    def __init__(self, app: Celery, database: Database, settings: Settings) -> None:
        self.host = Host(app)
        self._database = database
        self._republish = micros(settings.republish_seconds)
        # On a quorum queue, a worker that holds countdowns stops taking other tasks.
        self.horizon = 0 if self.host.has_quorum_queues else micros(settings.countdown_horizon_seconds)
        # Workers hold countdowns in memory, and one at its limit stops taking any task at all.
        limit = app.conf.get("worker_eta_task_limit")
        self._max_countdowns = min(MAX_COUNTDOWNS, limit // 2) if limit else MAX_COUNTDOWNS
        self._publisher = PerProcess(lambda: Publisher(self.host))
        self._reminders = Reminders()

    @property
    def publisher(self) -> Publisher:
        return self._publisher.get()

    def ready(self) -> bool:
        return self.publisher.ready

    def send(self, jobs: list[Job], clock: Clock) -> None:
        """Publish rows that are already marked sent."""
        ours = self._database.identity
        ready = [
            (job, messages.for_job(job, clock, ours, **chords.membership(self.host, job, ours)))
            for job in chords.keep_for_body(jobs, clock)
        ]
        unsent: list[tuple[Job, int]] = []
        while ready:
            receipt = self.publisher.publish([message for _, message in ready])
            for queue in {self.host.queue(message.queue).name for message in receipt.dropped}:
                if self._reminders.is_due(("dropped", queue)):
                    log.warning("The queue %r refused a message, which will be published again later.", queue)
            ready = ready[receipt.sent :]
            if receipt.refusal is None:
                unsent += [(job, clock.reading) for job, _ in ready]
                break
            # One queue that the broker refuses must not hold up the others, nor be tried for each job.
            (refused, _), *rest = ready
            self._report_refusal(refused, receipt.refusal)
            now = clock.now()
            pause = min(max((now - refused.due_at) // 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            # It goes last, in case the fault is its own.
            unsent.append((refused, now + 2 * pause))
            unsent += [(job, now + pause) for job, _ in rest if job.queue == refused.queue]
            ready = [(job, message) for job, message in rest if job.queue != refused.queue]

        def mark(db: Connection) -> None:
            for job, at in unsent:
                outbox.mark_unsent(db, job.run_id, job.id, max(job.due_at, at))

        if unsent:
            with suppress(DatabaseUnavailable):
                self._database.transact(mark, patience=0)

    def _report_refusal(self, job: Job, reason: str) -> None:
        queue = self.host.queue(job.queue).name
        if self._reminders.is_due(("refused", queue)):
            log.warning(
                "Could not put job %r of workflow %s on the queue %r (%s). Its jobs wait in the outbox. "
                "Check the queue, and the broker's permissions.",
                job.id,
                job.run_id,
                queue,
                reason,
                extra=log_context.about_job(job),
            )

    def send_due(self) -> int:
        return self._take_and_send(lambda db, now: outbox.lock_due(db, now, BATCH))

    def send_timers(self) -> int:
        """Publish as countdown tasks the timers that are inside the horizon."""

        def lock(db: Connection, now: int) -> list[Job]:
            room = min(self._max_countdowns - outbox.countdowns_out(db, now, self._republish), BATCH)
            return outbox.lock_timers(db, now, now + self.horizon, room) if room > 0 else []

        return self._take_and_send(lock)

    def send_near_timers(self) -> None:
        try:
            if not self.send_timers():
                self.send_due()  # a very short timer has come due in the meantime
        except Exception:
            log.warning("A new timer is left to the relay's loop", exc_info=True)

    def _take_and_send(self, lock: Callable[[Connection, int], list[Job]]) -> int:
        def take(db: Connection) -> tuple[list[Job], Clock]:
            clock = read_clock(db)
            jobs = lock(db, clock.reading)
            outbox.mark_sent(db, jobs, clock.reading, self._republish)
            return jobs, clock

        jobs, clock = self._database.transact(take)
        self.send(jobs, clock)
        return len(jobs)
