"""Moving a run forward: entering steps, and applying the outcomes that they answer with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ...errors import InvalidPayload, describe
from ...model import ACTIVE, WorkflowStatus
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
from . import (
    children,
    compensate,
    deadline,
    ending,
    failure,
    fanout,
    guardrails,
    leaving,
    leg_news,
    legs,
    on_signal,
    owed,
    retrying,
    starting,
    waits,
)

T = TypeVar("T")

# Steps that need no job could otherwise loop for ever inside one transaction.
_MOST_STEPS_AT_ONCE = 100


def proceed(change: Change) -> None:
    """Take the run as far as it can go without a worker or a wait. Safe to call at any time."""
    run, borrowed = change.run, change.tx.borrowed
    deadline.enforce(change)
    if run.status in ACTIVE and run.visit.entered and run.visit.wait:
        run.status = run.visit.wait.status
    if run.live and change.waits_to_start:
        if run.ledger.start_job is None:
            starting.request(change)
        if run.live:
            return
    if borrowed and (run.visit.leaving or run.ledger.signals_waiting):
        change.wake_later()
        return
    if run.ledger.has_legs and not borrowed and not (run.live and on_signal.is_under_way(change)):
        leg_news.read(change)
    has_looked = False
    for _ in range(_MOST_STEPS_AT_ONCE):
        visit = run.visit
        if run.status not in ACTIVE or on_signal.is_under_way(change):
            return
        if visit.leaving:
            if not _leave(change, visit.leaving):
                return
        elif run.ledger.signals_waiting and on_signal.may_start(change):
            on_signal.start_next(change)
            has_looked = False
        elif visit.entered:
            if has_looked or visit.wait is None:
                return
            if borrowed:
                break
            _ask(change, partial(waits.check, change, visit.wait))
            has_looked = True
        elif change.past_last_step:
            _end(change)
        elif _lacks_costs(change) or not _enter(change):
            break
        else:
            has_looked = True
    change.wake_later()


def settle(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    """Complete the current step, whose outcome has been vetted, and go on from there."""
    deadline.enforce(change)
    visit = change.run.visit
    # A signal has come between a delay's job and its commit.
    if visit.due_at and (visit.due_at > change.now or on_signal.is_under_way(change)):
        visit.entered = False
    elif not visit.leaving:
        _complete(change, outcome, facts)
    proceed(change)


def _end(change: Change) -> None:
    ending.end(change, WorkflowStatus.COMPLETED)
    if handler := change.definition.plan.on_complete:
        owed.hook(change, "on_complete", handler, at_once=True)


def leave_if_ready(change: Change) -> None:
    """Also while the run is paused."""
    if change.run.visit.leaving:
        _leave(change, change.run.visit.leaving)


def _leave(change: Change, where_to: dict[str, Any]) -> bool:
    ready = leaving.is_ready(change)
    if isinstance(ready, Fail):
        failure.fail(change, ready, by_step=False)
    elif ready:
        _move_on(change, where_to["kind"], Advance(where_to["output"], where_to["goto"]), where_to["facts"])
    return ready is True


def release_parked(change: Change) -> None:
    for job in jobs.take_parked(change.db, change.run.id):
        change.enqueue(job, job.due_at)


def follow_up(change: Change, details: FollowUpDetails) -> None:
    """The run may have changed again since, so this goes by how it stands now."""
    if change.run.ledger.has_tickets:
        change.tx.slots.to_check.add(change.run.id)
    if not change.run.live:
        ending.release(change)
    elif change.run.status in ACTIVE:
        release_parked(change)
    if details.retries_compensation:
        compensate.reopen(change)
    proceed(change)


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
            failure.fail(change, outcome)
        case Call():
            _queue_step(change, outcome.handler)
        case Sleep():
            visit.started = True
            visit.due_at = outcome.until if outcome.follows_state else visit.due_at or outcome.until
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


def _start_children(change: Change, outcome: StartRuns, *, is_awaited: bool = False) -> list[int]:
    ids = []
    for child in children.create(change, outcome, is_awaited=is_awaited):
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
                retrying.restart(child)
                child.save()
            return AwaitRuns([visit.child_id], needed=1)
        retrying.require_undo_ended(change, child)
        # Retries are free, but this one starts another workflow.
        visit.charged = False
        if over_budget := guardrails.charge(change, RunChild()):
            return over_budget
    (visit.child_id,) = _start_children(change, StartRuns(change.state.texts(), [{}]), is_awaited=True)
    return AwaitRuns([visit.child_id], needed=1)


def vet(view: View, outcome: Advance) -> Advance | Fail:
    """The outcome, or the reason why the run cannot take it."""
    if outcome.goto is not None and not view.definition.layout.knows(view.run.step, outcome.goto):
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
    run = change.run
    outcome = replace(outcome, output=change.pack(outcome.output))
    if not run.live:
        run.visit.late = vars(outcome)
        change.record("step_finished_late", output=outcome.output, **facts)
        return
    if change.step.compensation and (change.step.partial or not outcome.timed_out):
        owed.snapshot(change, change.state.merged(outcome.output).entries)
    legs.keep_child(change)
    _move_on(change, "step_timed_out" if outcome.timed_out else "step_completed", outcome, facts)


def _move_on(change: Change, kind: str, outcome: Advance, facts: dict[str, Any]) -> None:
    run, ledger, output = change.run, change.run.ledger, outcome.output
    state = change.state.merged(output)
    pruned = guardrails.pruned(change, state, output)
    change.record(
        kind,
        output=output,
        pruned=pruned or None,
        activation=ledger.activation,
        goto=outcome.goto,
        groups=dict(ledger.groups) or None,
        **facts,
    )
    run.entries = state.without(pruned).entries
    ledger.written = guardrails.recent_writes(change, ledger.written, output)
    ledger.transitions += 1
    if ledger.is_leg:
        ledger.returned = list(dict.fromkeys([*ledger.returned, *output]))
    target = change.definition.step_after(run.step, outcome.goto)
    _count_repeats(change, target, outcome.repeating)
    if change.definition.layout.cancels(outcome.goto):
        # It stays at the step that chose this, so that a fork cannot go on as if all had been well.
        move_to(change, run.step)
        run.visit.closed = True
        owed.cancel(change)
    else:
        move_to(change, target)


def _count_repeats(change: Change, target: int, repeating: bool) -> None:
    """Leaving a loop forgets its count, and a new pass forgets those of the loops inside it."""
    here, repeats, precedes = change.run.step, change.run.ledger.repeats, change.definition.layout.precedes
    count = repeats.pop(str(here), 0)
    if repeating:
        for inner in [
            index for index in repeats if not precedes(int(index), target) and precedes(int(index), here)
        ]:
            del repeats[inner]
        repeats[str(here)] = count + 1


def end_wait_status(change: Change) -> None:
    if change.run.status in ACTIVE:
        change.run.status = WorkflowStatus.RUNNING


def move_to(change: Change, index: int) -> None:
    """A new activation: whatever still carries the old number is now harmless."""
    run = change.run
    if run.visit.fan is not None:
        branches.delete(change.db, run.id, by_key=change.tx.borrowed)
    if run.visit.wait is not None:
        waits.leave(change, run.visit.wait)
    end_wait_status(change)
    run.step = index
    run.ledger.activation += 1
    run.ledger.visit = Visit()
