"""One record of a run's undoing: its own compensations, and those of its legs and children, in order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from ..engine.view import View
from ..model import WorkflowEvent
from ..store.queries import browsing, links, timeline
from ..store.queries.links import LinkStatus
from ..store.tables.job import CompensationJob
from . import events, jobs, legs

_MOST_RUNS, _MOST_EVENTS = 25, 20
# Those that need somebody come first, in case there is no room for all.
_READ_FIRST = (LinkStatus.STUCK, LinkStatus.UNDOING, LinkStatus.UNDONE, LinkStatus.FAILED, LinkStatus.TO_UNDO)
_AS_SNAPSHOTS = {"stuck": "failed", "undoing": "running", "to_undo": "running", "undone": "done"}
_EVENTS = ("compensation_completed", "compensation_failed", "hook_completed", "hook_failed")


@dataclass(frozen=True)
class Below:
    """A leg or a child, at any depth."""

    run_id: int
    name: str
    item: str | None


@dataclass(frozen=True)
class Compensation:
    """What one step or hook is owed. ``status`` is running, or that of its snapshot."""

    step_name: str
    title: str
    handler: str
    status: str
    passes: int
    below: Below | None = None


@dataclass
class Record:
    rows: list[Compensation] = field(default_factory=list)
    by_step: dict[str, set[str]] = field(default_factory=dict)
    """The statuses of each of the run's steps, with those of its legs and children."""
    events: list[tuple[Below, WorkflowEvent, str | None]] = field(default_factory=list)
    """Of the runs below, each with its step's title."""
    runs_read: set[int] = field(default_factory=set)
    has_more: bool = False


def read(view: View) -> Record:
    record = Record()
    record.rows = list(_rows(view, None, record))
    for row in record.rows:
        if row.below is None:
            record.by_step.setdefault(row.step_name, set()).add(row.status)
    counts = Counter[str]()
    for label, status, count in (
        view.query(partial(links.tally_undoing, run_id=view.run.id)) if _has_links(view) else ()
    ):
        counts[status] += count
        for index, step in enumerate(view.definition.steps):
            # A fan-out that goes on undoes the legs that it does not count, and is not undone by that.
            stands = not view.run.undo.has_begun or (index == view.run.step and status == "undone")
            if label.endswith(f".{step.name}.wake") and (status == "stuck" or not stands):
                record.by_step.setdefault(step.name, set()).add(_AS_SNAPSHOTS[status])
    record.has_more |= counts.total() > len(record.runs_read)
    return record


def _has_links(view: View) -> bool:
    return view.run.undo.has_children or view.run.visit.child is not None


def _rows(view: View, below: Below | None, record: Record) -> Iterator[Compensation]:
    """The newest visit first, and within a visit the children before the step."""
    parts = [((position, 0), [row]) for position, row in _own(view, below)]
    for status in _READ_FIRST if _has_links(view) else ():
        for link in view.query(partial(links.having, run_id=view.run.id, status=status, most=_MOST_RUNS)):
            if len(record.runs_read) == _MOST_RUNS:
                record.has_more |= status is not LinkStatus.FAILED
            elif child := view.other(link.target_id):
                record.runs_read.add(link.target_id)
                parts.append(((link.visit, 1 + link.position), _of_child(child, view, record)))
    for _, rows in sorted(parts, key=lambda part: part[0], reverse=True):
        yield from rows


def _of_child(child: View, parent: View, record: Record) -> list[Compensation]:
    if child.run.compensation is None:
        return []
    below = Below(child.run.id, child.definition.plan.name, legs.item_of(child, parent))
    for event in child.query(lambda db: timeline.read(db, child.run.id, _MOST_EVENTS, only=_EVENTS)):
        shown = events.without_values(event)
        record.events.append((below, shown, child.definition.title_of(shown.step_name)))
    return list(_rows(child, below, record))


def _own(view: View, below: Below | None) -> Iterator[tuple[int, Compensation]]:
    """Nothing until compensation has begun. A deadline's hook alone does not make the steps owed."""
    run = view.run
    if run.compensation is None:
        return
    queued = jobs.representative(view) if run.compensation == "running" else ()
    under_way = {job.step for job in queued if isinstance(job, CompensationJob)}
    for row in view.query(lambda db: browsing.tally_snapshots(db, run.id)):
        status = "running" if row.status == "stored" and row.step_name in under_way else row.status
        if run.undo.has_begun or row.hook:
            title = view.definition.title_of(row.step_name) or ""
            yield row.position, Compensation(row.step_name, title, row.handler, status, row.passes, below)
