"""Branches that a fan-out's counts leave out, and that its compensation must hear of.

One that succeeds after the step has had enough is late. One that may have had its effect is in doubt.
"""

from collections.abc import Sequence
from typing import Any

from ..failure import Doubt
from ..steps import for_each
from ..steps.base import Branch
from ..store.queries import branches, snapshots, stray_branches
from ..store.queries.snapshots import Snapshot
from ..store.tables.job import VISIT_JOBS, BatchJob, BranchJob, Job
from .transaction import Change
from .view import View


def note_late(change: Change, visit: int, step_name: str | None, branch: Branch) -> None:
    index = change.definition.index_of.get(step_name or "")
    if change.run.undo.has_strays or (index is not None and change.definition.steps[index].compensation):
        _put(change, visit, [branch])


def note_doubt_of_job(change: Change, job: Job, doubt: Doubt) -> None:
    """An attempt at the job has ended, and may have had its effect."""
    if isinstance(job, BatchJob):
        note_doubt(change, job.visit, job.positions, doubt)
    elif isinstance(job, BranchJob):
        note_doubt(change, job.visit, range(job.position, job.position + 1), doubt, job.item)
    elif isinstance(job, VISIT_JOBS) and job.visit == change.run.visit.number:
        change.run.visit.note_doubt(doubt)


def note_doubt(change: Change, visit: int, positions: range, doubt: Doubt, item: str | None = None) -> None:
    """Without ``item``, the items are those of the branches' rows, which are gone once the step is left."""
    run, items = change.run, {}
    if visit == run.visit.number:
        run.visit.note_doubt(doubt)
        if change.step.aggregate_key is None:
            return
        items = branches.items(change.db, run.id, positions) if item is None else {}
    _put(
        change,
        visit,
        [Branch(at, items.get(at, item), None, f"The branch {doubt.words}.") for at in positions],
    )


def _put(change: Change, visit: int, new: Sequence[Branch]) -> None:
    change.run.undo.has_strays = True
    stray_branches.put(change.db, change.run.id, visit, new)


def note_success(change: Change, position: int) -> None:
    """A branch of the current step is no longer in doubt."""
    run = change.run
    if run.visit.doubt and run.undo.has_strays:
        stray_branches.forget(change.db, run.id, run.visit.number, [position])


def state_to_undo(view: View, snapshot: Snapshot) -> dict[str, Any]:
    """The state that the snapshot's handler gets."""
    state = view.values(snapshot.state)
    if key := snapshot.aggregate_key:
        state[key] = for_each.with_strays(state[key], view.strays(snapshot.position))
    return state


def missed_by(view: View, position: int) -> list[int]:
    """The branches that a compensation which has run may not have undone."""
    if not (found := view.strays(position)):
        return []
    snapshot = view.query(lambda db: snapshots.read(db, view.run.id, position))
    in_doubt = [one.position for one in found if one.output is None and snapshot.is_partial is None]
    unlisted = [one.position for one in found if one.output is not None and snapshot.aggregate_key is None]
    return sorted([*in_doubt, *unlisted])
