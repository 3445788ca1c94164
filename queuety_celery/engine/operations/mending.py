"""What an operator may do to a run whose handlers are at rest: change its state, or skip its step."""

from collections.abc import Collection

from ...errors import InvalidPayload, InvalidTransition
from ...model import WorkflowStatus
from ...steps.outcomes import Advance, Fail
from ...store.queries import jobs
from ...store.tables.job_details import PAUSED_JOBS, JobKind
from ...store.tables.records import Job, JobStatus
from ...values.state import Entries
from ..flow import advance, compensate, guardrails, leaving, on_signal, retrying
from ..transaction import actors, needs
from ..transaction.change import Change
from . import control


def refusal(change: Change, verb: str, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot {verb} workflow {change.run.id}: it is {change.run.status}{reason}.")


def begin(change: Change, verb: str, reason: str | None) -> dict[str, str]:
    """Refuses a run that is over or at work. Returns the facts for the event."""
    run = change.run
    if not (run.live or run.status is WorkflowStatus.FAILED):
        raise refusal(change, verb, "")
    if run.ledger.undoing:
        raise refusal(change, verb, f" and {compensate.why_final(change)}")
    # Its jobs stay locked, so a worker that claims one meanwhile reads the run as it is afterwards.
    for job in jobs.lock_all_and_get_running(change.db, run.id):
        if job.handler or job.kind is JobKind.STEP:
            raise refusal(
                change, verb, f", and {job.details.label} is in flight. Pause the run, and let that finish"
            )
    run.ledger.format, run.ledger.is_mended = max(run.ledger.format, 2), True
    return {"actor": actors.current.get() or actors.of_this_process(), **({"note": reason} if reason else {})}


def update_state(change: Change, values: Entries, remove: Collection[str], reason: str | None) -> None:
    run, verb = change.run, "change the state of"
    facts = begin(change, verb, reason)
    if run.status is WorkflowStatus.RUNNING and not (run.visit.due_at or run.ledger.starts_at):
        raise refusal(change, verb, ", and its step may start at any moment. Pause it first")
    removed, output = [key for key in remove if key in run.entries], change.pack(values)
    before = {key: run.entries[key] for key in [*output, *removed] if key in run.entries}
    run.entries = change.state.without(removed).entries
    if problem := guardrails.check_state_size(change, output, by="the change"):
        raise InvalidPayload(problem.error.partition(": ")[2])
    on_signal.merge_from_outside(change, output)
    change.record("state_updated", output=output, pruned=removed or None, before=before, **facts)
    if problem := _misfit_for_delay(change) or on_signal.read_wait_again(change):
        raise InvalidPayload(f"The run's wait could not go on with that state. {problem.error}")
    if run.ledger.has_tickets:
        _ask_for_slots_again(change)
    advance.proceed(change)


def _ask_for_slots_again(change: Change) -> None:
    """A ticket names the allowances that the old state led to."""

    def is_stale(job: Job) -> bool:
        if job.details.ticket is None:
            return False
        wanted = needs.of_job(change, job)
        return isinstance(wanted, Fail) or job.details.ticket.allowances != {
            need.limit.name: need.allowance for need in wanted
        }

    found = jobs.lock_of_kinds(change.db, change.run.id, PAUSED_JOBS)
    queued = [job for job in found if job.status is not JobStatus.RUNNING]
    if any(map(is_stale, queued)):
        change.drop_jobs(PAUSED_JOBS)
        for job in queued:
            change.enqueue(job, job.due_at)


def _misfit_for_delay(change: Change) -> Fail | None:
    outcome = change.step.enter(change) if change.run.live and change.run.visit.due_at else None
    return outcome if isinstance(outcome, Fail) else None


def skip_step(change: Change, outcome: Advance, reason: str | None) -> None:
    run, verb = change.run, "skip the step of"
    facts = begin(change, verb, reason)
    if change.past_last_step or (run.live and change.waits_to_start):
        raise refusal(change, verb, ", and is at no step")
    if run.visit.leaving:
        raise refusal(change, verb, f", and is leaving step {change.step.name!r} already")
    if isinstance(problem := advance.vet(change, outcome), Fail):
        raise InvalidPayload(problem.error.partition(": ")[2])
    before, error = {key: run.entries[key] for key in outcome.output if key in run.entries}, run.error
    if not run.live:
        control.require_retriable(change, verb)
        if not run.visit.failed:  # skipping would pass a step that nobody has looked at, perhaps a gate
            raise refusal(change, verb, f", but not by step {change.step.name!r}. Retry it first")
        retrying.revive(change)
    change.drop_jobs([JobKind.SIGNAL])  # it has not started, and is queued again at the next step
    run.visit.started = True
    leaving.begin(change, leaving.SKIPPED, outcome.goto, outcome.output, before=before, error=error, **facts)
    advance.leave_if_ready(change)
