"""What differs between the kinds of job that run a handler. Claims, leases and attempts do not."""

from typing import Any, Generic

from ...errors import PermanentError
from ...model import WorkflowStatus
from ...steps.base import Signal
from ...steps.outcomes import Advance, Fail
from ...store.queries import signals, snapshots
from ...store.tables.job_details import (
    PAUSED_JOBS,
    STEP_JOBS,
    BatchDetails,
    BranchDetails,
    JobDetails,
    JobKind,
    ReminderDetails,
    SignalDetails,
    StartDetails,
    StepDetails,
    UndoDetails,
    WakeDetails,
)
from ...store.tables.records import D, Job, Run
from ...values import codec
from ...values.state import LazyState
from ..flow import advance, batches, deadline, failure, fanout, on_signal, starting, waits
from ..flow.fanout import ChordPart
from ..transaction.change import Change
from ..transaction.view import View

Arguments = tuple[str, Any, tuple[Any, ...]]
"""The method that a class needs, the state, and what follows it."""


class Refused(PermanentError):
    """The handler returned something that the run cannot take. Its text is the run's error as it stands."""

    def __init__(self, error: str, undo: bool = True) -> None:
        super().__init__(error)
        self.undo = undo


def _accepted(outcome: Advance | Fail) -> Advance:
    if isinstance(outcome, Fail):
        raise Refused(outcome.error, outcome.undo)
    return outcome


class Work(Generic[D]):
    shares_run = False
    """Whether other jobs of the run are likely to finish while this one works."""

    def is_current(self, run: Run, job: Job[D]) -> bool:
        """Whether the run still has a use for this job's result."""
        return job.activation == run.ledger.activation

    def is_wanted(self, run: Run, job: Job[D]) -> bool:
        """Whether the job may start, or be tried again."""
        return self.is_current(run, job) and (
            (run.live and not run.visit.leaving) or job.kind not in STEP_JOBS
        )

    def may_start(self, run: Run, job: Job[D], now: int) -> bool:
        held = run.status is WorkflowStatus.PAUSED or deadline.has_passed(run, now)
        return self.is_wanted(run, job) and not (held and job.kind in PAUSED_JOBS)

    def about(self, view: View, job: Job[D]) -> dict[str, Any]:
        """Which step the job's events are about."""
        return {
            "step_name": job.details.step,
            "step_index": view.definition.index_of.get(job.details.step or ""),
        }

    def arguments(self, view: View, job: Job[D]) -> Arguments:
        raise NotImplementedError

    def accept(self, view: View, job: Job[D], value: Any) -> Any:
        """Turn the handler's value into a result, before any lock is taken."""
        return None

    def succeed(self, change: Change, job: Job[D], result: Any, facts: dict[str, Any]) -> ChordPart | None:
        raise NotImplementedError

    def give_up(self, change: Change, job: Job[D], problem: Fail) -> ChordPart | None:
        """The job is out of attempts."""
        failure.fail(change, problem)
        return None


class StepWork(Work[StepDetails]):
    def arguments(self, view: View, job: Job[StepDetails]) -> Arguments:
        return view.step.method, view.values(view.run.entries), view.step.arguments(view)

    def accept(self, view: View, job: Job[StepDetails], value: Any) -> Advance:
        outcome = view.step.finish(view, value)
        return _accepted(advance.vet(view, outcome) if isinstance(outcome, Advance) else outcome)

    def succeed(self, change: Change, job: Job[StepDetails], result: Advance, facts: dict[str, Any]) -> None:
        advance.settle(change, result, facts)


class FanWork(Work[D]):
    shares_run = True

    def is_current(self, run: Run, job: Job[D]) -> bool:
        return super().is_current(run, job) and run.visit.fan is not None and not run.visit.fan.has_settled()


class BatchWork(FanWork[BatchDetails]):
    """Its items are attempted and recorded as branches. This is for what befalls the batch as a whole."""

    def about(self, view: View, job: Job[BatchDetails]) -> dict[str, Any]:
        return {
            **super().about(view, job),
            "branch": job.details.branch,
            "last_branch": job.details.last_branch,
        }

    def give_up(self, change: Change, job: Job[BatchDetails], problem: Fail) -> None:
        if problem.undo:  # one item may be to blame
            batches.break_up(change, job, [], alone=True)
        else:
            failure.fail(change, problem)


class BranchWork(FanWork[BranchDetails]):
    def about(self, view: View, job: Job[BranchDetails]) -> dict[str, Any]:
        return {**super().about(view, job), "branch": job.details.branch}

    def arguments(self, view: View, job: Job[BranchDetails]) -> Arguments:
        details = job.details
        item = () if details.item is None else (codec.decode(details.item), details.branch)
        return view.step.branch_method, LazyState(view.state), item

    def accept(self, view: View, job: Job[BranchDetails], value: Any) -> str:
        return view.step.branch_output(value)

    def succeed(
        self, change: Change, job: Job[BranchDetails], result: str, facts: dict[str, Any]
    ) -> ChordPart | None:
        return fanout.branch_ended(
            change, job.details.branch, result, facts, in_chord=bool(job.details.chord)
        )

    def give_up(self, change: Change, job: Job[BranchDetails], problem: Fail) -> ChordPart | None:
        return fanout.branch_ended(change, job.details.branch, problem, {}, in_chord=bool(job.details.chord))


