"""``AwaitSignals`` and ``AwaitRuns``. A waiting run is only rows: it holds no worker and no message."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import msgspec
from sqlalchemy import Connection

from ...errors import InvalidPayload
from ...failure import Failure, FailureKind
from ...model import WorkflowStatus
from ...steps.outcomes import Advance, AwaitRuns, AwaitSignals, Signal
from ...store.queries import blobs, links, runs, signals
from ...store.tables.job import ReminderJob, TimeoutJob
from ...store.tables.run import Answer, Run, Wait
from ...values.clock import micros
from ...values.state import State
from .. import deadlocks, queueing, wakeups
from ..transaction import Change
from ..view import View

_SIGNALS_PER_READ = 20
_MOST_NAMED = 10
LOST = (WorkflowStatus.FAILED, WorkflowStatus.CANCELLED)


def start(change: Change, awaited: AwaitSignals | AwaitRuns) -> Advance | Failure | None:
    """The step's outcome, if what it waits for is already there."""
    visit, name, title = change.run.visit, change.step.name, change.step.title
    wait = visit.wait = Wait(for_signals=isinstance(awaited, AwaitSignals))
    visit.has_started, visit.began_with = True, None
    outcome: Advance | Failure | None
    if isinstance(awaited, AwaitSignals):
        outcome = _check_signals(change, wait, awaited)
    else:
        outcome = _link(change, awaited) or _check_runs(change, wait, awaited, lock=True)
        outcome = outcome or _closes_circle(change, awaited)
    if outcome is not None:
        return outcome
    change.run.status = visit.status
    change.record("waiting", note=_describe(awaited, wait))
    for number, (after, handler) in enumerate(awaited.reminders):
        if awaited.timeout is None or after < awaited.timeout:
            due_at = change.now + micros(after)
            job_id = f"remind.{due_at}.{number}"
            job = ReminderJob(id=job_id, label=f"{title}.reminder", step=name, handler=handler)
            queueing.add_time_limit(change, job, due_at)
            wait.has_timers = True
    if awaited.timeout is not None:
        due_at = wait.timeout_at = change.now + micros(awaited.timeout)
        queueing.add_time_limit(change, TimeoutJob(id=f"timeout.{due_at}", label=f"{title}.timeout"), due_at)
        wait.has_timers = True
    return None


def check(change: Change) -> Advance | Failure | None:
    """Look again. What has arrived counts before the time-out, so one lock gives a race one outcome."""
    wait, outcome = change.run.visit.wait, None
    assert wait is not None
    if wait.for_signals or wait.needed <= 0 or wait.spare < 0:
        awaited = awaited_by(change)
        if isinstance(awaited, AwaitSignals):
            outcome = _check_signals(change, wait, awaited)
        else:
            outcome = _check_runs(change, wait, awaited)
    if outcome is None and wait.timeout_at is not None and change.now >= wait.timeout_at:
        return awaited_by(change).on_timeout
    return outcome


def refresh(change: Change, wait: Wait) -> Failure | None:
    """The state has changed, and with it perhaps what the step waits for."""
    awaited = change.step.enter(change)
    if isinstance(awaited, AwaitRuns):
        wakeups.stop_awaiting(change)
        wait.needed = 0  # so that the runs are read again
        if problem := _link(change, awaited):
            return problem
        change.tx.lock_statuses(awaited.ids)  # as a waiter must, to lose no wake-up
        return _closes_circle(change, awaited)
    if isinstance(awaited, AwaitSignals):
        read = partial(signals.read, change.db, change.run.id)
        wait.seen = 0
        wait.matched = {name: n for name, n in wait.matched.items() if awaited.accepts(Signal(*read(n)))}
    return awaited if isinstance(awaited, Failure) else None


def stop(change: Change, wait: Wait) -> None:
    if wait.has_timers:
        queueing.drop(change, TimeoutJob, ReminderJob)
    if not wait.for_signals:
        wakeups.stop_awaiting(change)


