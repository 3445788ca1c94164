"""``on_signal``: signals that a run takes wherever it is, one at a time and oldest first.

While one has a job, the run stays where it is: no wait ends, no leg is counted and no step begins.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import InvalidPayload
from ..failure import Failure, FailureKind
from ..model import ACTIVE, CANCEL, END, NEXT
from ..steps import merges
from ..steps.layout import from_the_top
from ..steps.outcomes import Advance, Signal
from ..store.queries import jobs, signals
from ..store.tables.job import ATTEMPT_JOBS, BRANCH_JOBS, VISIT_JOBS, JobStatus, SignalJob
from ..store.tables.run import Exit, Phase, Run
from ..values import codec
from ..values.state import Entries, entries_of
from . import budgets, failing, queueing, starting
from .transaction import Change
from .view import View
from .visits import delay, wait

_MOST_LATECOMERS = 100


def is_under_way(change: Change) -> bool:
    return bool(change.run.signals_waiting) and jobs.any_of(change.db, change.run.id, (SignalJob,))


def owes_step_a_turn(change: Change) -> bool:
    """A step lets the signals that it finds go first, and some later ones.

    A flood must not stop it for good.
    """
    visit = change.run.visit
    if visit.signals_ahead != 0 or change.past_last_step:
        return False
    return (
        visit.phase is Phase.READY or bool(visit.wait or visit.child) or 0 < (visit.due_at or 0) <= change.now
    )


def may_start(change: Change) -> bool:
    """A signal's handler never runs beside a handler of the step. A step in doubt is retried first."""
    run, visit = change.run, change.run.visit
    if visit.phase is Phase.READY:
        return visit.late is None and not (visit.is_retried and jobs.any_of(change.db, run.id, VISIT_JOBS))
    if not _is_waiting(change):
        if visit.fan and not run.takes_signal_first:
            queueing.release_parked(change)  # a branch has succeeded since the others were held back
        return run.takes_signal_first and _park_step(change)
    has_handlers = visit.fan is not None and change.fan_step.branch_handlers()
    return _is_waiting(change) and not (has_handlers and jobs.any_of(change.db, run.id, BRANCH_JOBS))


def _park_step(change: Change) -> bool:
    """Hold the step's next attempt back until the signals are handled. False if it has begun."""
    found = jobs.lock_of_kinds(change.db, change.run.id, ATTEMPT_JOBS)
    if any(job.status not in (JobStatus.PARKED, JobStatus.RUNNING) for job in found):
        queueing.queue_again(change, ATTEMPT_JOBS)
    return all(job.status is not JobStatus.RUNNING for job in found)


def _is_waiting(view: View) -> bool:
    """Whether the step waits for a signal, other runs, a moment or legs."""
    visit = view.run.visit
    waits_for_legs = (
        visit.fan and (visit.fan.has_legs or view.fan_step.legs()) and not visit.fan.has_settled()
    )
    return bool(visit.wait or visit.due_at or (visit.child and not visit.exit) or waits_for_legs)


def start_next(change: Change) -> None:
    takers, visit = change.definition.signal_handlers, change.run.visit
    visit.signals_ahead = (visit.signals_ahead or change.run.signals_waiting + _MOST_LATECOMERS) - 1
    signal = Signal(*signals.oldest_waiting(change.db, change.run.id, takers))
    name, number = signal.name, signal.number
    if handler := takers[name]["handler"]:
        label = f"on_signal.{name}"
        job = SignalJob(id=f"signal.{number}", label=label, step=name, handler=handler, number=number)
        job.is_request = bool(signal.is_request)
        queueing.add(change, job)
        return
    try:
        outcome = vet(change, Advance(merged_data(change, signal)))
    except InvalidPayload as error:
        outcome = Failure.of(error)
    if isinstance(outcome, Failure):
        _consume(change, number)  # or no retry could ever get past it
        failing.fail_run(change, outcome, f" (in the signal {name!r})")
    else:
        finish(change, name, number, outcome, {}, reply={"output": {}} if signal.is_request else None)


