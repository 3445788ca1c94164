"""The runs below a run: starting them, stopping and undoing them, and questions about the whole tree.

A leg and a ``run_workflow`` child differ only in how their step takes their result. Here both are children,
and each has a link from its parent. They are created in the step's own transaction, so that a crash starts
all of them or none.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from uuid import UUID, uuid5

import msgspec

from ..definition import Definition
from ..errors import InvalidPayload
from ..failure import IN_DOUBT, Doubt, Failure, FailureKind
from ..model import WorkflowStatus
from ..steps.base import Branch
from ..steps.outcomes import Advance
from ..store.queries import blobs, branches, links, runs
from ..store.queries.links import BEING_UNDONE, STANDING, Link, LinkStatus
from ..store.tables.run import Run
from ..values import codec
from ..values.state import Entries, long_digests, size_of
from . import ending, limits, owed, strays, wakeups
from .launch import Launch
from .transaction import Change

_MOST_UNDONE_AT_ONCE = 100
_ERRORS_SHOWN = 10


def start_independent(
    parent: Change,
    definition: Definition,
    payload: Entries,
    item_index: int | None,
    ancestors: Sequence[int] = (),
) -> Change:
    """Start a run that has no link. The payload may refer to the parent's long values."""
    run = parent.run
    routes = {name: route for name, route in run.routes.items() if name in definition.handlers}
    of_round = f" of round {run.round.number}" if run.round.number > 1 else ""
    # Derived, so that a parent restored from a backup gives its child the same idempotency keys.
    uid = uuid5(UUID(run.uid), f"child {run.usage.started_workflows}{of_round}").hex
    new = Launch(definition, payload, routes, run.headers, queue=run.queue, uid=uid, parent_id=run.id)
    new.replaceable = [
        key for key in run.replaceable if key in payload and payload[key] == run.entries.get(key)
    ]
    shared = parent.shared_digests if ancestors else set()  # they are erased with the parent
    new.long_texts |= parent.fetch_all(set(long_digests(payload)) - shared)
    _, child = new.create(parent.tx, parent.clock)
    assert child is not None
    child.run.family.item_index, child.run.family.ancestors = item_index, list(ancestors)
    if parent.definition.plan.search_paths or run.family.found_by:
        child.run.family.found_by = _found_by(parent, child)
    if new.long_texts:
        child.unsent_rows().send()  # now, or a packed copy for each child would be in memory at once
    run.usage.started_workflows += 1
    run.visit.has_started = True
    child.proceed_soon()
    return child


def _found_by(parent: Change, child: Change) -> list[tuple[list[str], str]]:
    """A run has copies of the values of those above it, so a search for those must find it too."""
    found = {tuple(path): value for path, value in parent.run.family.found_by}
    for path in [*found, *map(tuple, parent.definition.plan.search_paths or ())]:
        for state in (parent.state, child.state):
            with suppress(LookupError):
                if isinstance(value := state.at(path), str | int | UUID):
                    found[path] = codec.encode(value)
    return [(list(path), value) for path, value in found.items()]


def start(
    parent: Change,
    definition: Definition,
    payload: Entries,
    *,
    is_part: bool,
    position: int = 0,
    window: int = 1,
) -> Change:
    """Start a leg or a child, which stops, is retried and is undone with its parent."""
    run = parent.run
    child = start_independent(parent, definition, payload, None, [*run.family.ancestors, run.id])
    child.run.slots.held_above = limits.held_by(run)
    undo_window = min(window, _MOST_UNDONE_AT_ONCE)
    link = Link(run.id, run.visit.number, child.run.id, LinkStatus.OPEN, position, undo_window, is_part)
    wakeups.link(parent, [link])
    return child


def start_leg(
    parent: Change, definition: Definition, payload: Entries, position: int, *, has_item: bool
) -> None:
    fan = parent.run.visit.fan
    assert fan is not None
    _share_long_values(parent, payload)
    leg = start(parent, definition, payload, is_part=True, position=position, window=fan.window)
    leg.run.family.item_index = position if has_item else None
    fan.has_legs = leg.run.family.is_leg = parent.run.undo.has_children = True


