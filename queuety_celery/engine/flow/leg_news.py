"""A parent takes notice of the legs that have ended, or have been undone."""

from ...errors import InvalidPayload, describe
from ...model import WorkflowStatus
from ...steps.outcomes import Fail
from ...store.queries import legs as leg_rows
from ...store.queries.legs import Leg, LegStatus
from ..transaction.change import Change
from . import failure, fanout, legs

_MOST_AT_ONCE = 200


def read(change: Change) -> None:
    db, run = change.db, change.run
    found = leg_rows.with_news(db, run.id, _MOST_AT_ONCE)
    for row in found:
        leg = change.tx.lock(row.id)
        if row.status in (LegStatus.UNDOING, LegStatus.STUCK):
            legs.note_undoing(change, leg)
        elif row.status is not LegStatus.OPEN or leg.run.live:
            leg_rows.set_status(db, run.id, row.id, row.status)
        elif _count(change, row, leg):
            read(change)  # the other legs are being undone now, so their rows have changed
            return
    if len(found) == _MOST_AT_ONCE:
        change.wake_later()
    fanout.release_legs(change)
    if found:
        legs.fill_undo_window(change)


def _count(change: Change, row: Leg, leg: Change) -> bool:
    """True if that settles the fan-out."""
    fan, result = change.run.visit.fan, None
    if fan and row.activation == change.activation and not fan.has_settled():
        result = _result(change, leg)
    # One that the step has no use for is as good as failed.
    status = LegStatus.COUNTED if isinstance(result, str) else LegStatus.FAILED
    leg_rows.set_status(change.tx.db, change.run.id, row.id, status)
    if fan is None or result is None:
        return False
    note = f"workflow {row.id}"
    if isinstance(result, Fail):
        change.record("leg_failed", error=result.error, branch=row.position, note=note)
    fanout.branch_ended(change, row.position, result, {"note": note})
    return fan.has_settled()


def _result(change: Change, leg: Change) -> str | Fail:
    if leg.run.status is WorkflowStatus.FAILED:
        return failure.of_other_run(change, leg.run.id)
    if leg.run.status is WorkflowStatus.CANCELLED:
        return Fail(f"ChildFailed: the leg {leg.run.id} was cancelled")
    state = leg.state
    try:
        return change.step.branch_output(
            {key: state.get(key) for key in leg.run.ledger.returned if key in state}
        )
    except InvalidPayload as error:
        return Fail(describe(error))
