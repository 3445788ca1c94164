"""Going on from an earlier step, or from the same step in a copy."""

from copy import deepcopy
from functools import partial
from typing import Any

from sqlalchemy import Connection

from ..engine import advance, children, compensation, limits, owed, queueing, retrying, starting
from ..engine.launch import Launch
from ..engine.transaction import Change
from ..engine.visits import wait
from ..errors import InvalidTransition
from ..store.queries import jobs, links, run_rows, runs, timeline
from ..store.queries.links import LinkStatus
from ..store.tables.job import FORWARD_JOBS, VISIT_JOBS, SignalJob
from ..store.tables.run import Phase, Run
from ..values.state import State
from . import history


def rewind(change: Change, to_step: int | str) -> None:
    run, usage, index = change.run, change.run.usage, change.step_index(to_step)
    if run.undo.has_begun:
        raise _refusal(change, f"{compensation.why_final(change)}. Dispatch a new run")
    if change.tx.borrowed and timeline.read(change.db, run.id, 1)[0].number != run.events:
        raise _refusal(change, "it has moved on since your transaction took its snapshot. Begin another")
    _require_waiting_parent(change)
    then = history.after_step(change, index)
    if then.goto is not None and not change.definition.layout.knows(index, then.goto):
        gone = then.goto.strip()
        raise _refusal(change, f"that step went on to {gone!r}, which an upgrade has removed. Choose another")
    _leave_step(change)
    state = State(then.state, change.fetch)
    # A step may change the key of a limit, and its run keeps the slot. So does a rewind to before that step.
    moves = not limits.has_keys_of(change, state)
    if moves and (problem := starting.problem_with_new_keys(change, state)):
        raise _refusal(change, problem.message.removesuffix("."))
    if not run.live:
        retrying.revive(change)
    wait.discard_answers(change, run.gates.answers, "the run was rewound")
    if moves:
        starting.change_state(change, state)
    run.entries = state.entries
    run.groups, run.replaceable, usage.repeats = then.groups, then.replaceable, {}
    usage.transitions, usage.written = then.transitions, then.written
    _record_start(change, "rewound", step_index=index, step_name=change.definition.step_name(index))
    advance.move_to(change, change.definition.step_after(index, then.goto))
    run.gates.passed = []
    if then.visit < run.imported_at:
        _require_no_foreign_wait(change, "rewind", "Rewind to a step before it learnt that id")
    advance.proceed(change)


def _require_no_foreign_wait(change: Change, verb: str, remedy: str) -> None:
    """A replay checks only the waits that lay ahead of a run that could go on."""
    if run_ids := wait.runs_referred_to(change, change.run.step):
        raise InvalidTransition(
            f"Cannot {verb} workflow {change.run.id}: it was replayed away from its source, and would wait "
            f"for workflow {min(run_ids)} of another database. {remedy}, or {verb} the source."
        )


def _require_waiting_parent(change: Change) -> None:
    """Once a parent has taken its child's result, undoing the child is the parent's business alone.

    The parent needs no lock: it takes the result under the child's.
    """
    if change.run.family.is_leg:
        raise _refusal(change, f"is a leg. Rewind its parent {change.run.family.ancestors[-1]}")
    parents = runs.without_state(change.db, change.run.family.ancestors[-1:], lock=change.tx.borrowed)
    for parent in parents.values():
        if parent.undo.has_begun or parent.visit.child != change.run.id:
            raise _refusal(change, f"its parent {parent.id} no longer waits for it. Rewind the parent")


def _leave_step(change: Change) -> None:
    """Work that is left behind must not finish unseen if it would ever need undoing."""
    run = change.run
    child = change.tx.lock(run.visit.child) if run.visit.child else None
    if child:
        _require_child_at_rest(change, child)
    queueing.drop(change, *FORWARD_JOBS)
    if jobs.any_of(change.db, run.id, (SignalJob,)):
        raise _refusal(change, "the handler of a signal is in flight. Pause the run, and let that finish")
    if run.usage.started_workflows and (busy := (change.outside or change.query)(partial(_busy_below, run))):
        reason = f"its leg {busy[0]} has not ended, or is not undone yet. Pause the run, and let that end"
        raise _refusal(change, reason)
    if owed.is_in_undoable_step(change) and jobs.of_visit(change.db, run.id, run.visit.number, VISIT_JOBS):
        raise _refusal(
            change,
            f"step {change.step.title!r}, which has a compensation, is in flight. Pause the run, let the "
            "step finish, and rewind then",
        )
    if run.visit.phase is not Phase.CLOSED:
        compensation.close_visit(change)
    if child:
        children.leave_behind(change)


def _busy_below(run: Run, db: Connection) -> list[int]:
    """The runs at any depth that a rewind must wait for. A caller's snapshot may not show how they are."""
    undoing = (LinkStatus.TO_UNDO, LinkStatus.UNDOING, LinkStatus.STUCK)
    busy = [link.target_id for status in undoing for link in links.having(db, run.id, status, most=1)]
    below = (
        one for one in links.descendants(db, [run.id], visit=run.visit.number) if one.id != run.visit.child
    )
    return busy + [one.id for one in below if one.is_live or one.compensation in ("running", "failed")]


def _require_child_at_rest(change: Change, child: Change) -> None:
    run = child.run
    if not run.is_over:
        raise _refusal(change, f"its child {run.id} has not ended. Pause the run, and let the child end")
    if run.undo.has_begun and run.compensation == "failed":
        raise _refusal(change, f"the compensation of its child {run.id} has failed. Retry that first")
    if run.failed_not_undone and owed.may_owe(child):
        raise _refusal(change, f"its failed child {run.id} may have steps to undo. Cancel the child first")


def _refusal(change: Change, reason: str) -> InvalidTransition:
    run = change.run
    return InvalidTransition(f"Cannot rewind workflow {run.id}: it is {run.status} and {reason}.")


def fork(source: Change, uid: str) -> int:
    """The copy enters the current step afresh. It has no snapshots, so it never undoes the source's steps."""
    old = source.run
    if old.visit.number == old.imported_at:
        _require_no_foreign_wait(source, "fork", "Dispatch a new run")
    new = Launch(source.definition, source.state.texts(), old.routes, old.headers, queue=old.queue, uid=uid)
    run_id, change = new.create(source.tx, source.clock)
    if change is None:
        return run_id
    run = change.run
    run.step, run.usage, run.replaceable = old.step, deepcopy(old.usage), list(old.replaceable)
    run.family.found_by = old.family.found_by
    run.visit.due_at, run.visit.is_paid = old.visit.due_at, old.visit.is_paid
    for key, group in old.groups.items():
        run.groups[key] = {**group, **change.pack({"ids": source.state.text(group["ids"])})}
    if old.has_artifacts:
        run.has_artifacts = True
        run_rows.insert(change.db, run_id, "artifacts", run_rows.read(source.db, old.id, "artifacts"))
    _record_start(change, "forked", note=f"from workflow {old.id}")
    source.record("fork_created", note=f"as workflow {run_id}")
    advance.proceed(change)
    return run_id


def _record_start(change: Change, kind: str, **details: Any) -> None:
    """Record an event with all that ``history`` needs to follow the run from here."""
    run, usage = change.run, change.run.usage
    change.record(
        kind,
        state=run.entries,
        transitions=usage.transitions,
        written=usage.written,
        replaceable=run.replaceable or None,
        **details,
    )
