"""Answering a message: claim its job, and see it through under a lease."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from ...errors import DatabaseUnavailable, SetupError
from ...process import PerProcess
from ...store.db.database import read_clock
from ...store.queries import jobs, outbox
from ...store.tables.job_details import StepDetails
from ...store.tables.records import Job, Run
from ...values.clock import SECOND, Clock, micros
from ...values.formats import NewerFormat
from ..core import Engine
from .attempt import Attempt, TaskResult
from .backlog import OutageBacklog
from .faults import report_error
from .leases import LeaseKeeper
from .record import pause_while_missing

# Clocks differ a little, so a countdown this early is waited out rather than published again.
_EARLY_ENOUGH_TO_WAIT = SECOND // 4


@dataclass(frozen=True)
class Delivery:
    run_id: int
    job_id: str
    task_id: str
    worker: str
    in_chord: bool = False


class Executor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._database = engine.database
        self._lease_seconds = engine.context.settings.lease_seconds
        self._keeper = PerProcess(lambda: LeaseKeeper(self._database, self._lease_seconds))
        self._backlog = PerProcess(lambda: OutageBacklog(self._database))

    def execute(self, delivery: Delivery) -> TaskResult:
        token = secrets.randbits(62)
        try:
            return self._execute(delivery, token)
        except NewerFormat as error:
            return self._leave_to_newer_worker(delivery, token, error)
        except (DatabaseUnavailable, SetupError):
            raise
        except Exception as error:  # never a handler's
            report_error(f"run job {delivery.job_id!r}", delivery.run_id, error)
            raise

    def _execute(self, delivery: Delivery, token: int) -> TaskResult:
        backlog = self._backlog.get()
        try:
            if outage := backlog.outage:
                raise DatabaseUnavailable(outage)
            claimed = self._claim(delivery, token)
        except DatabaseUnavailable as error:
            backlog.add(lambda: self._database.run(lambda db: _hand_back(db, delivery, token)))
            return TaskResult("postponed", error, retry=True)
        if claimed is None:
            return TaskResult("skipped")
        job, run, clock = claimed
        if not delivery.in_chord:
            job = job.outside_chord()
        result = Attempt(self._engine, self._keeper.get(), backlog, job, run, clock).run()
        joined = job.details.joins if isinstance(job.details, StepDetails) else None
        return replace(result, joined_chord=joined) if joined else result

    def _leave_to_newer_worker(self, delivery: Delivery, token: int, error: NewerFormat) -> TaskResult:
        """As for a missing handler, but without end: this release cannot even write that the run failed."""
        job = (delivery.run_id, delivery.job_id, token)
        if self._database.transact(lambda db: jobs.leave_to_newer_worker(db, *job, pause_while_missing)):
            report_error(f"run job {delivery.job_id!r}", delivery.run_id, error)
        return TaskResult("not started", error, retry=True)

    def after_outage(self, write: Callable[[], object]) -> None:
        self._backlog.get().add(write)

    def finish_backlog(self) -> None:
        """Before the process exits, give results that are waiting for the database one lease to get there."""
        if backlog := self._backlog.peek():
            backlog.wait(self._lease_seconds)

    def _claim(self, delivery: Delivery, token: int) -> tuple[Job, Run, Clock] | None:
        run_id, job_id, lease = delivery.run_id, delivery.job_id, micros(self._lease_seconds)
        tries = 0

        def claim(db: Connection) -> tuple[Job, Run, Clock] | None:
            nonlocal tries
            tries += 1
            return jobs.claim(
                db, run_id, job_id, token, lease, delivery.worker, delivery.task_id, again=tries > 1
            )

        if claimed := self._database.run(claim):
            return claimed
        early_by = self._database.run(lambda db: jobs.until_due(db, run_id, job_id))
        if early_by is None:
            return None
        if early_by <= _EARLY_ENOUGH_TO_WAIT:
            time.sleep(max(early_by, 0) / SECOND)
            if claimed := self._database.run(claim):
                return claimed
        self._database.run(lambda db: outbox.mark_unsent(db, run_id, job_id, read_clock(db).now() + early_by))
        return None


def _hand_back(db: Connection, delivery: Delivery, token: int) -> None:
    """The message is spent, so the relay must publish another. The claim may or may not have been made."""
    jobs.unclaim(db, delivery.run_id, delivery.job_id, token)
    early_by = jobs.until_due(db, delivery.run_id, delivery.job_id)
    if early_by is not None:
        outbox.mark_unsent(db, delivery.run_id, delivery.job_id, read_clock(db).reading + max(early_by, 0))