def awaited_by(view: View) -> AwaitSignals | AwaitRuns:
    """What a waiting run waits for. ``refresh`` keeps the step's answer and the wait in agreement."""
    if child_id := view.run.visit.child:
        return AwaitRuns(ids=[child_id], needed=1)
    awaited = view.step.enter(view)
    assert isinstance(awaited, AwaitSignals | AwaitRuns)
    return awaited


def runs_referred_to(view: View, from_step: int = 0) -> set[int]:
    """The runs that this run's waits would ask for, as far as its state tells yet."""
    answers = (step.enter(view) for step in view.definition.waits_for_runs(from_step))
    return {run_id for answer in answers if isinstance(answer, AwaitRuns) for run_id in answer.ids}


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


def _check_signals(change: Change, wait: Wait, awaited: AwaitSignals) -> Advance | Failure | None:
    """Once the wait has all the signals that it needs, consume them and finish the step."""
    run_id, needed = change.run.id, len(awaited.names) if awaited.mode == "all" else 1
    fresh: dict[int, Signal] = {}
    _take_answers(change, wait, awaited)
    bound = {answer.number for answer in change.run.gates.answers}
    for signal in _candidates(change, wait, awaited) if len(wait.matched) < needed else ():
        if signal.name not in wait.matched and signal.number not in bound and awaited.accepts(signal):
            wait.matched[signal.name], fresh[signal.number] = signal.number, signal
            if len(wait.matched) == needed:
                break
    if len(wait.matched) < needed:
        return None
    numbers = [wait.matched[name] for name in awaited.names if name in wait.matched]
    matched = [fresh.get(number) or Signal(*signals.read(change.db, run_id, number)) for number in numbers]
    try:
        outcome = change.step.finish(change, matched)
    except InvalidPayload as error:
        outcome = Failure.of(error)
    if isinstance(outcome, Advance) and (newer := change.run.written_by_signals):
        output = {key: one for key, one in outcome.output.items() if newer.get(key, 0) < max(numbers)}
        outcome = msgspec.structs.replace(outcome, output=output)
    if isinstance(outcome, Advance) or outcome.undo:  # after a mistake in the code, a retry takes them again
        signals.consume(change.db, run_id, numbers)
        change.run.gates.answers = [one for one in change.run.gates.answers if one.number not in numbers]
    return outcome


def _take_answers(change: Change, wait: Wait, awaited: AwaitSignals) -> None:
    """Those that were given to this very gate come before any other signal."""
    for answer in change.run.gates.answers:
        if answer.step == change.step.name and answer.number not in wait.matched.values():
            signal = Signal(*signals.read(change.db, change.run.id, answer.number))
            if signal.rejects or awaited.accepts(signal):  # a change of the state does not revoke a no
                wait.matched[answer.name] = answer.number
            else:
                discard_answers(change, [answer], "its data does not match")


def close_gate(change: Change) -> None:
    """The run leaves a wait for signals. An answer that it has not taken must not meet a later visit."""
    gates, name = change.run.gates, change.step.name
    discard_answers(
        change, [answer for answer in gates.answers if answer.step == name], "the run has left it"
    )
    if name not in gates.passed:
        gates.passed.append(name)


def discard_answers(change: Change, answers: Sequence[Answer], reason: str) -> None:
    for answer in answers:
        signals.consume(change.db, change.run.id, [answer.number])
        change.record("signal_discarded", output={}, note=f"{answer.name}, for step {answer.step}: {reason}")
    change.run.gates.answers = [one for one in change.run.gates.answers if one not in answers]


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
        keys = {awaited.match_key, None}
        lookups = [_under_key(change, wait, name, key) for name in awaited.names for key in keys]
        yield from heapq.merge(*lookups, key=lambda signal: signal.number)
        wait.seen = change.run.events  # a signal has the number of its event


