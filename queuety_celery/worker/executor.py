"""Answering a message: claim its job, make an attempt at it, and go on with any inline jobs."""

import secrets
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from .. import log_context
from ..engine.core import Engine
from ..errors import DatabaseUnavailable, SetupError
from ..process import PerProcess
from ..store.db.database import DatabaseRefused, read_clock
from ..store.queries import jobs, outbox
from ..store.tables.job import Job, StepJob
from ..values.clock import SECOND, micros
from ..values.formats import MissingKey, Unreadable
from .attempt import Attempt
from .backlog import Backlog, Waiting
from .delivery import Claimed, Delivery, TaskResult
from .faults import report_error
from .inline import InlineClaims
from .leases import LeaseKeeper
from .recording import pause_while_missing

log = log_context.get_logger(__name__)

# Clocks differ a little, so a countdown this early is waited out rather than published again.
_EARLY_ENOUGH_TO_WAIT = SECOND // 4


class Executor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._database = engine.database
        self._lease_seconds = engine.context.settings.lease_seconds
        self.keeper = PerProcess(lambda: LeaseKeeper(self._database, self._lease_seconds))
        self._backlog = PerProcess(lambda: Backlog(self._database))

    def execute(self, delivery: Delivery) -> TaskResult:
        backlog, job_id, tokens = self._backlog.get(), delivery.job_id, list[int]()
        if backlog.outage:
            return self._postpone(delivery, None, backlog.outage)
        if backlog.results and (waiting := backlog.in_the_way_of(delivery.run_id)):
            return self._postpone(delivery, None, waiting.error, min(max(waiting.seconds / 4, 0.5), 5))
        try:
            try:
                claimed = self._claim(delivery, tokens)
            except DatabaseUnavailable as error:
                return self._postpone(delivery, tokens, error)
            result, first = TaskResult("skipped"), claimed.job if claimed else None
            while claimed:
                job_id, tokens = claimed.job.id, [claimed.job.claim or 0]
                attempt = Attempt(self._engine, self.keeper.get(), backlog, claimed, delivery)
                try:
                    result = attempt.run()
                finally:
                    for job in attempt.inline.in_doubt() if attempt.inline else ():
                        self._hand_back_later(job)
                claimed = self._next(attempt.inline) if attempt.inline else None
            result.job = first
            return result
        except Unreadable as error:
            return self._leave_to_others(delivery, job_id, tokens, error)
        except (DatabaseUnavailable, SetupError):
            raise
        except Exception as error:  # never a handler's
            report_error(f"run job {job_id!r}", delivery.run_id, error)
            raise

    def _claim(self, delivery: Delivery, tokens: list[int]) -> Claimed | None:
        """Each try adds a token of its own: an earlier one may have claimed the job, and lost it since."""
        run_id, job_id, lease = delivery.run_id, delivery.job_id, micros(self._lease_seconds)

        def claim(db: Connection) -> Claimed | None:
            tokens.append(secrets.randbits(62))
            *earlier, token = tokens
            found = jobs.claim(db, run_id, job_id, token, lease, delivery.worker, delivery.task_id, earlier)
            return found and Claimed(*found)

        if claimed := self._database.run_autocommit(claim):
            return claimed
        early_by = self._database.run_autocommit(lambda db: jobs.until_due(db, run_id, job_id))
        if early_by is None:
            return None
        if early_by <= _EARLY_ENOUGH_TO_WAIT:
            time.sleep(max(early_by, 0) / SECOND)
            if claimed := self._database.run_autocommit(claim):
                return claimed
        self._database.run_autocommit(
            lambda db: outbox.mark_unsent(db, run_id, job_id, read_clock(db).now() + early_by)
        )
        return None

    def _next(self, inline: InlineClaims) -> Claimed | None:
        """The job that the last commit has claimed for this task, with its run as it is now."""
        if (claimed := inline.next) is None:
            return None
        job = claimed.job
        if inline.was_held_up:
            try:
                found = self._database.run_autocommit(lambda db: jobs.run_if_mine(db, job), patience=0)
            except DatabaseUnavailable:
                self._hand_back_later(job)
                return None
            claimed = found and Claimed(job, *found)
        if claimed and isinstance(job, StepJob):
            message = "Workflow %s, %s: runs inline in task %s."
            log.info(message, job.run_id, job.label, job.task_id, extra=log_context.about_job(job))
        return claimed

    def _hand_back_later(self, job: Job) -> None:
        """Undo a claim that may or may not have been committed."""
        error = DatabaseUnavailable("A claimed job could not start.")
        hand_back = partial(self._hand_back, job.run_id, job.id, [job.claim or 0], 0)
        self._backlog.get().add(Waiting(hand_back, error))

    def _hand_back(self, run_id: int, job_id: str, tokens: list[int], pause: float) -> None:
        def write(db: Connection) -> None:
            for token in tokens:
                jobs.unclaim(db, run_id, job_id, token)
            if (early_by := jobs.until_due(db, run_id, job_id)) is not None:
                outbox.mark_unsent(db, run_id, job_id, read_clock(db).reading + max(early_by, micros(pause)))

        self._database.run_autocommit(write, patience=0)

    def _leave_to_others(
        self, delivery: Delivery, job_id: str, tokens: list[int], error: Unreadable
    ) -> TaskResult:
        """As for a missing handler, but without end: this process cannot even write that the run failed."""
        lacks_key = f"{delivery.worker} could not read it. {error}" if isinstance(error, MissingKey) else None
        leave = partial(jobs.leave_to_others, run_id=delivery.run_id, job_id=job_id, lacks_key=lacks_key)
        leave = partial(leave, pause=pause_while_missing)
        if self._database.transact(lambda db: any(leave(db, token=one) for one in tokens)):
            report_error(f"run job {job_id!r}", delivery.run_id, error)
        return TaskResult("not started", error, retry=True)

    def _postpone(
        self, delivery: Delivery, tokens: list[int] | None, error: Exception, pause: float = 0
    ) -> TaskResult:
        """Have the relay publish the job again. With ``tokens``, it may have been claimed."""
        backlog, run_id = self._backlog.get(), delivery.run_id
        if tokens is not None and not backlog.outage:
            about = log_context.about(run_id)
            log.warning("Workflow %s waits for its job to start. %s", run_id, error, extra=about)
        in_doubt = tokens is not None and not isinstance(error, DatabaseRefused)
        hand_back = partial(self._hand_back, run_id, delivery.job_id, tokens or [], pause)
        backlog.add(Waiting(hand_back, error), forgettable=not in_doubt)
        # A new error, since raising one object again and again makes its traceback grow.
        return TaskResult("postponed", DatabaseUnavailable(str(error)), retry=True)

    def after_outage(self, write: Callable[[], object], error: Exception) -> None:
        self._backlog.get().add(Waiting(write, error), forgettable=True)

    def finish_backlog(self, *, at_once: bool) -> None:
        """Before the process exits. Unless that must be ``at_once``, no result is left behind."""
        if backlog := self._backlog.peek():
            backlog.wait(self._lease_seconds, for_results=not at_once)
