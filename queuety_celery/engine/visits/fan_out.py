"""``FanOut``: releasing branches through a window, counting their results, and queueing the join.

A branch is a job, an item of a batch, or a leg. The branches' rows decide when a fan-out is over.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...failure import Doubt, Failure
from ...model import WorkflowStatus
from ...steps.outcomes import FanOut
from ...store.db.columns import Row
from ...store.queries import attachments, branches, jobs, links
from ...store.queries.links import LinkStatus
from ...store.tables.job import BRANCH_JOBS, VISIT_JOBS, BatchJob, BranchJob, JoinJob, branch_id, join_id
from ...store.tables.run import Fan, Phase
from ...values.state import pack_entry
from .. import children, failing, queueing, retrying, strays
from ..transaction import Change

# Without a window, one huge fan-out would sit in the queue ahead of every other workflow.
_DEFAULT_WINDOW = 1000
_LEAST_WINDOW_OF_BATCHES = 100
# A wide window is refilled in one go when this many branches have ended, which saves each a round trip.
_WIDE, _REFILL = 1000, 20
_MOST_FAILURES_KEPT, _LONGEST_ERROR = 200, 500


def start(change: Change, outcome: FanOut) -> None:
    visit, items = change.run.visit, outcome.items
    if visit.fan is not None:
        _reopen(change, visit.fan)
        return
    fan = visit.fan = Fan(len(items), outcome.needed, window_of(outcome), outcome.batch_size)
    fan.runs_all = outcome.runs_all
    branches.insert(change.db, change.run.id, items)
    if fan.has_settled():
        _queue_join(change, fan)
    else:
        _release_in_order(change, fan, list(enumerate(items[: fan.window * fan.batch_size])))


def window_of(outcome: FanOut) -> int:
    return outcome.window or max(_DEFAULT_WINDOW // outcome.batch_size, _LEAST_WINDOW_OF_BATCHES)


def stop(change: Change) -> None:
    branches.delete(change.db, change.run.id, by_key=change.tx.borrowed)


def tally(change: Change, has_aggregate: bool) -> dict[str, Any]:
    """For the event that ends the visit, which deletes the branches' rows."""
    run, fan = change.run, change.run.visit.fan
    assert fan is not None
    run.failed_branches += fan.failed
    counts: dict[str, Any] = {"total": fan.total, "succeeded": fan.succeeded, "failed": fan.failed}
    if fan.failed and not (has_aggregate and change.step.aggregate_key):
        rows = attachments.failed_branches(change.db, run.id, 0, _MOST_FAILURES_KEPT)
        counts["failures"] = [(at, item, error[:_LONGEST_ERROR]) for at, item, error in rows]
    return counts


def _reopen(change: Change, fan: Fan) -> None:
    """After ``retry_workflow``: what succeeded stays, and what is still running is not started again."""
    run = change.run
    running = jobs.of_visit(change.db, run.id, run.visit.number, VISIT_JOBS)
    branches.reopen(change.db, run.id, fan.cut_short)
    for position in fan.cut_short:
        strays.note_doubt(change, run.visit.number, range(position, position + 1), Doubt.CUT_SHORT)
    fan.succeeded, fan.cut_short = fan.succeeded - len(fan.cut_short), []
    if fan.has_settled():
        if not any(isinstance(job, JoinJob) for job in running):
            _queue_join(change, fan)
        return
    branches.reopen_failed(change.db, run.id)
    out: list[Sequence[int]] = [job.positions for job in running if isinstance(job, BatchJob)]
    out += [[job.position] for job in running if isinstance(job, BranchJob)]
    out += [[leg.position] for leg in links.having(change.db, run.id, LinkStatus.OPEN, run.visit.number)]
    fan.carried, fan.returned = [position for positions in out for position in positions], []
    fan.failed, fan.first_failure, fan.next, fan.out = 0, None, 0, len(out)
    fill_window(change)


def fill_window(change: Change) -> None:
    """Release branches while the window has room, unless the fan-out is over or has been stopped."""
    run, fan = change.run, change.run.visit.fan
    if fan is None or fan.has_settled() or not run.live or run.visit.exit:
        return
    if run.status is WorkflowStatus.PAUSED and change.fan_step.legs():
        return  # a branch's job would be parked, but a leg would run
    while fan.out < fan.window and fan.returned:
        first, end, alone = fan.returned.pop(0)
        if not alone:
            _release_batch(change, fan, range(first, end))
            continue
        fitting = range(first, min(end, first + fan.window - fan.out))
        for position, item in branches.items(change.tx.db, run.id, fitting).items():
            _release(change, fan, position, item)
        if fitting.stop < end:
            fan.returned.insert(0, (fitting.stop, end, True))
    while fan.out < fan.window and fan.next < fan.total:
        room = (fan.window - fan.out) * fan.batch_size
        if found := branches.next_open(change.tx.db, run.id, fan.next, room):
            _release_in_order(change, fan, found)
        else:
            fan.next = fan.total


def release_legs(change: Change) -> None:
    """Fill the window once for all the legs that have ended since the last time."""
    visit = change.run.visit
    if visit.fan and visit.phase is Phase.ACTIVE and change.fan_step.legs():
        fill_window(change)