def _share_long_values(parent: Change, payload: Entries) -> None:
    """With a copy for each leg, the results of n earlier legs would be stored n times."""
    inherited = set(long_digests(payload)).intersection(long_digests(parent.run.entries))
    # What is shared stays as long as the run does, so one that never ends shares nothing.
    if (new := inherited - parent.shared_digests) and not parent.definition.restarts:
        db, run_id = parent.tx.db, parent.run.id
        if lacking := blobs.not_shared(db, run_id, new):
            blobs.share(db, run_id, parent.fetch_all(lacking))
        parent.shared_digests |= new


def check_payload(parent: Change, definition: Definition, payload: Entries, index: int) -> None:
    what, size = f"the payload of child {index} of step {parent.step.title!r}", size_of(payload)
    if size > codec.MAX_BYTES:
        raise codec.too_large(what, size)
    if (budget := definition.plan.max_state_bytes) is not None and size > budget:
        raise InvalidPayload(f"{what} takes {size:,} bytes, and the child's max_state_bytes is {budget:,}.")


def link_of_step(parent: Change) -> Link:
    """The link to the child of the current step."""
    run = parent.run
    return links.read(parent.db, run.id, run.visit.number, run.visit.child or 0)


def outcome_of(parent: Change, child: Change) -> Advance:
    """That of the current step, whose child has completed."""
    run, key = parent.run, child.definition.plan.returns
    # A workflow gives its state, less what it started with if the parent's has changed since.
    first = run.visit.began_with or {}
    unchanged = [name for name, entry in child.run.entries.items() if entry == first.get(name)]
    outcome = parent.step.finish(parent, child.state.get(key) if key else child.state.without(unchanged))
    assert isinstance(outcome, Advance)
    if key:
        return msgspec.structs.replace(outcome, is_cut_off=outcome.goto is not None)
    return Advance(
        outcome.output, replaceable=[name for name in child.run.replaceable if name in outcome.output]
    )


def leave_behind(parent: Change) -> None:
    """Go on without undoing the step's child. A child that is part of the run can be undone later."""
    link = link_of_step(parent)
    is_kept = link.is_part and parent.tx.lock(link.target_id).run.status is WorkflowStatus.COMPLETED
    links.set_status(parent.db, link, LinkStatus.COUNTED if is_kept else LinkStatus.RELEASED)
    parent.run.undo.has_children |= is_kept


def stop(parent: Change) -> None:
    """Cancel the current visit's children that may still be going forward, whatever the undo window."""
    run = parent.run
    if run.undo.has_children or run.visit.child:
        for link in links.having(parent.db, run.id, LinkStatus.OPEN, run.visit.number):
            # A run_workflow child that has completed is not stopped. Its step has completed with it.
            status = parent.tx.lock(link.target_id).run.status
            if link.target_id != run.visit.child or status is not WorkflowStatus.COMPLETED:
                _undo(parent, link)


def undo_uncounted(parent: Change) -> None:
    """Undo the legs that a fan-out goes on without. The step does not wait for that."""
    if parent.step.compensation:
        _note_late_legs(parent)
    stop(parent)
    _mark_to_undo(parent, parent.run.visit.number, [LinkStatus.FAILED])


def _note_late_legs(parent: Change) -> None:
    """One that has completed, and has no compensation of its own, is left to that of the step."""
    run = parent.run
    for link in links.having(parent.db, run.id, LinkStatus.OPEN, run.visit.number):
        leg = parent.tx.lock(link.target_id)
        is_left = leg.run.status is WorkflowStatus.COMPLETED and not owed.anything(leg)
        if is_left and isinstance(output := result_of_leg(parent, leg), str):
            (item,) = branches.items(parent.db, run.id, range(link.position, link.position + 1)).values()
            strays.note_late(parent, link.visit, parent.step.name, Branch(link.position, item, output, None))


def failure_passed_on(run: Run) -> Failure | None:
    if run.status is WorkflowStatus.FAILED and run.failure:
        return msgspec.structs.replace(run.failure, is_passed_on=True, in_signal=False)
    return None


def result_of_leg(parent: Change, leg: Change) -> str | Failure:
    """The encoded output of a leg that has ended, or its failure."""
    run, state = leg.run, leg.state
    if failure := failure_passed_on(run):
        return failure
    if run.status is not WorkflowStatus.COMPLETED:
        return Failure(FailureKind.CHILD_FAILED, f"the leg {run.id} was cancelled")
    try:
        if key := leg.definition.plan.returns:
            return parent.fan_step.branch_output(state.get(key), parent.state)
        returned = {key: state.get(key) for key in run.family.returned if key in state}
        return parent.fan_step.branch_output(returned, returned)
    except InvalidPayload as error:
        return Failure.of(error)


