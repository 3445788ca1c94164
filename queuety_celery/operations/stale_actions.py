"""Rejecting an action if the run changed after the page loaded."""

from dataclasses import dataclass

from ..engine.transaction import Change
from ..errors import InvalidTransition
from ..store.queries import timeline
from ..store.queries.events import Event
from ..values.clock import to_datetime

_MOST_READ = 50
_MOST_NAMED = 3
# Not a worker's progress, or nobody could stop a busy run.
_MOVES = {
    "paused": "It was paused",
    "resumed": "It was resumed",
    "retried": "It was retried",
    "cancelled": "It was cancelled",
    "rewound": "It was rewound",
    "upgraded": "It was upgraded",
    "compensation_retried": "Its compensation was retried",
    "compensation_dismissed": "Its compensation was dismissed",
    "signal_discarded": "A signal was discarded",
    "moved": "It was moved",
    "state_updated": "Its state was changed",
    "step_skipped": "A step was skipped",
    "signal_received": "It was answered or signalled",
}


class MovedOn(InvalidTransition):
    """The run is no longer as it was seen."""


@dataclass(frozen=True)
class Seen:
    """A run as a page showed it."""

    events: int
    """How many the run had."""
    visit: int | None = None
    """Given if the decision holds only for that visit to a step."""
    despite_signals: bool = False
    """Signals from the application do not count."""


def require_unmoved(change: Change, seen: Seen) -> None:
    run = change.run
    since = timeline.read(change.db, run.id, _MOST_READ, only=_MOVES, after=seen.events)
    if seen.despite_signals:
        since = [event for event in since if event.kind != "signal_received" or "actor" in event.details]
    told = [_told(event) for event in since]
    # A skip becomes an event only once the step's work has been undone.
    way_out = run.visit.exit if run.live and seen.visit is not None else None
    if way_out and way_out.event == "step_skipped":
        told.append(f"Its step is being skipped by {way_out.facts['actor']}.")
    has_left = seen.visit not in (None, run.visit.number)
    if not (told or has_left):
        return
    sentences = told[:_MOST_NAMED] or ["It went on by itself."]
    if len(told) > _MOST_NAMED:
        sentences.append("Its timeline has more.")
    if has_left:
        sentences.append("It is no longer waiting where that page showed it.")
    place = "" if change.past_last_step else f" at step {change.step.title!r}"
    status = run.status.value.replace("_", " ")
    raise MovedOn(f"{' '.join(sentences)} Workflow {run.id} is now {status}{place}.")


def has_moved_since(change: Change, moment: int, *, despite_signals: bool) -> bool:
    """Whether somebody has steered, answered or signalled the run since then."""
    kinds = _MOVES.keys() - {"signal_received"} if despite_signals else _MOVES.keys()
    return any(
        one.created_at > moment for one in timeline.read(change.db, change.run.id, 1, only=list(kinds))
    )


def _told(event: Event) -> str:
    actor = event.details.get("actor", "the application")
    return f"{_MOVES[event.kind]} by {actor} at {to_datetime(event.created_at):%Y-%m-%d %H:%M:%S} UTC."
