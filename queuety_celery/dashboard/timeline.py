"""One page of a run's timeline."""

from dataclasses import dataclass
from typing import Any

from ..engine.transaction.view import View
from ..steps.parallel import Parallel
from ..store.queries import browsing
from ..store.tables.records import Event
from ..values import codec
from . import addresses, values

PAGE = 50
_SHORT = 25
PROBLEMS = (
    "attempt_failed",
    "compensation_failed",
    "failed",
    "handler_missing",
    "hook_failed",
    "step_timed_out",
)
_SELECTIONS: dict[str, dict[str, Any]] = {
    "all": {},
    "steps": {"without": ["branch_completed"]},
    "problems": {"only": PROBLEMS},
}
_OUTPUT_KEYS = 10


@dataclass(frozen=True)
class Line:
    event: Event
    output: list[values.Value]
    has_output: bool

    @property
    def is_problem(self) -> bool:
        return self.event.kind in PROBLEMS


@dataclass(frozen=True)
class Timeline:
    selection: str
    lines: list[Line]
    has_earlier: bool
    has_later: bool

    @property
    def step_history(self) -> list[Event] | None:
        """The page's events, if no event about a whole step is missing from them."""
        is_partial = self.has_earlier or self.has_later or self.selection == "problems"
        return None if is_partial else [line.event for line in self.lines]

    @property
    def longest(self) -> float:
        return max((line.event.details.get("duration", 0) for line in self.lines), default=0) or 1


def read(view: View) -> Timeline:
    """The last page, unless the request asks for another. A long one leaves out successful branches."""
    before, after = addresses.number("before"), addresses.number("after")
    default = "all" if view.run.ledger.events <= _SHORT else "steps"
    selection = addresses.choice("events", _SELECTIONS) or default
    found = view.query(
        lambda db: browsing.page_of_events(
            db, view.run.id, PAGE + 1, before=before, after=after, **_SELECTIONS[selection]
        )
    )
    if after is None:
        events, has_earlier, has_later = found[-PAGE:], len(found) > PAGE, before is not None
    else:
        events, has_earlier, has_later = found[:PAGE], after > 0, len(found) > PAGE
    outputs = [values.some(_output(view, event), 0, _OUTPUT_KEYS) for event in events]
    begun = values.beginnings(view, outputs)
    lines = [
        Line(event, values.shown(output, begun), bool(output) or not event.details)
        for event, output in zip(events, outputs, strict=True)
    ]
    return Timeline(selection, lines, has_earlier, has_later)


def _output(view: View, event: Event) -> Any:
    details = event.details
    if "branch_output" not in details:
        return details.get("output", {})
    if isinstance(view.definition.steps[details["step_index"]], Parallel):
        return codec.load_json(details["branch_output"])
    return {"": details["branch_output"]}
