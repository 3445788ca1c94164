"""The only loop that moves a run: it enters steps, and applies the outcomes that they answer with."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from ..errors import InvalidPayload
from ..failure import Failure, FailureKind
from ..model import ACTIVE, WorkflowStatus
from ..steps import merges, outcomes
from ..steps.outcomes import Advance, Outcome
from ..steps.signals import WaitForSignal
from ..store.db.packets import PacketTooLarge
from ..store.queries import events, links
from ..store.tables.job import FollowUpJob
from ..store.tables.run import Phase, Visit
from . import (
    budgets,
    children,
    compensation,
    deadline,
    ending,
    failing,
    limits,
    linked_runs,
    on_signal,
    owed,
    queueing,
    rounds,
    starting,
)
from .transaction import Change
from .view import View
from .visits import call, child, delay, fan_out, independent_runs, wait

T = TypeVar("T")

# Steps that need no job could otherwise loop for ever inside one transaction.
_MOST_STEPS_AT_ONCE = 100


def proceed(change: Change) -> None:
    """Take the run as far as it can go without a worker or a wait. Safe to call at any time."""
    run = change.run
    if not _catch_up(change):
        return
    has_looked = False
    for _ in range(_MOST_STEPS_AT_ONCE):
        visit = run.visit
        if run.status is WorkflowStatus.PAUSED and visit.exit and visit.exit.event == "step_skipped":
            leave_if_ready(change)
        if run.status not in ACTIVE or (run.signals_waiting and on_signal.is_under_way(change)):
            return
        if visit.exit:
            if not leave_if_ready(change):
                return
        elif run.signals_waiting and _is_signals_turn(change, has_looked):
            on_signal.start_next(change)
            has_looked = False
        elif visit.phase is not Phase.READY:
            if has_looked or not (visit.wait or visit.child):
                return
            if change.tx.borrowed:
                break
            _apply_outcome(change, partial(child.check if visit.child else wait.check, change))
            has_looked = True
        elif change.past_last_step:
            ending.complete(change)
        elif run.undo.has_children and rounds.must_wait(change):
            return
        elif _enter(change):
            has_looked = True
            if change.definition.limits and run.live and change.waits_to_start:  # a new round's limits
                starting.request(change)
                return
        else:
            break
    queueing.wake(change)


def _is_signals_turn(change: Change, has_looked: bool) -> bool:
    visit = change.run.visit
    has_had_its_turn = has_looked and bool(visit.wait or visit.child)
    return (has_had_its_turn or not on_signal.owes_step_a_turn(change)) and on_signal.may_start(change)


def _catch_up(change: Change) -> bool:
    """Take in what has happened around the run. False if it cannot move in this transaction."""
    run, visit = change.run, change.run.visit
    if run.deadline_at:
        deadline.enforce(change)
    if run.status in ACTIVE and (visit.wait or visit.child):
        run.status = visit.status
    if run.live and change.waits_to_start:
        if run.start.job_id is None:
            starting.request(change)
        if run.live:
            return False
    has_links = run.undo.has_children or visit.child or (visit.wait and not visit.wait.for_signals)
    if change.tx.borrowed:
        if visit.exit or run.signals_waiting:
            queueing.wake(change)
            return False
    elif has_links and not (run.live and on_signal.is_under_way(change)):
        linked_runs.read_news(change)
    return True


def _enter(change: Change) -> bool:
    """Ask the current step what to do, and do it. False if that has to be left to a worker."""
    visit, tx = change.run.visit, change.tx
    if not tx.enters_steps or (not tx.on_worker and budgets.lacks_costs(change)):
        return False
    outcome: Outcome | None = visit.late or budgets.check_transitions(change)
    if outcome is None:
        outcome = _outcome_of(partial(change.step.enter, change))
    # A caller's transaction may be reading an old snapshot, and should hold no other run's lock.
    if tx.borrowed and (visit.is_retried or not isinstance(outcome, outcomes.Call | outcomes.Sleep)):
        return False
    visit.phase = Phase.ACTIVE
    _apply_outcome(change, partial(_apply, change, budgets.pay(change, outcome) or outcome))
    return True


def _outcome_of(question: Callable[[], T]) -> T | Failure:
    try:
        return question()
    except PacketTooLarge:
        raise  # from the middle of a write, so the transaction cannot go on
    except InvalidPayload as error:
        return Failure.of(error)


def _apply_outcome(change: Change, question: Callable[[], Outcome | None]) -> None:
    while (outcome := _outcome_of(question)) is not None:
        question = partial(_apply, change, outcome)


def _apply(change: Change, outcome: Outcome) -> Outcome | None:
    """Do what the step asked. If that is over at once, return what the step answers then."""
    match outcome:
        case outcomes.Call() if change.run.visit.child and child.resumes(change):
            return child.look_again(change)
        case outcomes.Call():
            call.start(change, outcome)
        case outcomes.Sleep():
            delay.start(change, outcome)
        case outcomes.FanOut():
            fan_out.start(change, outcome)
        case outcomes.AwaitSignals() | outcomes.AwaitRuns():
            return wait.start(change, outcome)
        case outcomes.RunChild():
            return child.start(change, outcome)
        case outcomes.StartRuns():
            return independent_runs.start(change, outcome)
        case outcomes.NewRound():
            return rounds.begin_next(change, outcome)
        case Failure():
            failing.fail_step(change, outcome)
        case Advance():
            if isinstance(vetted := vet(change, outcome), Failure):
                return vetted
            _complete(change, outcome, {})
    return None


def vet(view: View, outcome: Advance) -> Advance | Failure:
    """The outcome, or the reason why the run cannot take it."""
    if outcome.goto is not None and not view.definition.layout.knows(view.run.step, outcome.goto):
        message = (
            f"step {view.step.title!r} chose the unknown step {outcome.goto!r:.200}. "
            f"The steps are {', '.join(view.definition.index_of):.1000}; END completes the run."
        )
        return Failure(FailureKind.DEFINITION_ERROR, message, undo=False)
    return budgets.check_state_size(view, outcome.output) or outcome


def finish_step(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    """A job has done the step's work, and its outcome has been vetted. Complete the step, and go on."""
    visit = change.run.visit
    if change.run.deadline_at:
        deadline.enforce(change)
    # A signal has come between a delay's job and its commit.
    if visit.due_at and (visit.due_at > change.now or on_signal.is_under_way(change)):
        visit.enter_again()
    elif not visit.exit:
        _complete(change, outcome, facts)
    proceed(change)


