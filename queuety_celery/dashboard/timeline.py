"""One page of a run's timeline."""

from dataclasses import dataclass
from heapq import merge
from typing import Any, NamedTuple

from ..definition import Definition
from ..inspection import event_pages
from ..inspection.event_pages import PagedEvent
from ..inspection.route import Numbered
from ..inspection.run_reader import RunReader
from ..inspection.undoing import Below, Record
from ..model import WorkflowEvent
from . import addresses

PAGE = 50
_SHORT = 25
_FAILING = ("attempt", "compensation", "hook", "leg", "reminder", "step")
PROBLEMS = ("failed", *(f"{what}_failed" for what in _FAILING), "handler_missing", "step_timed_out")
_SELECTIONS: dict[str, dict[str, Any]] = {
    "all": {},
    "steps": {"without": ["branch_completed"]},
    "problems": {"only": PROBLEMS},
}


class Line(NamedTuple):
    paged: PagedEvent
    below: Below | None
    title: str | None


@dataclass(frozen=True)
class Timeline:
    selection: str
    lines: list[PagedEvent]
    has_earlier: bool
    has_later: bool

    @property
    def step_history(self) -> list[Numbered] | None:
        """The page's events, if no event about a whole step is missing from them."""
        is_partial = self.has_earlier or self.has_later or self.selection == "problems"
        return None if is_partial else [(line.number, line.event) for line in self.lines]

    def with_runs_below(self, definition: Definition, undoing: Record) -> list[Line]:
        """Its lines, among which stand the compensations that legs and children made in the same time."""
        own = [Line(line, None, definition.title_of(line.event.step_name)) for line in self.lines]
        first, last = (self.lines[0].event, self.lines[-1].event) if self.lines else (None, None)
        others = [
            Line(PagedEvent(0, event, [], False, None, 0, []), below, title)
            for below, event, title in sorted(undoing.events, key=lambda one: one[1].created_at)
            if not (first and self.has_earlier and event.created_at < first.created_at)
            and not (last and self.has_later and event.created_at > last.created_at)
            and (self.selection != "problems" or self.is_problem(event))
        ]
        return list(merge(own, others, key=lambda line: line.paged.event.created_at))

    def is_problem(self, event: WorkflowEvent) -> bool:
        return event.kind in PROBLEMS

    @property
    def longest(self) -> float:
        return max((line.event.duration or 0 for line in self.lines), default=0) or 1


def read(run: RunReader) -> Timeline:
    """The last page, unless the request asks for another. A long one leaves out successful branches."""
    before, after = addresses.number("before"), addresses.number("after")
    default = "all" if run.event_count <= _SHORT else "steps"
    selection = addresses.choice("events", _SELECTIONS) or default
    found = event_pages.read(run.view, PAGE + 1, before=before, after=after, **_SELECTIONS[selection])
    if after is None:
        return Timeline(selection, found[-PAGE:], len(found) > PAGE, before is not None)
    return Timeline(selection, found[:PAGE], after > 0, len(found) > PAGE)
