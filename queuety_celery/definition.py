"""A whole workflow as a value: stored once under its hash, and kept by each run to its end."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from . import limit
from .errors import DefinitionError
from .steps import canvas  # noqa: F401  (no builder method imports its kinds)
from .steps.base import Step, without_defaults
from .steps.layout import Layout
from .steps.restart import Restart
from .steps.run_workflow import RunWorkflow
from .steps.signals import WaitForSignal
from .steps.wait_for_workflows import WaitForWorkflows
from .values import codec

MAX_NESTING = 10
_to_text = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Definition:
    """Validated, with what the engine looks up worked out once."""

    def __init__(self, plan: "Plan", stored_text: str | None = None) -> None:
        if not plan.steps:
            raise DefinitionError(f"Workflow {plan.name!r} has no steps. Add one with .then(handler).")
        if plan.on_deadline and not plan.deadline_seconds:
            raise DefinitionError(f"Workflow {plan.name!r} has on_deadline() but no must_complete_within().")
        self.plan = plan
        self.layout = Layout(plan.steps)
        self.steps, self.index_of = self.layout.steps, self.layout.index_of
        self.step_after = self.layout.step_after
        self.step_names: list[str | None] = [*self.index_of, None]
        """By index. A run that has passed the last step is at no step."""
        self.signal_handlers = plan.signal_handlers or {}
        for step in self.steps:
            step.check_among(self.steps)
            if isinstance(step, WaitForSignal) and (both := self.signal_handlers.keys() & set(step.signals)):
                raise DefinitionError(
                    f"Step {step.name!r} waits for the signal {min(both)!r}, "
                    "which on_signal would always take first. Use another name for one of them."
                )
        self.children: dict[str, Definition] = {
            step.name: Definition.from_document(nested) for step in self.steps if (nested := step.nested())
        }
        # A leg goes to the queue that a plain branch would, unless it names its own.
        options = without_defaults(plan)
        lane = {name: options[name] for name in options.keys() & {"queue", "priority", "inline_seconds"}}
        self.legs: dict[str, dict[int, Definition]] = {
            step.name: {place: Definition.from_document({**lane, **leg}) for place, leg in legs.items()}
            for step in self.steps
            if (legs := step.legs())
        }
        all_legs = [leg for legs in self.legs.values() for leg in legs.values()]
        self._nested = [*self.children.values(), *all_legs]
        self.document = {**without_defaults(plan), "steps": [step.to_document() for step in plan.steps]}
        self.text = stored_text or _to_text(self.document)
        self.hash = codec.hash_of(self.text)
        self.depth: int = max((inner.depth + 1 for inner in self._nested), default=0)
        self.own_handlers = frozenset(self._own_handlers())
        self.handlers: frozenset[str] = self.own_handlers.union(*(inner.handlers for inner in self._nested))
        self.limits = [limit.from_document(one["limit"]) for one in plan.limits or ()]
        self.when_full: dict[str, str] = {one["when_full"]: one["limit"]["name"] for one in plan.limits or ()}
        """The name of the limit that skips, or that replaces."""
        self.restarts = any(isinstance(step, Restart) for step in self.steps)
        self.limits_runs: bool = bool(self.limits) or any(inner.limits_runs for inner in self._nested)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Definition":
        return cls.from_text(_to_text(document))

    @classmethod
    def from_text(cls, text: str) -> "Definition":
        """A definition that was stored keeps its text, and so its hash."""
        document = json.loads(text)
        options = {field.name: document[field.name] for field in fields(Plan) if field.name in document}
        options["steps"] = tuple(map(Step.from_document, document["steps"]))
        return cls(Plan(**options), text)

    def _own_handlers(self) -> Iterator[str]:
        plan = self.plan
        yield from filter(None, [plan.on_cancel, plan.on_deadline, plan.on_failure, plan.on_complete])
        yield from filter(None, [plan.link_error])
        yield from filter(None, (taking["handler"] for taking in self.signal_handlers.values()))
        for step in self.steps:
            yield from [*step.handlers(), *step.other_handlers()]

    def nested(self) -> Iterator[tuple["Definition", bool]]:
        """Each child and leg, and whether a run may wait for it."""
        waits = any(isinstance(step, WaitForWorkflows) for step in self.steps)
        for step in self.steps:
            yield from ((leg, True) for leg in self.legs.get(step.name, {}).values())
            if child := self.children.get(step.name):
                yield child, waits or isinstance(step, RunWorkflow)

    def step_name(self, index: int) -> str | None:
        """For an index from a run's history, which may name no step."""
        return self.step_names[index] if 0 <= index < len(self.steps) else None

    def title_of(self, name: str | None) -> str | None:
        """That of the step with this name. A hook or a signal goes by its own name."""
        return self.steps[self.index_of[name]].title if name and name in self.index_of else name

    def waits_for_runs(self, from_step: int = 0) -> Iterator[Step]:
        """Those from this step on, in the loops that lead back from there, and in the children of either."""
        for index in reversed(self.layout.order):
            if self.layout.precedes(index, from_step):
                return
            step = self.steps[index]
            for target in self.layout.jumps(index):
                if target is not None and self.layout.precedes(target, from_step):
                    from_step = target
            if isinstance(step, WaitForWorkflows):
                yield step
            for inner in filter(None, [self.children.get(step.name), *self.legs.get(step.name, {}).values()]):
                yield from inner.waits_for_runs()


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
    on_failure: str | None = None
    on_complete: str | None = None
    signal_handlers: Mapping[str, Mapping[str, Any]] | None = None
    """The ``handler`` and the ``result_key`` for each name that ``on_signal`` takes."""
    limits: Sequence[Mapping[str, Any]] | None = None
    """The ``limit`` and its ``when_full``, for each ``with_limit``."""
    inline_seconds: float | None = None
    search_paths: Sequence[Sequence[str]] | None = None
    link_error: str | None = None
    """As ``on_failure``, for a canvas's errbacks. It leaves ``queuety_failure_handler`` in force."""
    returns: str | None = None
    """The state key of a canvas's result. As a child or a leg, it counts as a handler that returned that."""


@dataclass(frozen=True)
class IdempotencyKey:
    text: str
    any_payload: bool = False


@dataclass(frozen=True)
class Debounce:
    """Like an idempotency key, it belongs to a dispatch, and is no part of the definition."""

    key: str
    seconds: float
    at_most: float | None