def _complete(change: Change, outcome: Advance, facts: dict[str, Any]) -> None:
    run = change.run
    outcome = msgspec.structs.replace(outcome, output=change.pack(outcome.output))
    if not run.live:
        run.visit.late = outcome
        change.record("step_finished_late", output=outcome.output, **facts)
        return
    if outcome.timed_out:
        owed.unfinished_step(change)
    elif change.step.compensation:
        owed.completed_step(change, outcome)
    if run.visit.child:
        children.leave_behind(change)
    _move_on(change, "step_timed_out" if outcome.timed_out else "step_completed", outcome, facts)


def leave_if_ready(change: Change) -> bool:
    """Take the visit's exit, if the step's work has stopped. It works while the run is paused, too."""
    way_out = change.run.visit.exit
    if way_out is None or not compensation.close_to_leave(change, way_out):
        return False
    _move_on(change, way_out.event, way_out.outcome, way_out.facts)
    return True


def _move_on(change: Change, event: str, outcome: Advance, facts: dict[str, Any]) -> None:
    run, output = change.run, outcome.output
    state, pruned = change.state.merged(output), None
    if change.definition.plan.prune_after:
        pruned = budgets.pruned(change, state, output) or None
        state = state.without(pruned or ())
        run.usage.written = budgets.recent_writes(change, run.usage.written, output)
    history: dict[str, Any] = {
        events.VISIT: run.visit.number,
        "goto": outcome.goto,
        "groups": dict(run.groups) or None,
    }
    if run.visit.fan and (run.visit.fan.failed or event != "step_completed"):
        history["fan"] = fan_out.tally(change, event == "step_completed" and not outcome.replaces_aggregate)
    change.record(
        event, output=output, pruned=pruned, replaceable=outcome.replaceable or None, **history, **facts
    )
    if run.replaceable or outcome.replaceable:
        keys = merges.replaceable_after(run.replaceable, run.entries, output, outcome.replaceable)
        run.replaceable = [key for key in keys if key in state]
    if run.written_by_signals:
        run.written_by_signals = {key: n for key, n in run.written_by_signals.items() if key not in output}
    run.entries = state.entries
    run.usage.transitions += 1
    if run.family.is_leg:
        run.family.returned = list(dict.fromkeys([*run.family.returned, *output]))
    target = change.definition.step_after(run.step, outcome.goto)
    if outcome.repeating or run.usage.repeats:
        _count_repeats(change, target, outcome.repeating)
    if outcome.goto and change.definition.layout.cancels(outcome.goto):
        # It stays at the step that chose this, so that a fork cannot go on as if all had been well.
        move_to(change, run.step)
        run.visit.phase = Phase.CLOSED
        ending.cancel(change)
    else:
        move_to(change, target)


def _count_repeats(change: Change, target: int, repeating: bool) -> None:
    """Leaving a loop forgets its count, and a new pass forgets those of the loops inside it."""
    here, repeats, precedes = change.run.step, change.run.usage.repeats, change.definition.layout.precedes
    count = repeats.pop(str(here), 0)
    if repeating:
        for inner in [at for at in repeats if not precedes(int(at), target) and precedes(int(at), here)]:
            del repeats[inner]
        repeats[str(here)] = count + 1


def move_to(change: Change, index: int) -> None:
    """Begin a new visit. Whatever still carries the number of the old one is now harmless."""
    run = change.run
    if run.visit.fan:
        fan_out.stop(change)
    if run.visit.wait:
        wait.stop(change, run.visit.wait)
    if run.visit.has_started and not change.past_last_step and isinstance(change.step, WaitForSignal):
        wait.close_gate(change)
    if run.status in ACTIVE:
        run.status = WorkflowStatus.RUNNING
    run.step, run.visit = index, Visit(run.visit.number + 1)


def follow_up(change: Change, job: FollowUpJob) -> None:
    """Finish what a caller's transaction began, going by how the run is now."""
    run = change.run
    if run.slots.has_tickets:
        limits.release_dropped(change.tx, run.id)
    links.delete_awaited(change.db, run.id, before_visit=run.visit.number)
    if not run.live:
        ending.clean_up(change)
    elif run.status in ACTIVE:
        queueing.release_parked(change)
    if job.retries_compensation:
        compensation.reopen(change, held=job.runs_held)
    while run.unreported:
        step_name, message, report = run.unreported.pop(0)
        change.log_error(step_name, "%s", message, report=report)
    proceed(change)
