"""What an operator may do to a run whose handlers are at rest: change its state, or skip its step."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from ..engine import (
    actors,
    advance,
    budgets,
    compensation,
    failing,
    limits,
    on_signal,
    queueing,
    retrying,
    starting,
)
from ..engine.transaction import Change
from ..errors import InvalidPayload, InvalidTransition
from ..failure import Failure
from ..model import WorkflowStatus
from ..steps.outcomes import Advance
from ..store.queries import jobs, signals
from ..store.tables.job import PAUSED_JOBS, VISIT_JOBS, JobStatus, SignalJob
from ..store.tables.run import Exit, Phase
from ..values.state import NEXT_STEP, Entries
from . import control


def refusal(change: Change, verb: str, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot {verb} workflow {change.run.id}: it is {change.run.status}{reason}.")


def begin(change: Change, verb: str, reason: str | None) -> dict[str, Any]:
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
    if problem := starting.problem_with_new_keys(change, change.state.without(removed).merged(output)):
        raise refusal(change, verb, f", and {problem.message.removesuffix('.')}")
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
    if any(job.status is not JobStatus.RUNNING and limits.has_stale_ticket(change, job) for job in found):
        queueing.queue_again(change, PAUSED_JOBS)


def _misfit_for_delay(change: Change) -> Failure | None:
    outcome = change.step.enter(change) if change.run.live and change.run.visit.due_at else None
    return outcome if isinstance(outcome, Failure) else None


def skip_step(change: Change, output: Any, reason: str | None) -> None:
    run, verb, outcome = change.run, "skip the step of", Advance.returning(output, change.state)
    facts = begin(change, verb, reason)
    if not run.live and run.failure and run.failure.in_signal and run.signals_waiting:
        _discard_signal(change, outcome, facts)
        return
    if change.past_last_step or (run.live and change.waits_to_start):
        raise refusal(change, verb, ", and is at no step")
    if run.visit.exit:
        raise refusal(change, verb, f", and is leaving step {change.step.title!r} already")
    given = None if output is None else outcome.output
    outcome = msgspec.structs.replace(outcome, output=change.step.output_if_skipped(given))
    if isinstance(problem := advance.vet(change, outcome), Failure):
        raise InvalidPayload(problem.message)
    before, error = {key: run.entries[key] for key in outcome.output if key in run.entries}, run.error
    if not run.live:
        control.require_retriable(change, verb)
        # Skipping would pass a step that nobody has looked at, perhaps a gate.
        if run.visit.phase is not Phase.FAILED:
            raise refusal(change, verb, f", but not by step {change.step.title!r}. Retry it first")
        retrying.revive(change)
    queueing.drop(change, SignalJob)  # it has not started, and is queued again at the next step
    run.visit.has_started = True
    only_jumps = isinstance(output, Mapping) and set(output) == {NEXT_STEP}
    facts = {"before": before, "error": error, **facts}
    failing.leave(
        change, Exit("step_skipped", outcome, facts, completes=output is not None and not only_jumps)
    )
    advance.leave_if_ready(change)


def _discard_signal(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    """Go on as if the handler that failed on it had returned this. A leg waits for its parent's retry."""
    run, vetted = change.run, on_signal.vet(change, outcome)
    if isinstance(vetted, Failure):
        raise InvalidPayload(vetted.message)
    signal = signals.oldest_waiting(change.db, run.id, change.definition.signal_handlers)
    facts = {**facts, "note": ": ".join(filter(None, [signal.name, facts.get("note")])), "error": run.error}
    if run.family.is_leg:
        run.failure = run.failure and msgspec.structs.replace(run.failure, in_signal=False)
    else:
        control.require_retriable(change, "skip the signal of")
        retrying.restart(change)
    on_signal.finish(change, signal.name, signal.number, vetted, facts, "signal_discarded")
