"""A task's ``replace()``: a child or a leg takes over the work of a step or a branch."""

from typing import Any

from ..definition import Definition
from ..failure import Doubt
from ..steps.outcomes import Replacement
from ..store.tables.job import BranchJob, Job
from . import children, strays
from .transaction import Change
from .visits import child


def start(change: Change, job: Job, replacement: Replacement, facts: dict[str, Any]) -> None:
    """``facts`` are for the event of the job's attempt."""
    run = change.run
    if run.undo.has_begun or run.visit.exit:
        change.record("result_dropped", **facts)
        strays.note_doubt_of_job(change, job, Doubt.CUT_SHORT)
        return
    change.record("task_replaced", note=f"by {replacement.document['name']}", **facts)
    if isinstance(job, BranchJob):
        definition = Definition.from_document(replacement.document)
        children.start_leg(
            change, definition, replacement.payload, job.position, has_item=job.item is not None
        )
    else:
        child.start_replacement(change, replacement)
