"""The state that a run had after one of its steps, worked out from its events."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..engine import budgets
from ..engine.view import View
from ..errors import InvalidTransition
from ..store.queries import events, timeline
from ..values.state import Entries, State

_STARTS = ("dispatched", "forked", "rewound")
_CHANGES = ("signal_handled", "state_updated")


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


def after_step(view: View, index: int) -> AfterStep:
    """The run as it was when the step last completed. An event holds a whole state, or a step's changes."""
    found, now = None, AfterStep({})
    kinds = [*timeline.MILESTONES, "debounced", *_CHANGES]
    for event in view.query(lambda db: timeline.read(db, view.run.id, only=kinds)):
        details = event.details
        if event.kind in (*_STARTS, "debounced"):
            now = AfterStep(details["state"], details.get("transitions", 0), details.get("written", []))
            continue
        state = State(now.state, view.fetch).merged(details["output"]).without(details.get("pruned", ()))
        if event.kind in _CHANGES:
            now = replace(now, state=state.entries)
            continue
        written = budgets.recent_writes(view, now.written, details["output"])
        groups, goto = details.get("groups", {}), details.get("goto")
        now = AfterStep(state.entries, now.transitions + 1, written, groups, goto, details[events.VISIT])
        if details.get("step_index") == index and event.kind != "step_interrupted":
            found = now
    if found is None:
        raise InvalidTransition(
            f"Workflow {view.run.id} is {view.run.status} and has never completed step "
            f"{view.definition.step_name(index)!r}, so it has no state after it. "
            "Choose a step from its timeline."
        )
    return found


def state_after(view: View, step: int | str) -> dict[str, Any]:
    return State(after_step(view, view.step_index(step)).state, view.fetch).to_dict()
