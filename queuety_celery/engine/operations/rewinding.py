"""Going on from an earlier step, or from the same step in a copy."""

from copy import deepcopy
from functools import partial
from typing import Any

from sqlalchemy import Connection

from ...errors import InvalidTransition
from ...model import WorkflowStatus
from ...store.queries import events, jobs, run_rows, runs
from ...store.queries import legs as leg_rows
from ...store.queries.legs import LegStatus
from ...store.tables.job_details import STEP_JOBS
from ...values.state import Entries
from ..flow import advance, children, compensate, launch, legs, owed, retrying, waits
from ..transaction.change import Change
from . import history

_INHERITED = ("transitions", "cost", "repeats", "payload_keys", "written", "started_workflows")


def rewind(change: Change, to_step: int | str) -> None:
    run, ledger, index = change.run, change.run.ledger, change.step_index(to_step)
    if ledger.undoing:
        raise _refusal(change, f"{compensate.why_final(change)}. Dispatch a new run")
    if change.tx.borrowed and events.count(change.db, run.id) != ledger.events:
        raise _refusal(change, "it has moved on since your transaction took its snapshot. Begin another")
    _require_waiting_parent(change)
    checkpoint = history.after_step(change, index)
    if checkpoint.goto is not None and not change.definition.layout.knows(index, checkpoint.goto):
        gone = checkpoint.goto.strip()
        raise _refusal(change, f"that step went on to {gone!r}, which an upgrade has removed. Choose another")
    _leave_step(change)
    if not run.live:
        retrying.revive(change)
    run.entries, ledger.groups, ledger.repeats = checkpoint.state, checkpoint.groups, {}
    ledger.transitions, ledger.written = checkpoint.transitions, checkpoint.written
    _record_start(change, "rewound", step_index=index, step_name=change.definition.step_name(index))
    advance.move_to(change, change.definition.step_after(index, checkpoint.goto))
    if checkpoint.activation < ledger.imported_at:
        _require_no_foreign_wait(change, "rewind", "Rewind to a step before it learnt that id")
    advance.proceed(change)


def _require_no_foreign_wait(change: Change, verb: str, remedy: str) -> None:
    """A replay checks only the waits that lay ahead of a run that could go on."""
    if run_ids := waits.runs_referred_to(change, change.run.step):
        raise InvalidTransition(
            f"Cannot {verb} workflow {change.run.id}: it was replayed away from its source, and would wait "
            f"for workflow {min(run_ids)} of another database. {remedy}, or {verb} the source."
        )


def _require_waiting_parent(change: Change) -> None:
    """Once a parent has taken its child's result, undoing the child is the parent's business alone.

    The parent needs no lock: it takes the result under the child's.
    """
    if change.run.ledger.is_leg:
        raise _refusal(change, f"is a leg. Rewind its parent {change.run.ledger.ancestors[-1]}")
    for parent in runs.ledgers(change.db, change.run.ledger.ancestors[-1:], lock=change.tx.borrowed).values():
        if parent.undoing or parent.visit.child_id != change.run.id:
            parent_id = change.run.ledger.ancestors[-1]
            raise _refusal(change, f"its parent {parent_id} no longer waits for it. Rewind the parent")


def _leave_step(change: Change) -> None:
    """Work that is left behind must not finish unseen if it would ever need undoing."""
    run = change.run
    output = None if run.visit.child_id is None else _leave_child(change, change.tx.lock(run.visit.child_id))
    change.drop_jobs(STEP_JOBS, by_key=change.tx.borrowed)
    in_flight = {job_id.partition(".")[0] for job_id in jobs.ids(change.db, run.id, STEP_JOBS)}
    if "signal" in in_flight:
        raise _refusal(change, "the handler of a signal is in flight. Pause the run, and let that finish")
    if run.ledger.has_legs and (busy := (change.tx.outside or change.query)(partial(_busy_legs, change))):
        raise _refusal(
            change, f"its leg {busy[0]} has not ended, or is not undone yet. Pause the run, and let that end"
        )
    if owed.in_undoable_step(change) and str(run.ledger.activation) in in_flight:
        raise _refusal(
            change,
            f"step {change.step.name!r}, which has a compensation, is in flight. Pause the run, let the "
            "step finish, and rewind then",
        )
    if not run.visit.closed:
        owed.for_current_step(change, output)


def _busy_legs(change: Change, db: Connection) -> list[int]:
    """Their runs change without an event of the parent, so a caller's snapshot will not do."""
    undoing = (LegStatus.TO_UNDO, LegStatus.UNDOING, LegStatus.STUCK)
    busy = [leg.id for status in undoing for leg in leg_rows.having(db, change.run.id, status, most=1)]
    for status in (LegStatus.OPEN, LegStatus.FAILED):
        busy += leg_rows.not_at_rest(db, change.run.id, change.activation, status)
    return busy


def _leave_child(change: Change, child: Change) -> Entries | None:
    """The child's result, if it has one."""
    run = child.run
    if run.live or run.compensation == owed.RUNNING:
        raise _refusal(change, f"its child {run.id} has not ended. Pause the run, and let the child end")
    if run.status is WorkflowStatus.COMPLETED:
        legs.keep_child(change)
        return children.changes(change, run.id, child.state).texts()
    if run.ledger.undoing and run.compensation == owed.FAILED:
        raise _refusal(change, f"the compensation of its child {run.id} has failed. Retry that first")
    if not run.ledger.undoing and owed.may_owe(child):
        raise _refusal(change, f"its failed child {run.id} may have steps to undo. Cancel the child first")
    return None


def _refusal(change: Change, reason: str) -> InvalidTransition:
    return InvalidTransition(
        f"Cannot rewind workflow {change.run.id}: it is {change.run.status} and {reason}."
    )


def fork(source: Change, uid: str) -> int:
    """The copy enters the current step afresh. It has no snapshots, so it never undoes the source's steps."""
    if source.run.ledger.activation == source.run.ledger.imported_at:
        _require_no_foreign_wait(source, "fork", "Dispatch a new run")
    routes, headers = source.run.ledger.routes, source.run.headers
    new = launch.Launch(source.definition, source.state.texts(), routes, headers, uid=uid)
    run_id, change = launch.create(source.tx, new, source.clock)
    if change is None:
        return run_id
    ours, theirs = change.run.ledger, source.run.ledger
    for name in _INHERITED:
        setattr(ours, name, deepcopy(getattr(theirs, name)))
    ours.groups = {
        key: {**group, "ids": change.keep(source.state.text(group["ids"]))}
        for key, group in theirs.groups.items()
    }
    ours.visit.due_at, ours.visit.charged = theirs.visit.due_at, theirs.visit.charged
    change.run.step = source.run.step
    if theirs.has_artifacts:
        ours.has_artifacts = True
        run_rows.insert(change.db, run_id, "artifacts", run_rows.read(source.db, source.run.id, "artifacts"))
    _record_start(change, "forked", note=f"from workflow {source.run.id}")
    source.record("fork_created", note=f"as workflow {run_id}")
    advance.proceed(change)
    return run_id


def _record_start(change: Change, kind: str, **details: Any) -> None:
    """With all that ``history`` needs to follow the run from here."""
    run, ledger = change.run, change.run.ledger
    change.record(kind, state=run.entries, transitions=ledger.transitions, written=ledger.written, **details)
