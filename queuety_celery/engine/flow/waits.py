"""Waits for signals and for other runs. A waiting run is only rows: it holds no worker and no message."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...model import WorkflowStatus
from ...steps.base import Signal
from ...steps.outcomes import Advance, AwaitRuns, AwaitSignals, Fail
from ...store.queries import blobs, runs, signals, watches
from ...store.tables.job_details import JobKind, ReminderDetails, TimeoutDetails
from ...store.tables.records import JobStatus, Wait
from ...values.clock import micros
from ...values.state import State
from ..transaction.change import Change
from ..transaction.view import View
from . import children, failure, wakeups

_SIGNALS_PER_READ = 20
_MOST_NAMED = 10
LOST = (WorkflowStatus.FAILED, WorkflowStatus.CANCELLED)


def begin(change: Change, awaited: AwaitSignals | AwaitRuns) -> Advance | Fail | None:
    """The step's answer if what it waits for is already there."""
    visit = change.run.visit
    wait = visit.wait = Wait(for_signals=isinstance(awaited, AwaitSignals))
    visit.started = True
    answer: Advance | Fail | None
    if isinstance(awaited, AwaitSignals):
        answer = _check_signals(change, wait, awaited)
    else:
        answer = _watch(change, awaited) or _check_runs(change, wait, awaited, lock=True)
    if answer is None:
        change.run.status = wait.status
        change.record("waiting", note=_describe(awaited, wait))
        _schedule_reminders(change, awaited.timeout)
        if awaited.timeout is not None:
            due_at = wait.timeout_at = change.now + micros(awaited.timeout)
            label = change.label(f"{change.step.name}.timeout")
            job = change.new_job(
                f"timeout.{due_at}", TimeoutDetails(activation=change.activation, label=label)
            )
            change.hold(replace(job, due_at=due_at), JobStatus.PENDING, due_at)
    return answer


def _schedule_reminders(change: Change, timeout: float | None) -> None:
    name = change.step.name
    for number, (after, handler) in enumerate(change.step.reminder_times()):
        if timeout is None or after < timeout:
            due_at, label = change.now + micros(after), change.label(f"{name}.reminder")
            details = ReminderDetails(activation=change.activation, label=label, step=name, handler=handler)
            job = change.new_job(f"remind.{due_at}.{number}", details)
            change.hold(replace(job, due_at=due_at), JobStatus.PENDING, due_at)


def refresh(change: Change, wait: Wait) -> Fail | None:
    """A signal has changed the state, and with it perhaps what the step waits for."""
    if change.run.visit.child_id:
        return None
    awaited = change.step.enter(change)
    if isinstance(awaited, AwaitRuns):
        watches.delete(change.db, change.run.id)
        wait.needed = 0  # so that the runs are read again
        if problem := _watch(change, awaited):
            return problem
        change.tx.lock_statuses(awaited.ids)  # as a waiter must, to lose no wake-up
    elif isinstance(awaited, AwaitSignals):
        read = partial(signals.read, change.db, change.run.id)
        wait.seen = 0
        wait.matched = {
            name: n for name, n in wait.matched.items() if change.step.accepts(change, Signal(*read(n)))
        }
    return awaited if isinstance(awaited, Fail) else None


def _describe(awaited: AwaitSignals | AwaitRuns, wait: Wait) -> str:
    if isinstance(awaited, AwaitSignals):
        noun, names = "signal", [name for name in awaited.names if name not in wait.matched]
        needed = len(names) if awaited.mode == "all" else 1
    else:
        noun, names, needed = "workflow", [str(run_id) for run_id in awaited.ids], awaited.needed
    if len(names) == 1:
        return f"for {noun} {names[0]}"
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    share = "all" if needed == len(names) else f"{needed:,}"
    return f"for {share} of the {noun}s {', '.join(names[:_MOST_NAMED])}{more}"


def check(change: Change, wait: Wait) -> Advance | Fail | None:
    """Look again. What has arrived counts before the time-out, so one lock gives a race one outcome."""
    answer = None
    if wait.for_signals or wait.needed <= 0 or wait.spare < 0:
        awaited = awaited_by(change)
        if isinstance(awaited, AwaitSignals):
            answer = _check_signals(change, wait, awaited)
        else:
            answer = _check_runs(change, wait, awaited)
    if answer is None and wait.timeout_at is not None and change.now >= wait.timeout_at:
        return change.step.timed_out()
    return answer


def count_ending(change: Change, ended: str | None) -> None:
    """The counts only say when to read the runs again, so that n endings do not cost n reads of n runs.

    Counting one twice costs an extra read. None can be missed.
    """
    wait = change.run.visit.wait
    if wait is not None and ended and ended != "leg":
        if ended == WorkflowStatus.COMPLETED:
            wait.needed -= 1
        else:
            wait.spare -= 1


def leave(change: Change, wait: Wait) -> None:
    if wait.timeout_at is not None or change.step.reminder_times():
        change.drop_jobs([JobKind.TIMEOUT, JobKind.REMINDER], by_key=change.tx.borrowed)
    if not wait.for_signals:
        watches.delete(change.db, change.run.id, by_key=change.tx.borrowed)


def awaited_by(view: View) -> AwaitSignals | AwaitRuns:
    """Entering the step again gives the same answer, since ``refresh`` follows any change of the state."""
    if child_id := view.run.visit.child_id:
        return AwaitRuns([child_id], needed=1)
    awaited = view.step.enter(view)
    assert isinstance(awaited, AwaitSignals | AwaitRuns)
    return awaited