def merged_data(view: View, signal: Signal) -> Entries:
    """What the signal adds to the state by itself."""
    taker, data = view.definition.signal_handlers[signal.name], codec.decode(signal.data)
    if taker["result_key"]:
        return entries_of({taker["result_key"]: data}, "state")
    return {} if taker["handler"] else entries_of(data, "signal")


def vet(view: View, outcome: Advance) -> Advance | Failure:
    """The outcome of a signal's handler, or the reason why the run cannot take it."""
    goto, names = outcome.goto, view.definition.index_of
    if goto in names:
        # The handler belongs to the whole run, so the name is never one of a detour's own.
        outcome = Advance(outcome.output, from_the_top(str(goto)))
    elif goto not in (None, NEXT, END, CANCEL):
        steps = f"{', '.join(names):.1000}"
        message = f"a signal's handler chose the unknown step {goto!r:.200}. The steps are {steps}."
        return Failure(FailureKind.DEFINITION_ERROR, message, undo=False)
    too_large = budgets.check_state_size(view, outcome.output, by="a signal")
    return too_large or starting.problem_with_new_keys(view, view.state.merged(outcome.output)) or outcome


def finish(
    change: Change,
    name: str,
    number: int,
    outcome: Advance,
    facts: dict[str, Any],
    event: str = "signal_handled",
    reply: Mapping[str, Any] | None = None,
) -> None:
    """Consume the signal, in the transaction that stores what its handler returned."""
    _consume(change, number, reply)
    output = change.pack(outcome.output)
    change_state(change, output)
    change.run.written_by_signals |= dict.fromkeys(output, number)
    change.record(event, **{"output": output, "note": name, **facts})
    if change.run.undo.has_begun:
        return
    # NEXT ends a wait. It never skips a step that the run is about to enter, or to retry.
    if outcome.goto is not None and (outcome.goto != NEXT or _is_waiting(change)):
        facts = {"note": f"by the signal {name}"}
        failing.leave(change, Exit("step_interrupted", Advance(goto=outcome.goto), facts))
    elif output and (problem := refresh_visit(change)):
        failing.fail_step(change, problem)
    release_step(change)


def drop(change: Change, number: int, reply: Mapping[str, Any] | None, event: str, **facts: Any) -> None:
    """Consume a signal that changes nothing, because it was refused or withdrawn."""
    _consume(change, number, reply)
    change.record(event, **facts)
    release_step(change)


def release_step(change: Change) -> None:
    """Let an attempt go that was held back for signals, if none is left."""
    run = change.run
    if (
        not run.signals_waiting
        and run.status in ACTIVE
        and run.visit.has_started
        and not _waits_without_jobs(run)
    ):
        queueing.release_parked(change)


def _waits_without_jobs(run: Run) -> bool:
    return bool(run.visit.wait or run.visit.due_at or run.visit.child)


def change_state(change: Change, output: Entries, removed: Collection[str] = ()) -> None:
    """Apply a change that comes from a signal or an operator, and not from a step."""
    run = change.run
    if run.visit.has_started and run.visit.began_with is None:
        run.visit.began_with = run.entries
    kept = [key for key in run.replaceable if key not in removed]
    run.replaceable = merges.replaceable_after(kept, run.entries, output, ())
    starting.change_state(change, change.state.without(removed).merged(output))
    if change.definition.plan.prune_after:  # like the payload, it is never pruned
        run.usage.payload_keys = list(dict.fromkeys([*run.usage.payload_keys, *output]))


def refresh_visit(change: Change) -> Failure | None:
    """The state has changed, and with it perhaps what the step waits for."""
    visit = change.run.visit
    if visit.due_at:
        delay.refresh(change)
    elif change.run.live and visit.phase is Phase.ACTIVE and visit.wait:
        return wait.refresh(change, visit.wait)
    return None


def _consume(change: Change, number: int, reply: Mapping[str, Any] | None = None) -> None:
    run = change.run
    signals.consume(change.db, run.id, [number], reply)
    run.signals_waiting -= 1
    if not run.signals_waiting:
        run.visit.signals_ahead = None
