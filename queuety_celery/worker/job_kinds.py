"""What differs between the kinds of job. Claims, leases and attempts are the same for all."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from ..engine import advance, compensation, deadline, failing, on_signal, queueing, starting, strays
from ..engine.transaction import Change
from ..engine.view import View
from ..engine.visits import fan_out
from ..failure import Failure, FailureKind
from ..model import WorkflowStatus
from ..steps.outcomes import Advance, Replacement, Signal
from ..store.queries import signals, snapshots
from ..store.queries.snapshots import SnapshotStatus
from ..store.tables import job as jobs
from ..store.tables.job import BatchJob, BranchJob, CompensationJob, Job, ReminderJob, SignalJob, StartJob
from ..store.tables.run import Run
from ..values import codec
from ..values.state import NEXT_STEP, LazyState
from .results import Returned, Succeeded, Unacceptable

J = TypeVar("J", bound=Job)


class Arguments(NamedTuple):
    state: Any
    extra: tuple[Any, ...] = ()
    method: str = "handle"
    """The one that a class needs in order to be the handler."""


class Kind(Generic[J]):
    shares_run = False
    """Whether other jobs of the run are likely to finish while this one works."""

    def is_current(self, run: Run, job: J) -> bool:
        """Whether the run still has a use for this job's result."""
        return job.visit == run.visit.number

    def is_wanted(self, run: Run, job: J) -> bool:
        """Whether the job may be tried, now or later."""
        goes_forward = run.live and not run.visit.exit
        return self.is_current(run, job) and (goes_forward or not isinstance(job, jobs.FORWARD_JOBS))

    def may_start(self, run: Run, job: J, now: int) -> bool:
        if run.signals_waiting and run.takes_signal_first and isinstance(job, jobs.ATTEMPT_JOBS):
            return False
        return self.may_go_on(run, job, now)

    def may_go_on(self, run: Run, job: J, now: int) -> bool:
        is_held = run.status is WorkflowStatus.PAUSED or (run.deadline_at and deadline.has_passed(run, now))
        is_free = not (run.has_lost_slots or (is_held and isinstance(job, jobs.PAUSED_JOBS)))
        return is_free and self.is_wanted(run, job)

    def about(self, view: View, job: J) -> dict[str, Any]:
        """Which step the job's events are about."""
        return {"step_name": job.step, "step_index": view.definition.index_of.get(job.step or "")}

    def arguments(self, view: View, job: J) -> Arguments:
        return Arguments(view.values(view.run.entries))

    def accepted(self, view: View, job: J, returned: Returned) -> Succeeded:
        value = returned.value
        accepted = value if isinstance(value, Replacement) else self.accept(view, job, value)
        return Succeeded(accepted, returned.duration, returned.is_cut_short)

    def accept(self, view: View, job: J, value: Any) -> Any:
        """Check and encode the handler's value, before any lock is taken."""
        return None

    def succeed(self, change: Change, job: J, accepted: Any, facts: dict[str, Any]) -> None:
        raise NotImplementedError

    def give_up(self, change: Change, job: J, failure: Failure) -> None:
        """The job is out of attempts."""
        failing.fail_step(change, failure)


def _unless_refused(outcome: Advance | Failure) -> Advance:
    if isinstance(outcome, Failure):
        raise Unacceptable(outcome)
    return outcome


class StepKind(Kind[Job]):
    """A job whose success completes its step."""

    def arguments(self, view: View, job: Job) -> Arguments:
        extra = (view.fan_step.aggregate(view),) if isinstance(job, jobs.JoinJob) else ()
        state = LazyState(view.state) if view.step.reads_lazily else view.values(view.run.entries)
        return Arguments(state, extra, view.step.method)

    def accept(self, view: View, job: Job, value: Any) -> Advance:
        outcome = view.step.finish(view, value)
        return _unless_refused(advance.vet(view, outcome) if isinstance(outcome, Advance) else outcome)

    def succeed(self, change: Change, job: Job, accepted: Advance, facts: dict[str, Any]) -> None:
        advance.finish_step(change, accepted, facts)


