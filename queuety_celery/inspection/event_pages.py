"""A run's events a page at a time, with only the beginnings of their outputs."""

from dataclasses import dataclass
from typing import Any

from ..engine.view import View
from ..model import WorkflowEvent
from ..steps.parallel import Parallel
from ..store.queries import timeline
from ..store.queries.events import Event
from ..values import codec
from ..values.state import State
from . import events, previews
from .events import step_of

_OUTPUT_KEYS = 10
_LARGEST_BRANCH_OUTPUT = 8192


@dataclass(frozen=True)
class PagedEvent:
    number: int
    event: WorkflowEvent
    """Without its output."""
    output: list[previews.Preview]
    has_output: bool
    before: list[previews.Preview] | None
    """The first of the values that an operator replaced. None for any other event."""
    replaced_count: int
    removed: list[str]
    """The first of the keys that an operator removed, or that were pruned."""


def read(view: View, limit: int, **selection: Any) -> list[PagedEvent]:
    page = view.query(lambda db: timeline.read(db, view.run.id, limit, brief=True, **selection))
    outputs = [previews.some(_output(view, event), 0, _OUTPUT_KEYS) for event in page]
    befores = [previews.some(event.details.get("before", {}), 0, _OUTPUT_KEYS) for event in page]
    begun, redactor = previews.beginnings(view, outputs + befores), view.context.settings.redactor
    return [
        # A large branch's event comes without details.
        PagedEvent(
            event.number,
            events.without_values(event),
            previews.shown(output, begun, redactor),
            bool(output) or not event.details or not isinstance(event.details.get("branch_output", ""), str),
            previews.shown(before, begun, redactor) if "before" in event.details else None,
            len(event.details.get("before", ())),
            event.details.get("pruned", [])[:_OUTPUT_KEYS],
        )
        for event, output, before in zip(page, outputs, befores, strict=True)
    ]


def _output(view: View, event: Event) -> Any:
    details = event.details
    if "branch_output" not in details:
        return details.get("output", {})
    if isinstance(step_of(view, details), Parallel):
        entry = details["branch_output"]
        is_large = not isinstance(entry, str) and entry[1] > _LARGEST_BRANCH_OUTPUT
        return {} if is_large else codec.load_json(view.state.text(entry))
    return {"": details["branch_output"]}


def output_as_json(view: View, number: int) -> str | None:
    details = view.query(lambda db: timeline.details(db, view.run.id, number))
    redactor = view.context.settings.redactor
    if "branch_output" in details:
        return codec.encode_trusted(redactor.value(events.branch_output(view, details)))
    entries = details.get("output", details.get("state"))  # an event that starts a run holds its payload
    return None if entries is None else previews.as_one_object(State(entries, view.fetch), redactor)
