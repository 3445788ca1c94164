"""What an operator may do to a run whose handlers are at rest: change its state, or skip its step."""

from collections.abc import Collection

from ..engine import actors, advance, budgets, compensation, failing, limits, on_signal, queueing, retrying
from ..engine.transaction import Change
from ..errors import InvalidPayload, InvalidTransition
from ..failure import Failure
from ..model import WorkflowStatus
from ..steps.outcomes import Advance
from ..store.queries import jobs
from ..store.tables.job import PAUSED_JOBS, VISIT_JOBS, JobStatus, SignalJob
from ..store.tables.run import Exit, Phase
from ..values.state import Entries
from . import control


def refusal(change: Change, verb: str, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot {verb} workflow {change.run.id}: it is {change.run.status}{reason}.")


def begin(change: Change, verb: str, reason: str | None) -> dict[str, str]:
    """Refuses a run that is over or at work. Returns the facts for the event."""
    run = change.run
    if not (run.live or run.status is WorkflowStatus.FAILED):
        raise refusal(change, verb, "")
    if run.undo.has_begun:
        raise refusal(change, verb, f" and {compensation.why_final(change)}")
    # Its jobs stay locked, so a worker that claims one meanwhile reads the run as it is afterwards.
    for job in jobs.lock_all_and_get_running(change.db, run.id):
        if job.handler or isinstance(job, VISIT_JOBS):
            raise refusal(change, verb, f", and {job.label} is in flight. Pause the run, and let that finish")
    return {"actor": actors.current.get() or actors.of_this_process(), **({"note": reason} if reason else {})}


def update_state(change: Change, values: Entries, remove: Collection[str], reason: str | None) -> None:
    run, verb = change.run, "change the state of"
    facts = begin(change, verb, reason)
    if run.status is WorkflowStatus.RUNNING and not (run.visit.due_at or run.start.at):
        raise refusal(change, verb, ", and its step may start at any moment. Pause it first")
    removed, output = [key for key in remove if key in run.entries], change.pack(values)
    before = {key: run.entries[key] for key in [*output, *removed] if key in run.entries}
    on_signal.change_state(change, {}, removed)
    if problem := budgets.check_state_size(change, output, by="the change"):
        raise InvalidPayload(problem.message)
    on_signal.change_state(change, output)
    change.record("state_updated", output=output, pruned=removed or None, before=before, **facts)
    if problem := _misfit_for_delay(change) or on_signal.refresh_visit(change):
        raise InvalidPayload(f"The run's wait could not go on with that state. {problem}")
    if run.slots.has_tickets:
        _ask_for_slots_again(change)
    advance.proceed(change)


def _ask_for_slots_again(change: Change) -> None:
    """Queue the jobs again if their tickets name allowances that only the old state led to."""
    found = jobs.lock_of_kinds(change.db, change.run.id, PAUSED_JOBS)
    queued = [job for job in found if job.status is not JobStatus.RUNNING]
    if any(limits.has_stale_ticket(change, job) for job in queued):
        queueing.drop(change, *PAUSED_JOBS)
        for job in queued:
            queueing.enqueue(change, job, job.due_at)


def _misfit_for_delay(change: Change) -> Failure | None:
    outcome = change.step.enter(change) if change.run.live and change.run.visit.due_at else None
    return outcome if isinstance(outcome, Failure) else None


def skip_step(change: Change, outcome: Advance, reason: str | None) -> None:
    run, verb = change.run, "skip the step of"
    facts = begin(change, verb, reason)
    if change.past_last_step or (run.live and change.waits_to_start):
        raise refusal(change, verb, ", and is at no step")
    if run.visit.exit:
        raise refusal(change, verb, f", and is leaving step {change.step.name!r} already")
    if isinstance(problem := advance.vet(change, outcome), Failure):
        raise InvalidPayload(problem.message)
    before, error = {key: run.entries[key] for key in outcome.output if key in run.entries}, run.error
    if not run.live:
        control.require_retriable(change, verb)
        # Skipping would pass a step that nobody has looked at, perhaps a gate.
        if run.visit.phase is not Phase.FAILED:
            raise refusal(change, verb, f", but not by step {change.step.name!r}. Retry it first")
        retrying.revive(change)
    queueing.drop(change, SignalJob)  # it has not started, and is queued again at the next step
    run.visit.has_started = True
    failing.leave(change, Exit("step_skipped", outcome, {"before": before, "error": error, **facts}))
    advance.leave_if_ready(change)