class SignalWork(Work[SignalDetails]):
    def about(self, view: View, job: Job[SignalDetails]) -> dict[str, Any]:
        return {"note": f"in the signal {job.details.step}"}

    def _signal(self, view: View, job: Job[SignalDetails]) -> Signal:
        return Signal(*view.query(lambda db: signals.read(db, job.run_id, job.details.number)))

    def arguments(self, view: View, job: Job[SignalDetails]) -> Arguments:
        return "handle", view.values(view.run.entries), (codec.decode(self._signal(view, job).data),)

    def accept(self, view: View, job: Job[SignalDetails], value: Any) -> Advance:
        returned = Advance.returning(value)
        has_key = view.definition.signal_handlers[job.details.step]["result_key"]
        data = on_signal.merged_data(view, self._signal(view, job)) if has_key else {}
        return _accepted(on_signal.vet(view, Advance({**data, **returned.output}, returned.goto)))

    def succeed(
        self, change: Change, job: Job[SignalDetails], result: Advance, facts: dict[str, Any]
    ) -> None:
        on_signal.finish(change, job.details.step, job.details.number, result, facts)
        advance.proceed(change)

    def give_up(self, change: Change, job: Job[SignalDetails], problem: Fail) -> None:
        failure.fail(change, problem, by_step=False, where=f" (in the signal {job.details.step!r})")


class ReminderWork(Work[ReminderDetails]):
    def is_current(self, run: Run, job: Job[ReminderDetails]) -> bool:
        return super().is_current(run, job) and run.live and run.visit.wait is not None

    def about(self, view: View, job: Job[ReminderDetails]) -> dict[str, Any]:
        return {**super().about(view, job), "note": f"the reminder {job.handler}"}

    def arguments(self, view: View, job: Job[ReminderDetails]) -> Arguments:
        return "handle", view.values(view.run.entries), ()

    def succeed(self, change: Change, job: Job[ReminderDetails], result: None, facts: dict[str, Any]) -> None:
        change.record("reminder_completed", **self.about(change, job), **facts)

    def give_up(self, change: Change, job: Job[ReminderDetails], problem: Fail) -> None:
        change.record("reminder_failed", **self.about(change, job), error=problem.error)


class StartWork(Work[StartDetails]):
    def is_current(self, run: Run, job: Job[StartDetails]) -> bool:
        return job.id == run.ledger.start_job

    def succeed(self, change: Change, job: Job[StartDetails], result: None, facts: dict[str, Any]) -> None:
        if starting.finish(change, job):
            advance.release_parked(change)
            advance.proceed(change)

    def give_up(self, change: Change, job: Job[StartDetails], problem: Fail) -> None:
        failure.fail(change, problem, by_step=False)


class WakeWork(Work[JobDetails]):
    """It has no handler, and whatever it finds to do is right at any time."""

    shares_run = True

    def is_current(self, run: Run, job: Job[JobDetails]) -> bool:
        return True

    def succeed(self, change: Change, job: Job[JobDetails], result: None, facts: dict[str, Any]) -> None:
        if isinstance(job.details, WakeDetails):
            waits.count_ending(change, job.details.ended)
        advance.proceed(change)


class FollowUpWork(WakeWork):
    def succeed(self, change: Change, job: Job[Any], result: None, facts: dict[str, Any]) -> None:
        advance.follow_up(change, job.details)


class UndoWork(Work[UndoDetails]):
    """A compensation or a hook."""

    def is_current(self, run: Run, job: Job[UndoDetails]) -> bool:
        return True

    def arguments(self, view: View, job: Job[UndoDetails]) -> Arguments:
        entries = view.query(lambda db: snapshots.state_of(db, job.run_id, job.details.position))
        return "handle", view.values(entries), ()

    def succeed(self, change: Change, job: Job[UndoDetails], result: None, facts: dict[str, Any]) -> None:
        snapshots.settle(change.db, job.run_id, job.details.position, None)
        change.record(f"{self._noun(job)}_completed", **self.about(change, job), **facts)

    def give_up(self, change: Change, job: Job[UndoDetails], problem: Fail) -> None:
        noun, error = self._noun(job), problem.error
        shown = f"The {noun} for {job.details.step!r} ({job.handler}) failed: {error}"
        snapshots.settle(change.db, job.run_id, job.details.position, shown)
        change.record(f"{noun}_failed", **self.about(change, job), error=error)
        change.log_error(
            job.details.step, "Workflow %s (%s): %s", job.run_id, change.definition.plan.name, shown
        )

    def _noun(self, job: Job[UndoDetails]) -> str:
        return "hook" if job.details.is_hook else "compensation"


WORK: dict[JobKind, Work[Any]] = {
    JobKind.STEP: StepWork(),
    JobKind.BRANCH: BranchWork(),
    JobKind.BATCH: BatchWork(),
    JobKind.UNDO: UndoWork(),
    JobKind.SIGNAL: SignalWork(),
    JobKind.REMINDER: ReminderWork(),
    JobKind.START: StartWork(),
    JobKind.DEADLINE: WakeWork(),
    JobKind.TIMEOUT: WakeWork(),
    JobKind.WAKE: WakeWork(),
    JobKind.FOLLOW_UP: FollowUpWork(),
}
