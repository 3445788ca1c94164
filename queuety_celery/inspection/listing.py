"""What a list shows of its runs beyond their summaries."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from ..engine.core import Engine
from ..errors import WorkflowNotFound
from ..model import WorkflowSummary
from ..store.queries import browsing, runs
from ..values.formats import Damaged, Unreadable
from . import legs, step_figures


@dataclass(frozen=True)
class Extras:
    step_title: str | None = None
    failed_branches: int = 0
    item: str | None = None


def extras(engine: Engine, listed: Sequence[WorkflowSummary]) -> dict[int, Extras]:
    stored = engine.database.run(lambda db: runs.those_readable(db, [one.workflow_id for one in listed]))
    view, found = cache(engine.view), {}
    for summary in listed:
        run, item = stored.get(summary.workflow_id), None
        if run and run.family.is_leg:
            with suppress(WorkflowNotFound, Damaged, Unreadable):
                item = legs.item_of(view(run.id), view(run.family.ancestors[-1]))
        definition, step = (
            step_figures.definition_of(engine, summary.definition_hash),
            summary.current_step_name,
        )
        title = definition.title_of(step) if definition else step
        found[summary.workflow_id] = Extras(title, run.failed_branches if run else 0, item)
    return found


def roots(engine: Engine, listed: Sequence[WorkflowSummary]) -> dict[int, int]:
    """For each leg and ``run_workflow`` child among them, the run at the top of its tree."""
    below = [one.workflow_id for one in listed if one.parent_workflow_id]
    stored = engine.database.run(lambda db: runs.those_readable(db, below)) if below else {}
    return {run.id: run.family.ancestors[0] for run in stored.values() if run.family.ancestors}


def errors_being_retried(engine: Engine, run_ids: Sequence[int]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for job in engine.database.run(lambda db: browsing.jobs_that_have_failed(db, run_ids)):
        found.setdefault(job.run_id, []).append(str(job.failure))
    return found
