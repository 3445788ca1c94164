"""Answering a message: claim its job, and see it through under a lease."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from ... import log_context
from ...errors import DatabaseUnavailable, SetupError
from ...process import PerProcess
from ...store.db.columns import JobDocument
from ...store.db.database import DatabaseRefused, read_clock
from ...store.queries import jobs, outbox
from ...store.tables.job_details import JobKind, StepDetails
from ...store.tables.records import Job, Run
from ...values.clock import SECOND, Clock, micros
from ...values.formats import MissingKey, NewerFormat, Unreadable
from ..core import Engine
from .attempt import Attempt
from .backlog import Backlog, Waiting
from .delivery import Claimed, Delivery, TaskInHand
from .endings import TaskResult
from .faults import report_error
from .leases import LeaseKeeper
from .record import pause_while_missing
from .recording import Recorder

log = log_context.get_logger(__name__)

# Clocks differ a little, so a countdown this early is waited out rather than published again.
_EARLY_ENOUGH_TO_WAIT = SECOND // 4


class Executor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._database = engine.database
        self._lease_seconds = engine.context.settings.lease_seconds
        self._keeper = PerProcess(lambda: LeaseKeeper(self._database, self._lease_seconds))
        self._backlog = PerProcess(lambda: Backlog(self._database))

    @property
    def keeper(self) -> LeaseKeeper:
        return self._keeper.get()

    def execute(self, delivery: Delivery) -> TaskResult:
        tokens: list[int] = []
        task = TaskInHand(delivery, self._hand_back_later)
        try:
            result = self._execute(delivery, tokens, task)
            joined = result.joined_chord
            while claimed := task.next:
                job, task.next = claimed.job, None
                delivery, tokens = replace(delivery, job_id=job.id), [job.claim or 0]
                if task.was_held_up and not (claimed := self._read_again(job)):
                    break
                if job.kind is JobKind.STEP:
                    message, about = "Workflow %s, %s: runs inline in task %s.", log_context.about_job(job)
                    log.info(message, job.run_id, job.details.label, job.task_id, extra=about)
                result = self._attempt(claimed, task)
            return replace(result, joined_chord=joined) if joined else result
        except Unreadable as error:
            return self._leave_to_others(delivery, tokens, error)
        except (DatabaseUnavailable, SetupError):
            raise
        except Exception as error:  # never a handler's
            report_error(f"run job {delivery.job_id!r}", delivery.run_id, error)
            raise

    def _execute(self, delivery: Delivery, tokens: list[int], task: TaskInHand) -> TaskResult:
        backlog = self._backlog.get()
        if outage := backlog.outage:
            return self._postpone(delivery, None, outage)
        if waiting := backlog.in_the_way_of(delivery.run_id):
            return self._postpone(delivery, None, waiting.error, min(max(waiting.seconds / 4, 0.5), 5))
        try:
            claimed = self._claim(delivery, tokens)
        except DatabaseUnavailable as error:
            return self._postpone(delivery, tokens, error)
        if claimed is None:
            return TaskResult("skipped")
        job, run, clock = claimed
        if job.kind is JobKind.NEWER:
            raise NewerFormat("The job is of a newer release. Upgrade queuety_celery here.")
        if job.details.encrypted:
            with self._database.using_keys():
                JobDocument.decrypt(job.details.encrypted)  # which raises, and names the key
        if not delivery.in_chord:
            job = job.outside_chord()
        result = self._attempt(Claimed(job, run, clock), task)
        joined = job.details.joins if isinstance(job.details, StepDetails) else None
        return replace(result, joined_chord=joined) if joined else result

    def _attempt(self, claimed: Claimed, task: TaskInHand) -> TaskResult:
        recorder = Recorder(self._engine, self.keeper, self._backlog.get(), claimed, task)
        return Attempt(self._engine, recorder, claimed, task).run()

    def _read_again(self, job: Job) -> Claimed | None:
        try:
            found = self._database.run_autocommit(lambda db: jobs.run_if_mine(db, job), patience=0)
        except DatabaseUnavailable:
            self._hand_back_later(job)
            return None
        return found and Claimed(job, *found)

    def _hand_back_later(self, job: Job) -> None:
        hand_back = partial(_hand_back, run_id=job.run_id, job_id=job.id, tokens=[job.claim or 0], pause=0)
        error = DatabaseUnavailable("A claimed job could not start.")
        self._backlog.get().add(Waiting(partial(self._database.run_autocommit, hand_back, patience=0), error))

    def _leave_to_others(self, delivery: Delivery, tokens: list[int], error: Unreadable) -> TaskResult:
        """As for a missing handler, but without end: this process cannot even write that the run failed."""
        lacks_key = f"{delivery.worker} could not read it. {error}" if isinstance(error, MissingKey) else None
        leave = partial(
            jobs.leave_to_others, run_id=delivery.run_id, job_id=delivery.job_id, lacks_key=lacks_key
        )
        if self._database.transact(
            lambda db: any(leave(db, token=one, pause=pause_while_missing) for one in tokens)
        ):
            report_error(f"run job {delivery.job_id!r}", delivery.run_id, error)
        return TaskResult("not started", error, retry=True)

    def _postpone(
        self, delivery: Delivery, tokens: list[int] | None, error: Exception, pause: float = 0
    ) -> TaskResult:
        """The message is spent, so the relay must publish another. With ``tokens``, it may be claimed."""
        hand_back = partial(
            _hand_back, run_id=delivery.run_id, job_id=delivery.job_id, tokens=tokens or [], pause=pause
        )
        backlog = self._backlog.get()
        if tokens is not None and not backlog.outage:
            message = "Workflow %s waits for its job to start. %s"
            log.warning(message, delivery.run_id, error, extra=log_context.about(delivery.run_id))
        in_doubt = tokens is not None and not isinstance(error, DatabaseRefused)
        backlog.add(
            Waiting(partial(self._database.run_autocommit, hand_back, patience=0), error),
            forgettable=not in_doubt,
        )
        # A new error, since raising one object again and again makes its traceback grow.
        return TaskResult("postponed", DatabaseUnavailable(str(error)), retry=True)

    def after_outage(self, write: Callable[[], object], error: Exception) -> None:
        self._backlog.get().add(Waiting(write, error), forgettable=True)

    def finish_backlog(self, *, at_once: bool) -> None:
        """Before the process exits. Unless that must be ``at_once``, no result is left behind."""
        if backlog := self._backlog.peek():
            backlog.wait(self._lease_seconds, for_results=not at_once)

    def _claim(self, delivery: Delivery, tokens: list[int]) -> tuple[Job, Run, Clock] | None:
        """Each try adds a token of its own: an earlier one may have claimed the job, and lost it since."""
        run_id, job_id, lease = delivery.run_id, delivery.job_id, micros(self._lease_seconds)

        def claim(db: Connection) -> tuple[Job, Run, Clock] | None:
            tokens.append(secrets.randbits(62))
            *earlier, token = tokens
            return jobs.claim(db, run_id, job_id, token, lease, delivery.worker, delivery.task_id, earlier)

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


def _hand_back(db: Connection, run_id: int, job_id: str, tokens: list[int], pause: float) -> None:
    for token in tokens:
        jobs.unclaim(db, run_id, job_id, token)
    early_by = jobs.until_due(db, run_id, job_id)
    if early_by is not None:
        outbox.mark_unsent(db, run_id, job_id, read_clock(db).reading + max(early_by, micros(pause)))
