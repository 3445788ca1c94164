"""Branches: releasing them through a window, counting their results, and queueing the join.

The branch rows decide when a fan-out is over. The chord only carries the news: its body is a prompt for
the join job, which does not exist until the rows say so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid5

from ...model import WorkflowStatus
from ...steps.outcomes import Fail, FanOut
from ...store.queries import branches, jobs
from ...store.queries import legs as leg_rows
from ...store.queries.legs import LegStatus
from ...store.tables.job_details import (
    BRANCH_JOBS,
    OWN_JOBS,
    BatchDetails,
    BranchDetails,
    Chord,
    StepDetails,
)
from ...store.tables.records import Fan, JobStatus, Row
from ...values.clock import micros
from ..transaction.change import Change
from . import failure, legs, retrying

# Without a window, one huge fan-out would sit in the queue ahead of every other workflow.
DEFAULT_WINDOW = 1000
_LEAST_WINDOW_OF_BATCHES = 100
_CHORD_GRACE_SECONDS = 5


@dataclass(frozen=True)
class ChordPart:
    """The task must report to its chord. With ``size``, it is the last, and the body may now run."""

    headers: str | None
    """The run's, for the body."""
    size: int | None = None


def start(change: Change, outcome: FanOut) -> None:
    run = change.run
    if run.visit.fan is not None:
        _reopen(change, run.visit.fan)
        return
    items = [None] * outcome.total if outcome.items is None else outcome.items
    fan = run.visit.fan = Fan(
        total=outcome.total,
        needed=outcome.needed,
        window=outcome.window or max(DEFAULT_WINDOW // outcome.batch_size, _LEAST_WINDOW_OF_BATCHES),
        handlers=list(outcome.handlers),
        reducer=outcome.reducer,
        chord=None
        if None in outcome.handlers or outcome.batch_size > 1
        else str(uuid5(UUID(run.ledger.uid), f"chord {change.activation}")),
        batch_size=outcome.batch_size,
    )
    branches.insert(change.db, run.id, items)
    if fan.has_settled():
        _queue_join(change, fan)
    else:
        _release_in_order(change, fan, list(enumerate(items[: fan.window * fan.batch_size])))


def _reopen(change: Change, fan: Fan) -> None:
    """After ``retry_workflow``: what succeeded stays, and what is still running is not started again."""
    fan.chord = None
    running = jobs.ids(change.db, change.run.id, OWN_JOBS)
    if fan.has_settled():
        if _join_id(change) not in running:
            _queue_join(change, fan)
        return
    branches.reopen_failed(change.db, change.run.id)
    prefix = f"{change.run.ledger.activation}."
    out = [_positions_of(job_id.removeprefix(prefix)) for job_id in running if job_id.startswith(prefix)]
    if None in fan.handlers:
        out += [
            range(leg.position, leg.position + 1)
            for leg in leg_rows.having(change.db, change.run.id, LegStatus.OPEN, change.activation)
        ]
    fan.carried, fan.returned = [position for positions in out for position in positions], []
    fan.failed, fan.next, fan.out = 0, 0, len(out)
    fill_window(change, fan)


def _positions_of(end_of_job_id: str) -> range:
    first, _, last = end_of_job_id.partition("-")
    return range(int(first), int(last or first) + 1)


def fill_window(change: Change, fan: Fan) -> None:
    if None in fan.handlers and change.run.status is WorkflowStatus.PAUSED:
        return  # a branch's job would be parked, but a leg would run
    while fan.out < fan.window and fan.returned:
        start, stop, alone = fan.returned.pop(0)
        if not alone:
            _release_batch(change, fan, range(start, stop))
            continue
        end = min(stop, start + fan.window - fan.out)
        for position, item in branches.items(change.tx.db, change.run.id, range(start, end)).items():
            _release(change, fan, position, item)
        if end < stop:
            fan.returned.insert(0, (end, stop, True))
    while fan.out < fan.window and fan.next < fan.total:
        room = (fan.window - fan.out) * fan.batch_size
        if found := branches.next_open(change.tx.db, change.run.id, fan.next, room):
            _release_in_order(change, fan, found)
        else:
            fan.next = fan.total


def _release_in_order(change: Change, fan: Fan, open_rows: Sequence[Row]) -> None:
    """Each is a position and its item. Those that the window has no room for are left for later."""
    carried = set(fan.carried)
    rows = [row for row in open_rows if row[0] not in carried]
    # An item under a limit needs a slot, and so a job, of its own.
    size = 1 if change.option(fan.handlers[0], "limits") else fan.batch_size
    first = 0
    while first < len(rows) and fan.out < fan.window:
        position, count = rows[first][0], 1
        while count < size and first + count < len(rows) and rows[first + count][0] == position + count:
            count += 1
        if size > 1:
            _release_batch(change, fan, range(position, position + count))
        else:
            _release(change, fan, *rows[first])
        first += count
    fan.next = rows[first][0] if first < len(rows) else open_rows[-1][0] + 1


def _release_batch(change: Change, fan: Fan, positions: range) -> None:
    name, first, last = change.step.name, positions[0], positions[-1]
    fan.out += 1
    details = BatchDetails(
        activation=change.activation,
        label=change.label(name),
        step=name,
        handler=fan.handlers[0],
        branch=first,
        last_branch=last,
    )
    change.enqueue(change.new_job(f"{change.activation}.{first}-{last}", details))


def _release(change: Change, fan: Fan, position: int, item: str | None) -> None:
    name = change.step.name
    handler = fan.handlers[position if item is None else 0]
    fan.out += 1
    if handler is None:
        _release_leg(change, fan, position, item)
        return
    details = BranchDetails(
        activation=change.activation,
        label=change.label(name),
        step=name,
        handler=handler,
        branch=position,
        item=item,
        chord=Chord(fan.chord, _join_id(change), *change.lane(fan.reducer)) if fan.chord else None,
    )
    change.enqueue(change.new_job(f"{change.activation}.{position}", details))


def _release_leg(change: Change, fan: Fan, position: int, item: str | None) -> None:
    """After a retry: a failed leg is retried too, and one that was undone gives way to a new one."""
    db, run_id = change.tx.db, change.run.id
    for row in (
        leg_rows.having(db, run_id, LegStatus.FAILED, change.activation, position)
        if change.run.visit.retried
        else ()
    ):
        leg = change.tx.lock(row.id)
        if retrying.is_half_undone(leg) or leg.run.status is WorkflowStatus.COMPLETED:
            # It was cancelled after the retry, or its output was refused. Either way it fails again.
            leg_rows.set_status(db, run_id, row.id, LegStatus.OPEN)
            leg_rows.mark_news(db, run_id, row.id)
            change.proceed_soon()
            return
        leg_rows.set_status(
            db, run_id, row.id, LegStatus.UNDONE if leg.run.ledger.undoing else LegStatus.OPEN
        )
        if not leg.run.ledger.undoing:
            retrying.restart(leg)
            return
    legs.start(change, position, item, fan.window)


def branch_ended(
    change: Change, position: int, result: str | Fail, facts: Mapping[str, Any], *, in_chord: bool = False
) -> ChordPart | None:
    """The run is locked already. ``facts`` are for the event of a success."""
    run, fan = change.run, change.run.visit.fan
    assert fan is not None
    where = f" (in branch {position} of step {change.step.name!r}"
    if isinstance(result, Fail) and not result.undo:
        # No mode tolerates this. The branch stays open, so a retry of the run starts it again.
        failure.fail(change, result, where=f"{where})")
        return None
    output, error = (None, result.error) if isinstance(result, Fail) else (result, None)
    if output is not None:
        change.record("branch_completed", branch=position, branch_output=output, **facts)
        if run.ledger.format > 1:  # a worker of the first release needs it in the branch's row
            output = branches.short_form(output, run.ledger.events)
    change.end_branch(position, output, error)
    fan.out -= 1
    fan.succeeded += error is None
    fan.failed += error is not None
    if not run.live or run.visit.leaving:
        return None
    if isinstance(result, Fail) and fan.needed is not None and fan.total - fan.failed < fan.needed:
        reach = "" if fan.needed == fan.total else f", so {fan.needed} of {fan.total} can no longer succeed"
        failure.fail(change, result, where=f"{where}{reach})")
        return None
    in_chord = in_chord and bool(fan.chord)
    fan.reported += in_chord
    if not fan.has_settled():
        if None not in fan.handlers:
            fill_window(change, fan)
        elif any(fan.handlers):
            change.proceed_soon()  # a signal may have been waiting for the plain branches
        return ChordPart(run.headers) if in_chord else None
    if fan.out:
        change.drop_jobs(BRANCH_JOBS)
    by_chord = in_chord and fan.reported == fan.total
    _queue_join(change, fan, by_chord=by_chord)
    return ChordPart(run.headers, fan.total) if by_chord else None


def release_legs(change: Change) -> None:
    """Once for all the legs that have ended since the last time."""
    run, fan = change.run, change.run.visit.fan
    is_open = run.live and run.visit.entered and not run.visit.leaving
    if is_open and fan and None in fan.handlers and not fan.has_settled():
        fill_window(change, fan)


def _join_id(change: Change) -> str:
    return f"{change.run.ledger.activation}.join"


def _queue_join(change: Change, fan: Fan, *, by_chord: bool = False) -> None:
    if change.run.ledger.has_legs and None in fan.handlers:
        legs.undo_uncounted(change)
    name = change.step.name
    label = change.label(f"{name}.join")
    details = StepDetails(
        activation=change.activation, label=label, step=name, handler=fan.reducer, joins=fan.chord
    )
    job = change.new_job(_join_id(change), details)
    if by_chord and not change.holds_back(job):
        # The relay publishes it only if the chord's body does not come.
        grace = min(_CHORD_GRACE_SECONDS, change.context.settings.republish_seconds)
        change.hold(job, JobStatus.PENDING, change.now + micros(grace))
    else:
        change.enqueue(job)
