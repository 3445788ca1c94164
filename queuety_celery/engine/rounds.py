"""``NewRound``: the run settles what it has done, and starts again.

Its visits and events count on, so no job id, gate id or idempotency key ever comes twice.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from ..definition import Definition
from ..errors import InvalidPayload
from ..failure import Doubt, Failure, FailureKind
from ..model import WorkflowStatus
from ..steps.outcomes import NewRound
from ..store.db.columns import member
from ..store.queries import checkpoints, chunks, events, links, rounds, snapshots
from ..store.queries.links import BEING_UNDONE
from ..store.tables.job import DeadlineJob
from ..store.tables.run import Round, Undo, Usage, Visit
from . import adopting, deadline, limits, other_code, queueing
from .transaction import Change
from .visits import wait

_REMEDY = (
    "Settle that by hand, call dismiss_compensation, and retry the run. Or cancel it, to undo this round."
)


def must_wait(change: Change) -> bool:
    """Whether a restart has to wait for a leg that is being undone, which then wakes the run."""
    if change.tx.borrowed or change.past_last_step or not change.step.ends_round:
        return False
    db, run_id = change.db, change.run.id
    if links.newest_visits(db, run_id, BEING_UNDONE):
        return True
    return any(one.compensation == "running" for one in links.descendants(db, [run_id], kept_only=True))


def tree_of(change: Change) -> list[int]:
    """The run, and the legs and children at any depth that would be undone with this round."""
    run = change.run
    below = links.descendants(change.db, [run.id], kept_only=True) if run.undo.has_children else ()
    return [run.id, *(one.id for one in below)]


def _why_not(change: Change) -> Failure | None:
    if change.run.family.ancestors:
        message = "a leg or a run_workflow child cannot restart(), since it is undone as a whole."
        return Failure(FailureKind.DEFINITION_ERROR, message, undo=False)
    if not (change.run.undo.has_snapshots or change.run.undo.has_children):
        return None
    tree = tree_of(change)
    if stuck := links.one_stuck(change.db, tree):
        problem = f"the compensation of workflow {stuck}, below this one, is held or has failed"
    elif row := snapshots.one_in_doubt(change.db, tree):
        where = "" if row.run_id == change.run.id else f" of workflow {row.run_id}"
        what = member(Doubt, row.doubt).words if row.doubt else "has a branch that did not complete"
        title = row.step_name if where else change.definition.title_of(row.step_name)
        problem = f"step {title!r}{where} {what}, and may have had its effect"
    else:
        return None
    return Failure(FailureKind.IN_DOUBT, f"the round cannot be settled: {problem}. {_REMEDY}", undo=False)


def begin_next(change: Change, outcome: NewRound) -> Failure | None:
    if problem := _why_not(change):
        return problem
    run, old = change.run, change.definition
    wait.discard_answers(change, run.gates.answers, "the round has ended")
    change.record("step_completed", output={}, **{events.VISIT: run.visit.number})
    _settle(change)
    _take_newest_definition(change)
    usage, run.usage = run.usage, Usage()
    if outcome.keep is not None:
        _keep_only(change, {*outcome.keep, *_keys_in_use(old), *_keys_in_use(change.definition)})
    _fill_defaults(change)
    if change.definition.plan.prune_after:
        was_pruning = old.plan.prune_after and outcome.keep is None
        run.usage.payload_keys = usage.payload_keys if was_pruning else list(run.entries)
        run.usage.written = usage.written if was_pruning else []
    run.step, run.visit, run.status = 0, Visit(run.visit.number + 1), WorkflowStatus.RUNNING
    run.groups, run.gates.passed, run.failed_branches = {}, [], 0
    start = {
        "state": run.entries,
        "written": run.usage.written or None,
        "replaceable": run.replaceable or None,
    }
    change.record("restarted", step_index=None, step_name=None, note=f"round {run.round.number}", **start)
    if run.deadline_at:
        run.deadline_at = None
        queueing.drop(change, DeadlineJob)
    deadline.start(change)
    return None


def _settle(change: Change) -> None:
    run, db = change.run, change.db
    if run.undo.has_snapshots:
        snapshots.delete_steps(db, run.id)
    if run.undo.has_children:
        links.release_all(db, run.id)
    checkpoints.delete(db, run.id)
    rounds.insert(db, run.id, run.events, run.visit.number, change.now)
    last_child = rounds.last_child(db, run.id) if run.usage.started_workflows else run.round.last_child
    run.undo, run.round = Undo(), Round(run.round.number + 1, run.events + 1, last_child)


def _take_newest_definition(change: Change) -> None:
    run, old, context = change.run, change.definition, change.context
    published = context.templates.published(change.db)
    newest = context.templates.newest(old.plan.name, published, context.code_base, change.clock)
    if newest is None or (new := newest.definition).hash == old.hash:
        return
    places = {index: new.index_of[name] for name, index in old.index_of.items() if name in new.index_of}
    chunks.renumber(change.db, run.id, places)
    adopting.adopt(change, new, 0)
    run.routes = other_code.routes_for(new, context, published.handlers)
    if {(one.name, one.per) for one in old.limits} != {(one.name, one.per) for one in new.limits}:
        if run.slots.ticket:
            limits.release(change.tx, run.id, run.slots.ticket)
        run.slots.ticket, run.slots.allowances = None, {}


def _keys_in_use(definition: Definition) -> Iterator[str]:
    """Those by which the run is found, and holds its slots."""
    of_limits = (path for limit in definition.limits for path in (limit.per, limit.fair_by) if path)
    for path in (*of_limits, *(definition.plan.search_paths or ())):
        yield path if isinstance(path, str) else path[0]


def _keep_only(change: Change, keys: Collection[str]) -> None:
    run = change.run
    run.entries = {key: entry for key, entry in run.entries.items() if key in keys}
    run.replaceable = [key for key in run.replaceable if key in keys]
    run.written_by_signals = {key: number for key, number in run.written_by_signals.items() if key in keys}


def _fill_defaults(change: Change) -> None:
    """Those of the workflow's ``state=`` class, if this process has it."""
    run, validators, definition = change.run, change.context.templates.validators, change.definition
    if validate := validators.get(definition.hash) or validators.get(definition.plan.name):
        with suppress(InvalidPayload):  # a handler that needs the missing field says so
            new = {
                key: entry for key, entry in validate(change.state.texts()).items() if key not in run.entries
            }
            run.entries, run.replaceable = {**run.entries, **change.pack(new)}, [*run.replaceable, *new]
