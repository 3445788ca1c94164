"""The way that a run has taken through its steps, from its events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from ..engine.view import View
from ..model import WorkflowEvent
from ..store.queries import timeline
from ..store.queries.events import Event
from ..store.queries.timeline import MILESTONES
from ..store.tables.run import Phase
from .events import without_values

_EVENTS_AT_EACH_END = 300

Numbered = tuple[int, WorkflowEvent]


@dataclass
class Route:
    is_whole: bool = True
    """False for a long loop, of which only the beginning and the end are read."""
    passes: Counter[int] = field(default_factory=Counter)
    took: dict[int, timedelta] = field(default_factory=dict)
    """The time from entering each step to leaving it, the last time."""
    left: dict[int, str] = field(default_factory=dict)
    """How each step ended the last time: completed, timed_out, failed, interrupted or skipped."""
    moves: dict[tuple[int, int], set[str]] = field(default_factory=dict)
    """From one step to another, with each way in which the first ended."""
    last_visit: dict[int, range] = field(default_factory=dict)
    """The numbers of each step's events, the last time. The last of them says how it ended."""
    forked_at: int = 0
    entered_at: datetime | None = None
    """When the current step began."""

    def follow(self, events: Sequence[Numbered]) -> int | None:
        """Returns the step that the events left last."""
        previous, since, self.entered_at = None, None, None
        for number, event in events:
            if event.kind == "forked":
                self.forked_at = event.step_index or 0
            # An event has no index if an upgrade has removed its step.
            index = event.step_index if event.kind.startswith("step_") else None
            if index is not None:
                if previous is not None:
                    self.add_move(previous, index)
                if since is not None:
                    self.last_visit[index] = range(since + 1, number + 1)
                self.passes[index] += 1
                self.left[index] = event.kind.removeprefix("step_")
                if self.entered_at is not None:
                    self.took[index] = event.created_at - self.entered_at
            previous, since, self.entered_at = index, number, event.created_at
        return previous

    def add_move(self, source: int, target: int) -> None:
        self.moves.setdefault((source, target), set()).add(self.left[source])


def read(view: View, history: Sequence[Numbered] | None) -> Route:
    """``history`` that is at hand saves a second pass over a large fan-out's events."""

    first_event = view.run.round.first_event

    def events(after: int | None) -> list[Event]:
        read = partial(timeline.read, run_id=view.run.id, limit=_EVENTS_AT_EACH_END, only=MILESTONES)
        return view.query(partial(read, after=after, since=first_event))

    route = Route()
    found = events(None) if history is None else []
    if len(found) == _EVENTS_AT_EACH_END:
        first = events(0)
        earlier = [event for event in first if event.number < found[0].number]
        route.is_whole = len(earlier) < len(first)
        if route.is_whole:
            found = earlier + found
        else:
            route.follow(_numbered(earlier))
    milestones = [
        one for one in history or _numbered(found) if one[1].kind in MILESTONES and one[0] >= first_event
    ]
    last = route.follow(milestones)
    # A step that chose CANCEL leaves the run where it was.
    if last is not None and not (last == view.run.step and view.run.visit.phase is Phase.CLOSED):
        route.add_move(last, view.run.step)
    return route


def _numbered(events: Sequence[Event]) -> list[Numbered]:
    return [(event.number, without_values(event)) for event in events]