def _release_in_order(change: Change, fan: Fan, open_rows: Sequence[Row]) -> None:
    """Each row is a position and its item. Those that the window has no room for are left for later."""
    carried = set(fan.carried)
    rows = [row for row in open_rows if row[0] not in carried]
    # An item under a limit needs a slot, and so a job, of its own.
    size = 1 if change.option(change.fan_step.branch_handlers().get(0), "limits") else fan.batch_size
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
    step, first, last = change.fan_step, positions[0], positions[-1]
    fan.out += 1
    job_id, handler = f"{change.run.visit.number}.{first}-{last}", step.branch_handlers()[0]
    name = step.name
    job = BatchJob(
        id=job_id, label=step.title, step=name, handler=handler, position=first, last_position=last
    )
    queueing.add(change, job)


def _release(change: Change, fan: Fan, position: int, item: str | None) -> None:
    step = change.fan_step
    fan.out += 1
    if change.run.visit.is_retried and fan.has_legs and _resume_leg(change, position):
        return
    if isinstance(work := step.work()[step.place_of(position)], str):
        job_id = branch_id(change.run.visit.number, position)
        name = step.name
        job = BranchJob(id=job_id, label=step.title, step=name, handler=work, position=position, item=item)
        job.is_in_chord = not fan.runs_all
        queueing.add(change, job)
    else:
        definition = change.definition.legs[step.name][step.place_of(position)]
        state = step.leg_state(change.state, item).entries
        children.start_leg(change, definition, state, position, has_item=item is not None)


def _resume_leg(change: Change, position: int) -> bool:
    """After a retry, a failed leg is retried too. False if the position needs a new leg."""
    db, run = change.tx.db, change.run
    for link in links.having(db, run.id, LinkStatus.FAILED, run.visit.number, position):
        leg = change.tx.lock(link.target_id)
        if retrying.is_half_undone(leg) or leg.run.status is WorkflowStatus.COMPLETED:
            # It was cancelled after the retry, or its output was refused. Either way it fails again.
            links.set_status(db, link, LinkStatus.OPEN)
            links.mark_news(db, link)
            change.proceed_soon()
            return True
        if retrying.resume_child(link, leg):
            return True
    return False


def split_batch(change: Change, job: BatchJob, ended: int, *, alone: bool) -> None:
    """The first items of a batch are about to be recorded as branches. Put the rest back to be released.

    With ``alone``, each of those gets a job of its own.
    """
    fan = change.run.visit.fan
    if fan is not None and job.visit == change.run.visit.number:
        fan.out += ended - 1
        if rest := job.positions[ended:]:
            fan.returned.insert(0, (rest.start, rest.stop, alone))


def branch_ended(change: Change, position: int, result: str | Failure, facts: Mapping[str, Any]) -> None:
    """Count a branch's encoded output or its failure. ``facts`` are for the event of a success."""
    run, fan, step = change.run, change.run.visit.fan, change.fan_step
    assert fan is not None
    where = f" (in branch {position} of step {step.title!r}"
    if isinstance(result, str):
        output = change.branch_outputs[position] = pack_entry(result, change.unsaved_texts)
        change.record("branch_completed", branch=position, branch_output=output, **facts)
        fan.succeeded += 1
        strays.note_success(change, position)
    elif result.undo:
        change.branch_errors[position] = str(result)
        fan.failed += 1
        if fan.runs_all and (fan.first_failure is None or position < fan.first_failure[0]):
            fan.first_failure = position, result
    else:
        # No mode tolerates this. The branch stays open, so a retry of the run starts it again.
        failing.fail_step(change, result, f"{where})")
        return
    fan.out -= 1
    if not run.live or run.visit.exit:
        return
    if fan.first_failure and fan.succeeded + fan.failed == fan.total:
        position, result = fan.first_failure
        failing.fail_step(change, result, f" (in branch {position} of step {step.title!r})")
    elif (
        fan.needed is not None
        and fan.total - fan.failed < fan.needed
        and not fan.runs_all
        and isinstance(result, Failure)
    ):
        reach = "" if fan.needed == fan.total else f", so {fan.needed} of {fan.total} can no longer succeed"
        failing.fail_step(change, result, f"{where}{reach})")
    elif fan.has_settled():
        if fan.out:
            queueing.drop(change, *BRANCH_JOBS)
        _queue_join(change, fan)
    elif not step.legs():
        if fan.window < _WIDE or fan.returned or fan.out <= fan.window - _REFILL:
            fill_window(change)
    elif step.branch_handlers():
        change.proceed_soon()  # a signal may have been waiting for the plain branches


def _queue_join(change: Change, fan: Fan) -> None:
    step, run = change.fan_step, change.run
    if fan.has_legs:
        children.undo_uncounted(change)
    follows = 0 if fan.has_legs or fan.runs_all or fan.batch_size > 1 else fan.succeeded + fan.failed
    job_id, label = join_id(run.visit.number), f"{step.title}.join"
    job = JoinJob(id=job_id, label=label, step=step.name, handler=step.reducer, follows=follows)
    queueing.add(change, job)