def inherit_doubt(parent: Change, link: Link, child: Change) -> None:
    """What a child or a leg cannot undo by itself puts its parent's step in doubt."""
    run, doubt = parent.run, owed.doubt_left_to_parent(child)
    is_undoable = (
        owed.is_in_undoable_step(parent) if link.visit == run.visit.number else run.undo.has_snapshots
    )
    if doubt is None and is_undoable and owed.is_half_done(child):
        doubt = Doubt.HALF_DONE
    if doubt is None:
        return
    if child.run.family.is_leg:
        strays.note_doubt(parent, link.visit, range(link.position, link.position + 1), doubt)
    elif link.visit == parent.run.visit.number:
        parent.run.visit.note_doubt(doubt)


def undo_back_to(parent: Change, visit: int) -> bool:
    """Go on undoing children, the newest visit's first, as far as this visit. True once they are all undone.

    A run that is neither being undone nor leaving a step starts no undoing, and waits for any under way.
    """
    run = parent.run
    if not (run.undo.has_children or run.visit.child):
        return True
    begins = run.undo.has_begun or (run.live and run.visit.exit is not None)
    while found := links.newest_visits(parent.db, run.id, (*BEING_UNDONE, *(STANDING if begins else ()))):
        newest = max(found.values())
        if newest < visit:
            break
        if not any(found.get(status) == newest for status in STANDING):
            return False
        _mark_to_undo(parent, newest, STANDING)
    return True


def _mark_to_undo(parent: Change, visit: int, statuses: Iterable[LinkStatus]) -> None:
    for status in statuses:
        for link in links.having(parent.db, parent.run.id, status, visit):
            links.set_status(parent.tx.db, link, LinkStatus.TO_UNDO)
    fill_undo_window(parent)


def fill_undo_window(parent: Change) -> None:
    db, run_id = parent.db, parent.run.id
    while first := links.having(db, run_id, LinkStatus.TO_UNDO, most=1):
        visit, window = first[0].visit, first[0].undo_window
        room = window - len(links.having(db, run_id, LinkStatus.UNDOING, visit, most=window))
        if room <= 0:
            return
        for link in links.having(db, run_id, LinkStatus.TO_UNDO, visit, most=room):
            _undo(parent, link)


def _undo(parent: Change, link: Link) -> None:
    """Cancel the child, which then undoes its own children and steps, and wakes its parent."""
    child = parent.tx.lock(link.target_id)
    parent.run.undo.has_children = True
    if child.run.status is not WorkflowStatus.CANCELLED:
        ending.cancel(child)
        child.proceed_soon()
    note_undoing(parent, link, child)


def note_undoing(parent: Change, link: Link, child: Change) -> None:
    if child.run.compensation == "running":
        status = LinkStatus.UNDOING
    else:
        status = LinkStatus.STUCK if owed.is_stuck(child) else LinkStatus.UNDONE
        inherit_doubt(parent, link, child)
    links.set_status(child.tx.db, link, status)
    if (
        link.status is LinkStatus.STUCK
        and status is not LinkStatus.STUCK
        and parent.run.compensation == "failed"
    ):
        parent.run.compensation = "running"  # the child was retried or dismissed by its own id


def undo_errors(parent: Change, visit: int | None = None) -> list[str]:
    """Why the children of this visit, or of any, could not be undone."""
    if not parent.run.undo.has_children:
        return []
    stuck = links.having(parent.db, parent.run.id, LinkStatus.STUCK, visit, most=_ERRORS_SHOWN)
    found = runs.without_state(parent.db, [link.target_id for link in stuck])
    return [_in_child(child) for child in found.values()]


def _in_child(child: Run) -> str:
    start = IN_DOUBT if child.undo.is_in_doubt else ""
    return f"{start}In the child workflow {child.id}: {str(child.undo.error).removeprefix(start)}"


def is_any_working(parent: Change) -> bool:
    """Whether any run below this one is live, is being undone or has a job."""
    run = parent.run
    if not run.usage.started_workflows:
        return False
    if links.having(parent.db, run.id, LinkStatus.OPEN, most=1):
        return True
    below = links.descendants(parent.db, [run.id])
    return any(one.is_live or one.compensation == "running" or one.has_jobs for one in below)
