"""One page of a run's timeline."""

from dataclasses import dataclass
from typing import Any

from ..inspection import event_pages
from ..inspection.event_pages import PagedEvent
from ..inspection.route import Numbered
from ..inspection.run_reader import RunReader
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