def runs_referred_to(view: View, from_step: int = 0) -> set[int]:
    """The runs that this run's waits would ask for, as far as its state tells yet."""
    answers = (step.enter(view) for step in view.definition.waits_for_runs(from_step))
    return {run_id for answer in answers if isinstance(answer, AwaitRuns) for run_id in answer.ids}


def _check_signals(change: Change, wait: Wait, awaited: AwaitSignals) -> Advance | Fail | None:
    run_id, needed = change.run.id, len(awaited.names) if awaited.mode == "all" else 1
    fresh: dict[int, Signal] = {}
    for signal in _candidates(change, wait, awaited) if len(wait.matched) < needed else ():
        if signal.name not in wait.matched and change.step.accepts(change, signal):
            wait.matched[signal.name], fresh[signal.number] = signal.number, signal
            if len(wait.matched) == needed:
                break
    if len(wait.matched) < needed:
        return None
    numbers = [wait.matched[name] for name in awaited.names if name in wait.matched]
    signals.consume(change.db, run_id, numbers)
    matched = [fresh.get(number) or Signal(*signals.read(change.db, run_id, number)) for number in numbers]
    return change.step.signalled(change, matched)


def _candidates(change: Change, wait: Wait, awaited: AwaitSignals) -> Iterator[Signal]:
    """The signals that the wait has not examined, oldest first.

    Signals that no wait takes pile up. Behind a pile, each name is looked up by its match key, or every
    pass of a loop would read the pile again.
    """
    oldest = signals.waiting(change.db, change.run.id, awaited.names, wait.seen, _SIGNALS_PER_READ)
    for signal in (Signal(*row) for row in oldest):
        wait.seen = signal.number
        if signal.name in awaited.names:
            yield signal
    if len(oldest) == _SIGNALS_PER_READ:
        lookups = [
            _under_key(change, wait, name, key) for name in awaited.names for key in {awaited.match_key, None}
        ]
        yield from heapq.merge(*lookups, key=lambda signal: signal.number)
        wait.seen = change.run.ledger.events  # a signal has the number of its event


def _under_key(change: Change, wait: Wait, name: str, match_key: int | None) -> Iterator[Signal]:
    after, most = wait.seen, 1  # under the wait's own key, the first nearly always fits
    while name not in wait.matched:
        found = signals.waiting_under(change.db, change.run.id, name, match_key, after, most)
        yield from (Signal(*row) for row in found)
        if len(found) < most:
            return
        after, most = found[-1].number, _SIGNALS_PER_READ


def _watch(change: Change, awaited: AwaitRuns) -> Fail | None:
    run = change.run
    if awaited.group:
        # A new dict, since an event that is yet to be written may hold the old one.
        run.ledger.groups[awaited.group] = {**run.ledger.groups[awaited.group], "awaited": True}
    if circular := {run.id, *run.ledger.ancestors}.intersection(awaited.ids):
        return Fail(
            f"InvalidState: step {change.step.name!r} waits for workflow {min(circular)}, which is this run "
            "itself or is waiting for it, so neither could ever end."
        )
    wakeups.watch(change, awaited.ids)
    return None


def _check_runs(
    change: Change, wait: Wait, awaited: AwaitRuns, *, lock: bool = False
) -> Advance | Fail | None:
    db, name = change.db, change.step.name
    statuses = change.tx.lock_statuses(awaited.ids) if lock else runs.statuses(db, awaited.ids)
    if unknown := [run_id for run_id in awaited.ids if run_id not in statuses]:
        return Fail(f"WorkflowNotFound: step {name!r} waits for workflow {unknown[0]}, which does not exist.")
    completed = [run_id for run_id in awaited.ids if statuses[run_id] is WorkflowStatus.COMPLETED]
    lost = [run_id for run_id in awaited.ids if statuses[run_id] in LOST]
    wait.needed = awaited.needed - len(completed)
    wait.spare = len(awaited.ids) - len(lost) - awaited.needed
    if wait.needed <= 0:
        if not lock:  # or one could be rewound between reading its status and its state
            return _check_runs(change, wait, awaited, lock=True)
        states = final_states(change, completed)
        if child_id := change.run.visit.child_id:
            states[child_id] = children.changes(change, child_id, states[child_id])
        return change.step.runs_completed(change, states)
    if wait.spare >= 0:
        return None
    problem = f"OutOfReach: step {name!r} needs {awaited.needed} of {len(awaited.ids)} workflows to complete"
    if not lost:
        return Fail(f"{problem}.")
    error = runs.whole(change.db, lost[0]).error
    because = (
        f"workflow {lost[0]} {'failed' if statuses[lost[0]] is WorkflowStatus.FAILED else 'was cancelled'}"
    )
    if change.run.visit.child_id:
        problem = f"ChildFailed: step {name!r} ran a child"
    failed = (run_id for run_id in lost if statuses[run_id] is WorkflowStatus.FAILED)
    undo = all(failure.of_other_run(change, run_id).undo for run_id in failed)
    return Fail(
        f"{problem}, and {because}" + (f": {error}" if error else "."), undo, is_passed_on=bool(failed)
    )


def final_states(change: Change, run_ids: list[int]) -> dict[int, State]:
    entries = runs.states(change.db, run_ids)
    return {run_id: State(entries[run_id], partial(blobs.read, change.tx.db, run_id)) for run_id in run_ids}
