"""The state that a run had after one of its steps, worked out from its events."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine import budgets
from ..engine.view import View
from ..errors import InvalidTransition
from ..steps import merges
from ..store.queries import events, timeline
from ..store.queries.events import Event
from ..values.state import Entries, State

_STARTS = ("dispatched", "forked", "rewound", "restarted")
_CHANGES = ("signal_handled", "signal_discarded", "state_updated")


@dataclass(frozen=True)
class AfterStep:
    """What a run takes from one step to the next."""

    state: Entries
    transitions: int = 0
    written: list[list[str]] = field(default_factory=list)
    """The keys that the last steps wrote, as far back as pruning looks."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    goto: str | None = None
    visit: int = 0
    replaceable: list[str] = field(default_factory=list)
    unpruned: Entries = field(default_factory=dict)
    """The state with the keys that were pruned after the step, as its compensation gets it."""


def after_each_step(view: View) -> Iterator[tuple[Event, AfterStep]]:
    """With the event that ended the step. An event holds a whole state, or a step's changes."""
    now = AfterStep({})
    kinds = [*timeline.MILESTONES, "debounced", *_CHANGES]
    for event in view.query(
        lambda db: timeline.read(db, view.run.id, only=kinds, since=view.run.round.first_event)
    ):
        details = event.details
        output, by_wait = details.get("output", {}), details.get("replaceable", [])
        if event.kind in (*_STARTS, "debounced"):
            now = AfterStep(
                details["state"],
                details.get("transitions", 0),
                details.get("written", []),
                replaceable=by_wait,
            )
            continue
        merged = State(now.state, view.fetch).merged(output)
        state = merged.without(details.get("pruned", ()))
        replaceable = [
            key
            for key in merges.replaceable_after(now.replaceable, now.state, output, by_wait)
            if key in state
        ]
        if event.kind in _CHANGES:
            now = replace(now, state=state.entries, replaceable=replaceable)
            continue
        written = budgets.recent_writes(view, now.written, output)
        place = details.get("groups", {}), details.get("goto"), details[events.VISIT]
        now = AfterStep(state.entries, now.transitions + 1, written, *place, replaceable, merged.entries)
        yield event, now


def after_step(view: View, index: int) -> AfterStep:
    """The run as it was when the step last completed."""
    found = None
    for event, then in after_each_step(view):
        if event.details.get("step_index") == index and event.kind != "step_interrupted":
            found = then
    if found is None:
        in_round = " in this round" if view.run.round.number > 1 else ""
        raise InvalidTransition(
            f"Workflow {view.run.id} is {view.run.status} and has never completed step "
            f"{view.definition.step_name(index)!r}{in_round}, so it has no state after it. "
            "Choose a step from its timeline."
        )
    return found


def state_after(view: View, step: int | str) -> dict[str, Any]:
    return State(after_step(view, view.step_index(step)).state, view.fetch).to_dict()
