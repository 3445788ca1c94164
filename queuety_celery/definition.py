"""A whole workflow as a value: what a run stores at dispatch and keeps to its end."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from .errors import DefinitionError
from .steps.base import Step, without_defaults
from .steps.wait_for_workflows import WaitForWorkflows
from .values import codec, formats

MAX_NESTING = 10


class Definition:
    """Validated, with what the engine looks up worked out once."""

    def __init__(self, plan: "Plan") -> None:
        if not plan.steps:
            raise DefinitionError(f"Workflow {plan.name!r} has no steps. Add one with .then(handler).")
        if plan.on_deadline and not plan.deadline_seconds:
            raise DefinitionError(f"Workflow {plan.name!r} has on_deadline() but no must_complete_within().")
        for step in plan.steps:
            step.check_among(plan.steps)
        self.plan = plan
        self.steps = plan.steps
        self.index_of = {step.name: index for index, step in enumerate(plan.steps)}
        self.children: dict[str, Definition] = {
            step.name: Definition.from_document(nested) for step in plan.steps if (nested := step.nested())
        }
        self.format: int = max(
            *(step.format() for step in plan.steps), *(child.format for child in self.children.values()), 1
        )
        self.document = formats.numbered(
            {**without_defaults(plan), "steps": [step.to_document() for step in plan.steps]}, self.format
        )
        self.text = json.dumps(self.document, sort_keys=True, separators=(",", ":"))
        self.hash = sha256(codec.to_bytes(self.text)).hexdigest()
        self.depth: int = max((child.depth + 1 for child in self.children.values()), default=0)
        self.handlers: frozenset[str] = frozenset(self._handlers())

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Definition":
        _, document = formats.read_number(document, "its definition")
        steps = tuple(Step.from_document(step) for step in document["steps"])
        return cls(Plan(**{**document, "steps": steps}))

    def _handlers(self) -> Iterator[str]:
        yield from filter(None, [self.plan.on_cancel, self.plan.on_deadline])
        for step in self.steps:
            yield from filter(None, [*step.handlers(), step.compensation])
        for child in self.children.values():
            yield from child.handlers

    def step_name(self, index: int) -> str | None:
        return self.steps[index].name if index < len(self.steps) else None

    def step_after(self, index: int, goto: str | None) -> int:
        return index + 1 if goto is None else self.index_of.get(goto, len(self.steps))

    def waits_for_runs(self, from_step: int = 0) -> Iterator[Step]:
        """Those from this step on, in the loops that lead back from there, and in the children of either."""
        for index in reversed(range(len(self.steps))):
            if index < from_step:
                return
            step = self.steps[index]
            from_step = min([from_step, *(self.step_after(index, goto) for goto in step.jumps())])
            if isinstance(step, WaitForWorkflows):
                yield step
            elif child := self.children.get(step.name):
                yield from child.waits_for_runs()


@dataclass(frozen=True)
class Plan:
    """What the builder has been told so far. Handlers appear by name only."""

    name: str
    steps: tuple[Step, ...] = ()
    version: str | None = None
    queue: str | None = None
    priority: str = "normal"
    max_attempts: int = 3
    compensate_on_failure: bool = False
    on_cancel: str | None = None
    deadline_seconds: float | None = None
    on_deadline: str | None = None
    prune_after: int | None = None
    max_transitions: int | None = None
    max_for_each_items: int | None = None
    max_state_bytes: int | None = None
    max_cost_units: int | None = None
    max_started_workflows: int | None = None
