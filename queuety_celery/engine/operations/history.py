"""A run's past, read from its events."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ...errors import InvalidTransition
from ...model import WorkflowEvent
from ...store.queries import events
from ...store.tables.records import Event
from ...values import codec
from ...values.clock import to_datetime
from ...values.state import Entries, State
from ..flow import guardrails
from ..transaction.view import View

_SHOWN = {shown.name for shown in fields(WorkflowEvent)}
_STARTS = ("dispatched", "forked", "rewound")
_CHANGES = ("signal_handled", "state_updated")
MILESTONES = (*_STARTS, "step_completed", "step_timed_out", "step_failed", "step_interrupted", "step_skipped")
"""The events that tell a run's way through its steps."""


@dataclass(frozen=True)
class Checkpoint:
    """What a run takes from one step to the next."""

    state: Entries
    transitions: int = 0
    written: list[list[str]] = field(default_factory=list)
    """The keys that the last steps wrote, as far back as pruning looks."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    goto: str | None = None
    activation: int = 0


def after_step(view: View, index: int) -> Checkpoint:
    """The run as it was when the step last completed. An event holds a whole state, or a step's changes."""
    found, now = None, Checkpoint({})
    for event in view.query(lambda db: events.of_run(db, view.run.id, [*MILESTONES, "debounced", *_CHANGES])):
        details = event.details
        if event.kind in (*_STARTS, "debounced"):
            now = Checkpoint(details["state"], details.get("transitions", 0), details.get("written", []))
            continue
        state = State(now.state, view.fetch).merged(details["output"]).without(details.get("pruned", ()))
        if event.kind in _CHANGES:
            now = replace(now, state=state.entries)
            continue
        written = guardrails.recent_writes(view, now.written, details["output"])
        groups, goto = details.get("groups", {}), details.get("goto")
        now = Checkpoint(state.entries, now.transitions + 1, written, groups, goto, details["activation"])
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


def timeline(view: View) -> list[WorkflowEvent]:
    return [public_event(view, event) for event in view.query(lambda db: events.of_run(db, view.run.id))]


def public_event(view: View, event: Event) -> WorkflowEvent:
    details = {key: value for key, value in event.details.items() if key in _SHOWN}
    for name in details.keys() & {"output", "before"}:
        details[name] = State(details[name], view.fetch).to_dict()
    if "branch_output" in event.details:
        details["output"] = branch_output(view, event.details)
    return WorkflowEvent(event.kind, to_datetime(event.created_at), **details)


def branch_output(view: View, details: Mapping[str, Any]) -> Any:
    index, output = details.get("step_index"), details["branch_output"]
    return codec.decode(output) if index is None else view.definition.steps[index].shown_branch_output(output)
