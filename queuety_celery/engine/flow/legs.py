"""The runs that are undone with their parent: legs, and children that completed under ``compensate=True``.

A leg never locks its parent. It marks its row in the parent's list, and one wake job reads all such news.
"""

from ...model import WorkflowStatus
from ...store.queries import legs, runs
from ...store.queries.legs import Leg, LegStatus
from ..transaction.change import Change
from . import children, owed

MOST_UNDONE_AT_ONCE = 100
_ERRORS_SHOWN = 10
_BEING_UNDONE = (LegStatus.TO_UNDO, LegStatus.UNDOING)
_STANDING = (LegStatus.OPEN, LegStatus.COUNTED, LegStatus.FAILED)


def start(parent: Change, position: int, item: str | None, window: int) -> None:
    leg = children.create_leg(parent, position, item)
    row = Leg(leg.run.id, parent.activation, position, min(window, MOST_UNDONE_AT_ONCE), LegStatus.OPEN)
    legs.insert(parent.tx.db, parent.run.id, row)
    parent.run.ledger.has_legs = parent.run.visit.started = True
    leg.proceed_soon()


def keep_child(parent: Change) -> None:
    """The child of the current step has completed."""
    child_id = parent.run.visit.child_id
    if child_id and parent.step.undoes_child() and not legs.exists(parent.db, parent.run.id, child_id):
        legs.insert(parent.db, parent.run.id, Leg(child_id, parent.activation, 0, 1, LegStatus.COUNTED))
        parent.run.ledger.has_legs = True


def stop(parent: Change, activation: int) -> None:
    """Cancel the legs that may still be going forward. That cannot wait for room in the window."""
    if parent.run.ledger.has_legs:
        for row in legs.having(parent.db, parent.run.id, LegStatus.OPEN, activation):
            _undo(parent, row)


def undo_uncounted(parent: Change) -> None:
    """The step goes on without them, and does not wait."""
    stop(parent, parent.activation)
    legs.mark_to_undo(parent.db, parent.run.id, parent.activation, LegStatus.FAILED)
    fill_undo_window(parent)


def undo_since(parent: Change, activation: int) -> bool:
    """Take undoing further, back to the legs of this visit. True once they are all undone.

    Of a run that is not being undone as a whole, only the visit that it is leaving is begun.
    """
    run = parent.run
    if not run.ledger.has_legs:
        return True
    begins = run.ledger.undoing or (run.live and run.visit.leaving is not None)
    found = legs.newest_activations(parent.db, run.id, (*_BEING_UNDONE, *(_STANDING if begins else ())))
    newest = max(found.values(), default=0)
    if not found or newest < activation:
        return True
    if any(found.get(status) == newest for status in _STANDING):
        stop(parent, newest)
        for status in (LegStatus.COUNTED, LegStatus.FAILED):
            legs.mark_to_undo(parent.db, run.id, newest, status)
        fill_undo_window(parent)
        return undo_since(parent, activation)
    return False


def fill_undo_window(parent: Change) -> None:
    db, run_id = parent.db, parent.run.id
    while first := legs.having(db, run_id, LegStatus.TO_UNDO, most=1):
        activation, window = first[0].activation, first[0].undo_window
        room = window - len(legs.having(db, run_id, LegStatus.UNDOING, activation, most=window))
        if room <= 0:
            return
        for row in legs.having(db, run_id, LegStatus.TO_UNDO, activation, most=room):
            _undo(parent, row)


def _undo(parent: Change, row: Leg) -> None:
    leg = parent.tx.lock(row.id)
    if leg.run.status is not WorkflowStatus.CANCELLED:
        owed.cancel(leg)
    note_undoing(parent, leg)


def note_undoing(parent: Change, leg: Change) -> None:
    if leg.run.compensation == owed.RUNNING:
        status = LegStatus.UNDOING
    else:
        status = LegStatus.STUCK if owed.is_stuck(leg) else LegStatus.UNDONE
    legs.set_status(parent.tx.db, parent.run.id, leg.run.id, status)


def stuck(parent: Change) -> list[Change]:
    rows = legs.having(parent.db, parent.run.id, LegStatus.STUCK) if parent.run.ledger.has_legs else []
    return [parent.tx.lock(row.id) for row in rows]


def undo_errors(parent: Change, activation: int | None = None) -> list[str]:
    if not parent.run.ledger.has_legs:
        return []
    rows = legs.having(parent.db, parent.run.id, LegStatus.STUCK, activation, most=_ERRORS_SHOWN)
    ledgers = runs.ledgers(parent.db, [row.id for row in rows])
    return [owed.error_in_child(leg_id, ledger.undo_error) for leg_id, ledger in ledgers.items()]