class _FanKind(Kind[J]):
    shares_run = True

    def is_current(self, run: Run, job: J) -> bool:
        return super().is_current(run, job) and run.visit.fan is not None and not run.visit.fan.has_settled()


class BranchKind(_FanKind[BranchJob]):
    def about(self, view: View, job: BranchJob) -> dict[str, Any]:
        return {**super().about(view, job), "branch": job.position}

    def arguments(self, view: View, job: BranchJob) -> Arguments:
        item = () if job.item is None else (codec.decode(job.item), job.position)
        return Arguments(LazyState(view.state), item, view.fan_step.branch_method)

    def accept(self, view: View, job: BranchJob, value: Any) -> str:
        if isinstance(value, Mapping) and value.get(NEXT_STEP) is not None:
            message = (
                f"a branch of step {view.step.title!r} returned {NEXT_STEP}, and a branch cannot choose "
                "where its run goes. Return a plain value, and act on it in a reducer or in a later step."
            )
            raise Unacceptable(Failure(FailureKind.DEFINITION_ERROR, message, undo=False))
        return view.fan_step.branch_output(value, view.state)

    def succeed(self, change: Change, job: BranchJob, accepted: str, facts: dict[str, Any]) -> None:
        fan_out.branch_ended(change, job.position, accepted, facts)

    def give_up(self, change: Change, job: BranchJob, failure: Failure) -> None:
        fan_out.branch_ended(change, job.position, failure, {})


class BatchKind(_FanKind[BatchJob]):
    """Its items are attempted and recorded as branches. This is for what happens to the batch as a whole."""

    def about(self, view: View, job: BatchJob) -> dict[str, Any]:
        return {**super().about(view, job), "branch": job.position, "last_branch": job.last_position}

    def give_up(self, change: Change, job: BatchJob, failure: Failure) -> None:
        if failure.undo:  # one item may be to blame
            fan_out.split_batch(change, job, 0, alone=True)
            fan_out.fill_window(change)
        else:
            failing.fail_step(change, failure)


class Refusal(NamedTuple):
    """Stands for the value of a signal's handler that has raised ``Refused``."""

    reason: str
    shown: str
    """For the timeline."""


class _Handled(NamedTuple):
    outcome: Advance
    reply: dict[str, Any] | None


class SignalKind(Kind[SignalJob]):
    def about(self, view: View, job: SignalJob) -> dict[str, Any]:
        return {"note": f"in the signal {job.step}"}

    def _signal(self, view: View, job: SignalJob) -> Signal:
        return Signal(*view.query(lambda db: signals.read(db, job.run_id, job.number)))

    def arguments(self, view: View, job: SignalJob) -> Arguments:
        return Arguments(view.values(view.run.entries), (codec.decode(self._signal(view, job).data),))

    def accept(self, view: View, job: SignalJob, value: Any) -> _Handled | Refusal:
        if isinstance(value, Refusal):
            return value
        returned = Advance.returning(value, view.state)
        has_key = view.definition.signal_handlers[str(job.step)]["result_key"]
        data = on_signal.merged_data(view, self._signal(view, job)) if has_key else {}
        outcome = _unless_refused(on_signal.vet(view, Advance({**data, **returned.output}, returned.goto)))
        return _Handled(outcome, {"output": returned.output} if job.is_request else None)

    def succeed(
        self, change: Change, job: SignalJob, accepted: _Handled | Refusal, facts: dict[str, Any]
    ) -> None:
        if isinstance(accepted, Refusal):
            reply = {"refused": accepted.reason} if job.is_request else None
            on_signal.drop(
                change, job.number, reply, "signal_refused", note=job.step, error=accepted.shown, **facts
            )
        else:
            on_signal.finish(change, str(job.step), job.number, accepted.outcome, facts, reply=accepted.reply)
        advance.proceed(change)

    def give_up(self, change: Change, job: SignalJob, failure: Failure) -> None:
        failure = msgspec.structs.replace(failure, in_signal=True)
        failing.fail_run(change, failure, f" (in the signal {job.step!r})")


