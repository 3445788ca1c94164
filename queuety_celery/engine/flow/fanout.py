"""Branches: releasing them through a window, counting their results, and queueing the join.

The branch rows decide when a fan-out is over. The chord only carries the news: its body is a prompt for
the join job, which does not exist until the rows say so.
"""

from dataclasses import dataclass
from uuid import UUID, uuid5

from ...steps.outcomes import FanOut
from ...store.queries import branches, jobs
from ...store.tables.job_details import BranchDetails, Chord, JobKind, StepDetails
from ...store.tables.records import Fan, Job, JobStatus
from ...values.clock import micros
from ..transaction.change import Change
from . import failure

# Without a window, one huge fan-out would sit in the queue ahead of every other workflow.
DEFAULT_WINDOW = 1000
_CHORD_GRACE_SECONDS = 5


@dataclass(frozen=True)
class ChordPart:
    """The task must report to its chord. With ``size``, it is the last, and the body may now run."""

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
        window=outcome.window or DEFAULT_WINDOW,
        handlers=list(outcome.handlers),
        reducer=outcome.reducer,
        chord=str(uuid5(UUID(run.ledger.uid), f"chord {run.ledger.activation}")),
    )
    branches.insert(change.db, run.id, items)
    if fan.has_settled():
        _queue_join(change, fan)
    else:
        for position, item in enumerate(items[: fan.window]):
            _release(change, fan, position, item)


def _reopen(change: Change, fan: Fan) -> None:
    """After ``retry_workflow``: what succeeded stays, and what is still running is not started again."""
    fan.chord = None
    running = jobs.ids(change.db, change.run.id, [JobKind.BRANCH, JobKind.STEP])
    if fan.has_settled():
        if _join_id(change) not in running:
            _queue_join(change, fan)
        return
    branches.reopen_failed(change.db, change.run.id)
    prefix = f"{change.run.ledger.activation}."
    fan.carried = [int(job_id.removeprefix(prefix)) for job_id in running if job_id.startswith(prefix)]
    fan.failed, fan.next, fan.out = 0, 0, len(fan.carried)
    _fill_window(change, fan)


def _fill_window(change: Change, fan: Fan) -> None:
    while fan.out < fan.window and fan.next < fan.total:
        found = branches.next_open(change.tx.db, change.run.id, fan.next, fan.window - fan.out)
        if not found:
            fan.next = fan.total
        for position, item in found:
            fan.next = position + 1
            if position not in fan.carried:
                _release(change, fan, position, item)


def _release(change: Change, fan: Fan, position: int, item: str | None) -> None:
    name = change.step.name
    handler = fan.handlers[position if item is None else 0]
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
    fan.out += 1
    fan.next = position + 1


def branch_ended(
    change: Change, job: Job[BranchDetails], *, output: str | None, error: str | None
) -> ChordPart | None:
    """The run is locked already. Writing past the buffer lets the next branch reuse the job's row."""
    run, fan, position = change.run, change.run.visit.fan, job.details.branch
    assert fan is not None
    branches.end(change.tx.db, run.id, position, output=output, error=error)
    fan.out -= 1
    if error is None:
        fan.succeeded += 1
    else:
        fan.failed += 1
    if not run.live:
        return None
    if fan.needed is not None and fan.total - fan.failed < fan.needed:
        reach = "" if fan.needed == fan.total else f", so {fan.needed} of {fan.total} can no longer succeed"
        failure.fail(change, f"{error} (in branch {position} of step {change.step.name!r}{reach})")
        return None
    in_chord = bool(fan.chord and job.details.chord)
    fan.reported += in_chord
    if not fan.has_settled():
        _fill_window(change, fan)
        return ChordPart() if in_chord else None
    if fan.out:
        jobs.delete_unclaimed(change.db, run.id, [JobKind.BRANCH])
    by_chord = in_chord and fan.reported == fan.total
    _queue_join(change, fan, by_chord=by_chord)
    return ChordPart(fan.total) if by_chord else None


def _join_id(change: Change) -> str:
    return f"{change.run.ledger.activation}.join"


def _queue_join(change: Change, fan: Fan, *, by_chord: bool = False) -> None:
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
