"""One attempt at a claimed job: decide whether it may start, call its handler, and commit the result."""

import time
from contextlib import closing
from functools import partial

from .. import log_context
from ..engine import limits
from ..engine.core import Engine
from ..engine.transaction import Change, LeaseLost, Outdated, Transaction
from ..engine.view import View
from ..errors import DatabaseUnavailable, WorkflowNotFound
from ..store.queries import allowances, jobs
from ..store.tables.job import BatchJob, DelayJob, Job, JoinJob, StepJob
from ..values.formats import Unreadable
from . import batch, faults, recording, results
from .backlog import Backlog, Waiting
from .delivery import Claimed, Delivery, TaskResult
from .handler_call import HandlerCaller
from .inline import InlineClaims
from .job_kinds import KINDS
from .leases import LeaseKeeper
from .recording import MOST_ATTEMPTS_WITHOUT_HANDLER
from .results import ItemsEnded, NotStarted, Result, Returned, Succeeded
from .shared_transaction import SharedTransaction

log = log_context.get_logger(__name__)

# Enough to repeat a deadlock's victim, and less than one wait for a lock.
_PATIENCE_SECONDS = 1


class _Unwanted(Exception):
    """The run has no use for the result, so a transactional handler's writes must not commit."""


class Attempt:
    """It keeps the job's lease until the result is committed, or never can be."""

    def __init__(
        self, engine: Engine, keeper: LeaseKeeper, backlog: Backlog, claimed: Claimed, delivery: Delivery
    ) -> None:
        self._engine = engine
        self._keeper = keeper
        self._backlog = backlog
        self._delivery = delivery
        self._job, run, self._clock = self._claimed = claimed
        self._kind = KINDS[type(self._job)]
        self._lease = keeper.hold(self._job)
        self._caller = HandlerCaller(engine, self._lease, delivery)
        # Writing the run as it was at the claim saves reading it again, unless it has changed.
        self._unlocked_run = None if self._kind.shares_run else run
        self._enters_steps = True
        self._has_given_up = False
        self._is_in_backlog = False
        self.inline: InlineClaims | None = None
        """Set if a commit has tried to claim the task's next job."""

    def run(self) -> TaskResult:
        try:
            with closing(self._caller):
                self._result = self._perform()
                return self._record()
        except Exception as error:
            if faults.passes_with_time(error):
                return self._leave_to_backlog(error)
            self._keeper.release(self._lease)
            raise
        except BaseException:
            self._keeper.release(self._lease)
            self._lease.surrender()
            raise

    def _perform(self) -> Result:
        job, run, clock = self._claimed
        if self._delivery.unreadable:
            raise self._delivery.unreadable
        if not self._kind.may_start(run, job, clock.reading):
            return NotStarted()
        try:
            self._view = View(self._engine.context, run, clock, self._caller.read, on_worker=True)
            return self._call(self._view, job)
        except Unreadable:
            raise
        except Exception as error:  # never the handler's own
            return self._result_of(job, error)

    def _call(self, view: View, job: Job) -> Result:
        if job.handler is None:
            if job.attempt > MOST_ATTEMPTS_WITHOUT_HANDLER:
                return results.OutOfAttempts()
            return Returned(None) if self._count_against_rates() else NotStarted()
        handler = view.context.registry.get(job.handler)
        if handler is None:
            return results.HandlerMissing()
        if handler.queue and view.lane(job.handler, job.options)[0] != job.queue:
            return NotStarted()  # it was queued by a process that did not know the handler's queue
        if isinstance(job, BatchJob):
            return batch.run(self._caller, view, job, handler)
        if handler.is_out_of_attempts(job.attempt, job.lost, view.definition.plan.max_attempts):
            return results.OutOfAttempts()
        # It lacks its slots after a back-off, or if a caller or a process with other code queued it.
        if any(not job.ticket or limit.name not in job.ticket.allowances for limit in handler.limits):
            if problem := limits.problem_with(view, job):
                raise results.Unacceptable(problem)
            return NotStarted()
        if job.ticket and limits.is_shut_out(view, job):
            return NotStarted()
        arguments = self._kind.arguments(view, job)
        return (
            self._caller.call(view, job, handler, arguments) if self._count_against_rates() else NotStarted()
        )

    def _count_against_rates(self) -> bool:
        """False if an earlier claim has used up what was reserved for the job."""
        ticket = self._job.ticket
        if ticket is None or not ticket.claims:
            return True
        counted = self._engine.database.run_autocommit(lambda db: allowances.claim(db, ticket.number))
        if counted < ticket.claims:
            return False
        self._job = self._job.changed(ticket=ticket._replace(claims=0))  # none is left to give back
        return True

    def _record(self) -> TaskResult:
        """Commit the result or, if that fails, the next best thing. It can be repeated after an outage."""
        while True:
            shared = self._caller.shared
            try:
                if isinstance(result := self._result, Returned):
                    self._result = self._kind.accepted(self._view, self._job, result)
                task_result = self._commit(self._result, shared)
            except (LeaseLost, WorkflowNotFound):
                task_result = TaskResult("discarded: this worker no longer holds the job")
            except Exception as error:
                self._caller.close()
                if self._fall_back(error, lost_writes=shared is not None):
                    continue
                if not faults.passes_with_time(error):
                    self._keeper.release(self._lease)
                raise
            self._keeper.release(self._lease)
            return task_result

    def _fall_back(self, error: Exception, *, lost_writes: bool) -> bool:
        """Choose what to commit after this error. False if there is nothing, or nothing yet."""
        result, job = self._result, self._lease.job
        if isinstance(error, Unreadable):
            return False
        if lost_writes and isinstance(result, ItemsEnded):  # a transactional batch commits item by item
            item = result.items[0][0]
            result.items = [(item, self._result_of(item, error))]
        elif lost_writes:
            self._result = self._result_of(job, error)
        elif self._has_given_up or faults.passes_with_time(error):
            return False
        elif self._enters_steps and job.handler is not None and not isinstance(result, Returned):
            # The error may lie in the next step, and must not cost this one its result.
            self._enters_steps = False
        else:
            self._result, self._has_given_up = self._result_of(job, error), True
        return True

    def _result_of(self, job: Job, error: Exception) -> Result:
        if isinstance(error, _Unwanted):
            return results.Dropped(self._caller.duration)
        now, caller = self._clock.now(), self._caller
        return results.of_engine_error(
            job,
            error,
            now,
            caller.privacy(self._claimed.run),
            caller.duration,
            has_returned=caller.has_returned,
        )

    def _commit(self, result: Result, shared: SharedTransaction | None) -> TaskResult:
        engine, job = self._engine, self._job
        if isinstance(result, results.Interrupted) and not (result.must_be_noted or result.doubt):
            # It needs no lock on the run. If an unanswered COMMIT worked after all, this does nothing.
            engine.database.run_autocommit(lambda db: jobs.give_back_if_mine(db, result.job, result.pause))
            return TaskResult("interrupted", result.error, retry=True)

        def write(tx: Transaction) -> TaskResult:
            tx.on_worker, tx.enters_steps = True, self._enters_steps
            # One caller may hold many runs, and a wait for each would use up the worker.
            has_met_a_lock = self._backlog.results and self._backlog.has_met_a_lock
            tx.waits_for_runs = not (self._is_in_backlog or has_met_a_lock)
            run, self._unlocked_run = self._unlocked_run, None
            if run and tx.waits_for_runs and shared is None:
                change = Change(tx, run, self._clock, locked=False)
            else:
                change = tx.lock(job.run_id)
            if shared and not self._kind.is_current(change.run, job):
                raise _Unwanted
            if not self._is_in_backlog and self._may_go_inline(change, result):
                self.inline = self.inline or InlineClaims(self._delivery, job)
                tx.claim_inline = self.inline.claim
            return recording.record(change, job, result)

        own = partial(engine.database.transact, patience=0 if self._is_in_backlog else _PATIENCE_SECONDS)
        with log_context.working_on(job.run_id, job.step, job.attempt):
            try:
                return engine.write(write, transact=shared.commit_after if shared else own)
            except Outdated:
                return engine.write(write, transact=own)

    def _may_go_inline(self, change: Change, result: Result) -> bool:
        if not isinstance(result, ItemsEnded):
            own = change.definition.plan.inline_seconds
            seconds = change.context.settings.inline_seconds if own is None else own
            is_step = isinstance(result, Succeeded) and isinstance(self._job, StepJob | DelayJob | JoinJob)
            if not is_step or time.monotonic() - self._delivery.started_at >= seconds:
                return False
        return self._delivery.may_go_on()

    def _leave_to_backlog(self, error: Exception) -> TaskResult:
        job, self._is_in_backlog = self._lease.job, True
        if self._backlog.in_the_way_of(job.run_id) is None:
            about = log_context.about_job(job)
            log.warning("Workflow %s waits to record a result. %s", job.run_id, error, extra=about)
        if type(error) is not DatabaseUnavailable:  # which would refuse this too, and perhaps slowly
            self._lease.renew(details=jobs.dump_details(job.changed(unrecorded=str(error))))
        self._backlog.add(Waiting(self._record, error, job.run_id))
        return TaskResult("finished; it will be recorded when the database takes it")