class ReminderKind(Kind[ReminderJob]):
    def is_current(self, run: Run, job: ReminderJob) -> bool:
        return super().is_current(run, job) and run.live and run.visit.wait is not None

    def about(self, view: View, job: ReminderJob) -> dict[str, Any]:
        return {**super().about(view, job), "note": f"the reminder {job.handler}"}

    def succeed(self, change: Change, job: ReminderJob, accepted: None, facts: dict[str, Any]) -> None:
        change.record("reminder_completed", **self.about(change, job), **facts)

    def give_up(self, change: Change, job: ReminderJob, failure: Failure) -> None:
        change.record("reminder_failed", **self.about(change, job), error=str(failure))


class StartKind(Kind[StartJob]):
    def is_current(self, run: Run, job: StartJob) -> bool:
        return job.id == run.start.job_id

    def succeed(self, change: Change, job: StartJob, accepted: None, facts: dict[str, Any]) -> None:
        if starting.finish(change, job):
            queueing.release_parked(change)
            advance.proceed(change)

    def give_up(self, change: Change, job: StartJob, failure: Failure) -> None:
        failing.fail_run(change, failure)


class WakeKind(Kind[Job]):
    """A job that only has the run looked at again, which is right at any time."""

    shares_run = True

    def is_current(self, run: Run, job: Job) -> bool:
        return True

    def succeed(self, change: Change, job: Job, accepted: None, facts: dict[str, Any]) -> None:
        if isinstance(job, jobs.FollowUpJob):
            advance.follow_up(change, job)
        elif isinstance(job, jobs.SkipJob):
            starting.record_skip(change, job.key)
        else:
            advance.proceed(change)


class CompensationKind(Kind[CompensationJob]):
    """The transaction that records one also queues the next, in ``compensation.proceed``."""

    def is_current(self, run: Run, job: CompensationJob) -> bool:
        return True

    def arguments(self, view: View, job: CompensationJob) -> Arguments:
        snapshot = view.query(lambda db: snapshots.read(db, job.run_id, job.snapshot))
        return Arguments(strays.state_to_undo(view, snapshot))

    def succeed(self, change: Change, job: CompensationJob, accepted: None, facts: dict[str, Any]) -> None:
        change.record(f"{job.kind}_completed", **self.about(change, job), **facts)
        compensation.succeeded(change, job)

    def give_up(self, change: Change, job: CompensationJob, failure: Failure) -> None:
        title = change.definition.title_of(job.step)
        shown = f"The {job.kind} for {title!r} ({job.handler}) failed: {failure}"
        snapshots.settle(change.db, job.run_id, job.snapshot, SnapshotStatus.FAILED, shown)
        change.record(f"{job.kind}_failed", **self.about(change, job), error=str(failure))
        change.log_error(
            job.step,
            "Workflow %s (%s): %s",
            job.run_id,
            change.definition.plan.name,
            change.privacy().for_log(shown),
        )


KINDS: dict[type[Job], Kind[Any]] = {
    **dict.fromkeys([jobs.StepJob, jobs.DelayJob, jobs.JoinJob], StepKind()),
    BranchJob: BranchKind(),
    BatchJob: BatchKind(),
    SignalJob: SignalKind(),
    ReminderJob: ReminderKind(),
    StartJob: StartKind(),
    **dict.fromkeys(
        [jobs.WakeJob, jobs.DeadlineJob, jobs.TimeoutJob, jobs.FollowUpJob, jobs.SkipJob], WakeKind()
    ),
    **dict.fromkeys([CompensationJob, jobs.HookJob], CompensationKind()),
}
