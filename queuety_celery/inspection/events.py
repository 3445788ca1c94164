"""A run's events as users get them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ..engine.view import View
from ..model import WorkflowEvent
from ..steps.base import Step
from ..steps.fan_out import FanOutStep
from ..store.queries import timeline
from ..store.queries.events import Event
from ..values import codec
from ..values.clock import to_datetime

_VALUES = {"output", "before"}
_FACTS = {shown.name for shown in fields(WorkflowEvent)} - _VALUES


def all_of(view: View) -> list[WorkflowEvent]:
    return [public(view, event) for event in view.query(lambda db: timeline.read(db, view.run.id))]


def without_values(event: Event) -> WorkflowEvent:
    facts = {key: value for key, value in event.details.items() if key in _FACTS}
    return WorkflowEvent(event.kind, to_datetime(event.created_at), **facts)


def public(view: View, event: Event) -> WorkflowEvent:
    values: dict[str, Any] = {key: view.values(event.details[key]) for key in event.details.keys() & _VALUES}
    if "branch_output" in event.details:
        values["output"] = branch_output(view, event.details)
    return replace(without_values(event), **values) if values else without_values(event)


def step_of(view: View, details: Mapping[str, Any]) -> Step | None:
    """None if an upgrade has removed it, or an earlier round had it."""
    index = None if details.get("step_index") is None else view.definition.index_of.get(details["step_name"])
    return None if index is None else view.definition.steps[index]


def branch_output(view: View, details: Mapping[str, Any]) -> Any:
    output, step = view.state.text(details["branch_output"]), step_of(view, details)
    return step.shown_branch_output(output) if isinstance(step, FanOutStep) else codec.decode(output)
