"""Moving a run forward: entering steps, and applying the outcomes that they answer with."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ...errors import InvalidPayload, InvalidTransition, describe
from ...model import ACTIVE, END, WorkflowStatus
from ...steps.outcomes import (
    Advance,
    AwaitRuns,
    AwaitSignals,
    Call,
    Fail,
    FanOut,
    Outcome,
    RunChild,
    Sleep,
    StartRuns,
)
from ...store.db.packets import PacketTooLarge
from ...store.queries import branches, jobs
from ...store.tables.job_details import FollowUpDetails, JobKind, StepDetails
from ...store.tables.records import Visit
from ..transaction.change import Change
from ..transaction.view import View
from . import children, compensate, deadline, ending, failure, fanout, guardrails, waits

T = TypeVar("T")

# Steps that need no job could otherwise loop for ever inside one transaction.
_MOST_STEPS_AT_ONCE = 100


def proceed(change: Change) -> None:
    """End the wait if it can end, and enter steps until one has to wait. Safe to call at any time."""
    run, entered = change.run, 0
    deadline.enforce(change)
    if run.status in ACTIVE and run.visit.entered and (wait := run.visit.wait):
        run.status = wait.status
        if change.tx.borrowed:
            change.wake_later()
        else:
            _ask(change, lambda: waits.check(change, wait))
    while run.status in ACTIVE and not run.visit.entered:
        if change.past_last_step:
            ending.end(change, WorkflowStatus.COMPLETED)
        elif entered == _MOST_STEPS_AT_ONCE or _lacks_costs(change) or not _enter(change):
            change.wake_later()
            return
        entered += 1


def settle(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    """Complete the current step, whose outcome has been vetted, and go on from there."""
    deadline.enforce(change)
    _complete(change, outcome, facts)
    proceed(change)


def release_parked(change: Change) -> None:
    for job in jobs.take_parked(change.db, change.run.id):
        change.enqueue(job, job.due_at)


def follow_up(change: Change, details: FollowUpDetails) -> None:
    """The run may have changed again since, so this goes by how it stands now."""
    if not change.run.live:
        ending.release(change)
    elif change.run.status in ACTIVE:
        release_parked(change)
    if details.retries_compensation:
        compensate.reopen(change)
    proceed(change)


def restart(change: Change) -> None:
    """Enter the failed step again. The activation stays, and with it the idempotency keys."""
    visit = change.run.visit
    if visit.child_id is not None:
        _require_undo_ended(change, change.tx.lock(visit.child_id))
    visit.entered, visit.failed, visit.retried = False, False, True
    revive(change)
    change.record("retried")
    proceed(change)


def revive(change: Change) -> None:
    run = change.run
    run.status, run.error, run.finished_at = WorkflowStatus.RUNNING, None, None
    run.compensation = run.ledger.undo_error = None
    deadline.start(change)


def _lacks_costs(change: Change) -> bool:
    """Only a process that has the handlers knows what they cost."""
    return (
        change.definition.plan.max_cost_units is not None
        and not change.tx.on_worker
        and not all(map(change.context.registry.get, change.step.handlers()))
    )


def _enter(change: Change) -> bool:
    """False if it has to be left to a worker."""
    visit = change.run.visit
    if not change.tx.enters_steps:
        return False
    outcome: Outcome
    if visit.late is not None:
        outcome = Advance(**visit.late)
    else:
        outcome = guardrails.check_transitions(change) or _answer(lambda: change.step.enter(change))
    # A caller's transaction may be reading an old snapshot, and should hold no other run's lock.
    if change.tx.borrowed and (visit.retried or not isinstance(outcome, Call | Sleep)):
        return False
    visit.entered = True
    _ask(change, lambda: guardrails.charge(change, outcome) or outcome)
    return True


def _answer(question: Callable[[], T]) -> T | Fail:
    try:
        return question()
    except PacketTooLarge:
        raise  # from the middle of a write, so the transaction cannot go on
    except InvalidPayload as error:
        return Fail(describe(error))


def _ask(change: Change, question: Callable[[], Outcome | None]) -> None:
    outcome = _answer(question)
    while outcome is not None:
        outcome = _answer(partial(_apply, change, outcome))


def _apply(change: Change, outcome: Outcome) -> Outcome | None:
    """Do what the step asked. If that is over at once, return what the step answers then."""
    visit = change.run.visit
    match outcome:
        case Advance():
            if isinstance(vetted := vet(change, outcome), Fail):
                return vetted
            _complete(change, outcome, {})
        case Fail():
            failure.fail(change, outcome.error, undo=outcome.undo)
        case Call():
            _queue_step(change, outcome.handler)
        case Sleep():
            visit.started, visit.due_at = True, visit.due_at or outcome.until
            _queue_step(change, None, max(visit.due_at, 0))
        case FanOut():
            fanout.start(change, outcome)
        case AwaitSignals() | AwaitRuns():
            return waits.begin(change, outcome)
        case StartRuns():
            return change.step.finish(change, _start_runs(change, outcome))
        case RunChild():
            return _run_child(change)
    return None


def _start_children(change: Change, outcome: StartRuns, *, inline: bool = False) -> list[int]:
    ids = []
    for child in children.create(change, outcome, inline=inline):
        proceed(child)
        child.save()
        ids.append(child.run.id)
    change.run.visit.started = True
    return ids


def _start_runs(change: Change, outcome: StartRuns) -> list[int]:
    visit = change.run.visit
    if visit.started_ids is None:
        visit.started_ids = _start_children(change, outcome)
        if group := change.step.starts_group():
            children.add_to_group(change, group, visit.started_ids)
    return visit.started_ids


def _run_child(change: Change) -> AwaitRuns | Fail:
    """After a retry: a failed child is retried too, and one that was undone gives way to a new one."""
    visit = change.run.visit
    if visit.child_id is not None:
        child = change.tx.lock(visit.child_id)
        if not child.run.ledger.undoing:
            if child.run.status is WorkflowStatus.FAILED:
                restart(child)
                child.save()
            return AwaitRuns([visit.child_id], needed=1)
        _require_undo_ended(change, child)
        # Retries are free, but this one starts another workflow.
        visit.charged = False
        if over_budget := guardrails.charge(change, RunChild()):
            return over_budget
    (visit.child_id,) = _start_children(change, StartRuns(change.state.texts(), [{}]), inline=True)
    return AwaitRuns([visit.child_id], needed=1)


def _require_undo_ended(change: Change, child: Change) -> None:
    if child.run.ledger.undoing and child.run.compensation in (compensate.RUNNING, compensate.FAILED):
        raise InvalidTransition(
            f"Cannot retry workflow {change.run.id} yet: it is failed, and the compensation of its child "
            f"{child.run.id} is {child.run.compensation}. That must complete before a new child starts."
        )


def vet(view: View, outcome: Advance) -> Advance | Fail:
    """The outcome, or the reason why the run cannot take it."""
    if outcome.goto not in (None, END) and outcome.goto not in view.definition.index_of:
        return Fail(
            f"DefinitionError: step {view.step.name!r} chose the unknown step {outcome.goto!r:.200}. "
            f"The steps are {', '.join(view.definition.index_of):.1000}; END completes the run.",
            undo=False,
        )
    return guardrails.check_state_size(view, outcome.output) or outcome


def _queue_step(change: Change, handler: str | None, due_at: int = 0) -> None:
    job_id, name = str(change.run.ledger.activation), change.step.name
    # After a deadline and a retry, the first job may still be running.
    if change.run.visit.retried and job_id in jobs.ids(change.db, change.run.id, [JobKind.STEP]):
        return
    details = StepDetails(activation=change.activation, label=change.label(name), step=name, handler=handler)
    change.enqueue(change.new_job(job_id, details), due_at)


def _complete(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    run, ledger, definition = change.run, change.run.ledger, change.definition
    output = change.pack(outcome.output)
    if not run.live:
        run.visit.late = {**vars(outcome), "output": output}
        change.record("step_finished_late", output=output, **facts)
        return
    state = change.state.merged(output)
    if change.step.compensation and (change.step.partial or not outcome.timed_out):
        compensate.snapshot(change, state.entries)
    pruned = guardrails.pruned(change, state, output)
    change.record(
        "step_timed_out" if outcome.timed_out else "step_completed",
        output=output,
        pruned=pruned or None,
        activation=ledger.activation,
        goto=outcome.goto,
        groups=dict(ledger.groups) or None,
        **facts,
    )
    run.entries = state.without(pruned).entries
    ledger.written = guardrails.recent_writes(change, output)
    ledger.transitions += 1
    target = definition.step_after(run.step, outcome.goto)
    _count_repeats(change, target, outcome.repeating)
    move_to(change, target)


def _count_repeats(change: Change, target: int, repeating: bool) -> None:
    """Leaving a loop forgets its count, and a new pass forgets those of the loops inside it."""
    here, repeats = change.run.step, change.run.ledger.repeats
    count = repeats.pop(str(here), 0)
    if repeating:
        for inner in [index for index in repeats if target <= int(index) < here]:
            del repeats[inner]
        repeats[str(here)] = count + 1


def move_to(change: Change, index: int) -> None:
    """A new activation: whatever still carries the old number is now harmless."""
    run = change.run
    if run.visit.fan is not None:
        branches.delete(change.db, run.id, by_key=change.tx.borrowed)
    if run.visit.wait is not None:
        waits.leave(change, run.visit.wait)
    if run.status in ACTIVE:
        run.status = WorkflowStatus.RUNNING
    run.step = index
    run.ledger.activation += 1
    run.ledger.visit = Visit()