def _under_key(change: Change, wait: Wait, name: str, match_key: int | None) -> Iterator[Signal]:
    after, most = wait.seen, 1  # under the wait's own key, the first nearly always fits
    while name not in wait.matched:
        found = signals.waiting_under(change.db, change.run.id, name, match_key, after, most)
        yield from (Signal(*row) for row in found)
        if len(found) < most:
            return
        after, most = found[-1].number, _SIGNALS_PER_READ


def _link(change: Change, awaited: AwaitRuns) -> Failure | None:
    run = change.run
    if awaited.group:
        # A new dict, since an event that is yet to be written may hold the old one.
        run.groups[awaited.group] = {**run.groups[awaited.group], "awaited": True}
    if circular := {run.id, *run.family.ancestors}.intersection(awaited.ids):
        message = (
            f"step {change.step.title!r} waits for workflow {min(circular)}, which is this run "
            "itself or is waiting for it, so neither could ever end."
        )
        return Failure(FailureKind.INVALID_STATE, message)
    wakeups.await_runs(change, awaited.ids)
    return None


def _closes_circle(change: Change, awaited: AwaitRuns) -> Failure | None:
    """Of two runs that begin to wait for each other, the second sees the first, since it has locked it."""
    if awaited.timeout is not None or not links.leading_to(change.db, [change.run.id]):
        return None
    circle = deadlocks.circle_through(change.tx, change.run.id)
    return deadlocks.failure_for(circle) if circle else None


def count_endings(wait: Wait, statuses: Iterable[WorkflowStatus]) -> None:
    """The counts only say when to read all the runs again, so that n endings do not cost n reads of n runs.

    Counting one twice costs an extra read. None can be missed.
    """
    for status in statuses:
        wait.needed -= status is WorkflowStatus.COMPLETED
        wait.spare -= status in LOST


def _check_runs(
    change: Change, wait: Wait, awaited: AwaitRuns, *, lock: bool = False
) -> Advance | Failure | None:
    db, name = change.db, change.step.title
    statuses = change.tx.lock_statuses(awaited.ids) if lock else runs.statuses(db, awaited.ids)
    if unknown := [run_id for run_id in awaited.ids if run_id not in statuses]:
        message = f"step {name!r} waits for workflow {unknown[0]}, which does not exist."
        return Failure(FailureKind.WORKFLOW_NOT_FOUND, message)
    completed = [run_id for run_id in awaited.ids if statuses[run_id] is WorkflowStatus.COMPLETED]
    lost = [run_id for run_id in awaited.ids if statuses[run_id] in LOST]
    wait.needed = awaited.needed - len(completed)
    wait.spare = len(awaited.ids) - len(lost) - awaited.needed
    if wait.needed > 0 and wait.spare >= 0:
        return None
    if not lock:  # or one could be retried or rewound between reading its status and reading the rest
        return _check_runs(change, wait, awaited, lock=True)
    if wait.needed <= 0:
        entries = runs.states(db, completed)
        states = {one: State(entries[one], partial(_fetch, db, one)) for one in completed}
        return change.step.finish(change, states)
    problem = f"step {name!r} needs {awaited.needed} of {len(awaited.ids)} workflows to complete"
    found = runs.without_state(db, lost)
    return failure_for_lost([found[run_id] for run_id in lost], FailureKind.OUT_OF_REACH, problem)


def _fetch(db: Connection, run_id: int, digest: str) -> str:
    return blobs.read(db, run_id, {digest})[digest]


def failure_for_lost(lost: Sequence[Run], kind: FailureKind, problem: str) -> Failure:
    """The failure of a step that needed these runs, which have failed or were cancelled."""
    if not lost:
        return Failure(kind, f"{problem}.")
    first = lost[0]
    failed = [run.failure for run in lost if run.status is WorkflowStatus.FAILED and run.failure]
    because = f"workflow {first.id} {'failed' if first.status is WorkflowStatus.FAILED else 'was cancelled'}"
    message = f"{problem}, and {because}" + (f": {first.error}" if first.error else ".")
    return Failure(kind, message, all(failure.undo for failure in failed), is_passed_on=bool(failed))
