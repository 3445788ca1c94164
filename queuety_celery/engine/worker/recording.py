"""Getting the end of an attempt into the database, whatever stands in the way."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ... import log_context
from ...errors import DatabaseUnavailable, WorkflowNotFound
from ...store.queries import allowances, jobs
from ...store.tables.records import Job
from ...values.formats import Unreadable
from ..core import Engine
from ..flow.fanout import ChordPart
from ..transaction.change import Change, LeaseLost, Outdated, Transaction
from . import faults
from .backlog import Backlog, Waiting
from .delivery import Claimed, TaskInHand
from .endings import DISCARDED, Ending, Endings, TaskResult, Write
from .faults import Fault
from .leases import LeaseKeeper
from .shared_transaction import SharedTransaction
from .work import WORK

log = log_context.get_logger(__name__)

T = TypeVar("T")

# Enough to repeat a deadlock's victim, and less than one wait for a lock.
_PATIENCE_SECONDS = 1


class Recorder(Endings):
    """Keeps the job's lease until its ending is committed, or can never be."""

    def __init__(
        self, engine: Engine, keeper: LeaseKeeper, backlog: Backlog, claimed: Claimed, task: TaskInHand
    ) -> None:
        job, run, clock = claimed
        super().__init__(job, keeper, keeper.hold(job), clock)
        self._engine = engine
        self._backlog = backlog
        self._task = task
        # As read at the claim. Writing that saves reading it again, unless it has changed.
        self._claimed_run = None if WORK[job.kind].shares_run else run
        self._enters_steps = True
        self._is_waiting = False
        self._counted_ticket: int | None = None

    @property
    def is_in_its_task(self) -> bool:
        """False once the task has ended, and left the result to the backlog."""
        return not self._is_waiting

    def count_claim(self) -> bool:
        """Against its rates. False if an earlier claim has used up what was reserved for the job."""
        ticket = self.job.details.ticket
        if ticket is None or not ticket.claims:
            return True
        if (
            self._engine.database.run_autocommit(lambda db: allowances.claim(db, ticket.number))
            < ticket.claims
        ):
            return False
        self._counted_ticket = ticket.number
        return True

    def record(self, ending: Ending) -> TaskResult:
        self._ending = ending
        try:
            return self._end()
        except Exception as error:
            if not _passes_with_time(error):
                raise
            self._wait(error)
            return TaskResult("finished; it will be recorded when the database takes it")

    def _end(self) -> TaskResult:
        while True:
            try:
                result = self._ending()
            except (LeaseLost, WorkflowNotFound):
                result = DISCARDED
            except Exception as error:
                if _passes_with_time(error):
                    raise
                if self._settle_for_less(error):
                    continue
                self.keeper.release(self.lease)
                raise
            self.keeper.release(self.lease)
            return result

    def _settle_for_less(self, error: Exception) -> bool:
        """The error may lie in the step that follows, and must not cost this one its result."""
        if self._has_given_up or isinstance(error, Unreadable):
            return False
        if self._enters_steps and self.job.handler is not None:
            self._enters_steps = False
        else:
            self._ending = self.after_engine_error(error)
        return True

    def _wait(self, error: Exception) -> None:
        job = self.job
        if self._backlog.in_the_way_of(job.run_id) is None:
            message = "Workflow %s waits to record a result. %s"
            log.warning(message, job.run_id, error, extra=log_context.about_job(job))
        # Its task ends now, so it cannot report to a chord.
        self.job, self._is_waiting = job.outside_chord(), True
        if type(error) is not DatabaseUnavailable:  # which would refuse this too, and perhaps slowly
            self.keeper.renew(
                self.lease, details=job.with_details(unrecorded=str(error)).details.to_document()
            )
        self._backlog.add(Waiting(self._end, error, job.run_id))

    def commit(self, write: Callable[[Change], T], shared: SharedTransaction | None = None) -> T:
        def in_transaction(tx: Transaction) -> T:
            tx.on_worker, tx.enters_steps, tx.slots.claimed = True, self._enters_steps, self._counted_ticket
            # One caller may hold many runs, and a wait for each would use up the worker.
            tx.waits_for_runs = not (self._is_waiting or self._backlog.has_met_a_lock)
            run, self._claimed_run = self._claimed_run, None
            if run is not None and tx.waits_for_runs and shared is None:
                return write(Change(tx, run, self._clock, locked=False))
            return write(tx.lock(self.job.run_id))

        own = partial(self._engine.database.transact, patience=0 if self._is_waiting else _PATIENCE_SECONDS)
        with log_context.working_on(self.job.run_id, self.job.details.step, self.job.attempt):
            try:
                return self._engine.write(in_transaction, transact=shared.commit_after if shared else own)
            except Outdated:
                return self._engine.write(in_transaction, transact=own)

    def end_with(self, write: Write, shared: SharedTransaction | None = None) -> ChordPart | None:
        return self.commit(write, shared)

    def end_in_success(self, write: Write, shared: SharedTransaction | None) -> ChordPart | None:
        def write_and_go_on(change: Change) -> ChordPart | None:
            if self.is_in_its_task:
                self._task.offer_next_step(change, self.job)
            return write(change)

        return self.commit(write_and_go_on, shared)

    def give_back(self, job: Job, pause: int) -> None:
        """It needs no lock on the run. If an unanswered COMMIT worked after all, this does nothing."""
        self._engine.database.run_autocommit(lambda db: jobs.give_back_if_mine(db, job, pause))


def _passes_with_time(error: Exception) -> bool:
    return faults.of_engine_error(error) is Fault.ENVIRONMENT and not isinstance(error, Unreadable)
