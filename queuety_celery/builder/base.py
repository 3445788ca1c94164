"""What every builder method rests on: making a changed copy."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

from typing_extensions import Self

from ..definition import MAX_NESTING, Debounce, Definition, IdempotencyKey, Plan
from ..errors import DefinitionError, InvalidPayload
from ..handlers.registry import Registry, StateHandler
from ..model import END, WaitMode, WaitModeName
from ..steps.base import Step, without_defaults
from ..steps.targets import Target
from ..steps.then import Then
from ..values import checks, codec
from ..values.checks import Seconds


class _Model(Protocol):
    def model_dump(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Payload = Mapping[str, Any] | _Model | _Dataclass | None
Headers = Mapping[str, Any] | None
Key = IdempotencyKey | Debounce | None
Keys = Iterable[IdempotencyKey | None] | None


class Dispatch(Protocol):
    def through(self, client: Any) -> "Dispatch":
        """The same for this ``Queuety``, unless it has one already."""

    def one(self, definition: Definition, payload: Payload, key: Key, given: Headers, db: Any) -> int: ...

    def many(
        self, definition: Definition, payloads: Iterable[Payload], keys: Keys, given: Headers, db: Any
    ) -> list[int]: ...


_METHODS = {
    "queue": "on_queue",
    "priority": "with_priority",
    "deadline_seconds": "must_complete_within",
    "prune_after": "prune_state_after",
    "signal_handlers": "on_signal",
    "limits": "with_limit",
    "inline_seconds": "inline",
    "search_paths": "search_by",
}


class BuilderBase:
    def __init__(self, plan: Plan, registry: Registry, dispatch: Dispatch, key: Key = None) -> None:
        self._plan = plan
        self._registry = registry
        self._dispatch = dispatch
        self._key = key

    def __repr__(self) -> str:
        return f"<WorkflowBuilder {self._plan.name!r}, {len(self._plan.steps)} steps>"

    @cached_property
    def _definition(self) -> Definition:
        return Definition(self._plan)

    def _through(self, client: Any) -> Self:
        """A shared workflow as that ``Queuety`` dispatches it, whichever app is current."""
        if (dispatch := self._dispatch.through(client)) is self._dispatch:
            return self
        bound = copy(self)
        bound._dispatch = dispatch
        return bound

    def _with(self, **changes: Any) -> Self:
        return type(self)(replace(self._plan, **changes), self._registry, self._dispatch, self._key)

    def _add(self, kind: type[Step], name: str | None, **fields: Any) -> Self:
        name = str(len(self._plan.steps)) if name is None else checks.name("A step's name", name)
        if name == END or any(step.name == name for step in self._plan.steps):
            message = f"The step name {name!r} is taken in {self._plan.name!r}. Pass another as name=..."
            raise DefinitionError(message)
        step = kind(name=name, **fields)
        step.check_after([earlier.name for earlier in self._plan.steps])
        return self._with(steps=(*self._plan.steps, step))

    def _target(self, option: str, target: "TargetRef") -> Target:
        if isinstance(target, str):
            return checks.name(option, target)
        if isinstance(target, BuilderBase):
            return target._as_detour()
        if not callable(target):
            raise checks.wrong(option, "a step's name, NEXT, END, CANCEL, a handler or a builder", target)
        handler = self._registry.name_of(target)
        step = Then(name=handler.rpartition(".")[2] or handler, handler=handler)
        return {"name": "", "steps": [step.to_document()]}

    def _as_detour(self) -> Target:
        plan = self._plan
        options = list(without_defaults(plan).keys() - {"name", "steps"})
        if self._key:
            options.append("debounce" if isinstance(self._key, Debounce) else "idempotency_key")
        if options:
            raise DefinitionError(
                f"The detour {plan.name!r} sets {_METHODS.get(min(options), min(options))}, "
                "which is for a whole run. "
                "A detour is part of the run that takes it, so set that on the workflow."
            )
        if not plan.steps:
            message = f"The detour {plan.name!r} has no steps. Add one, or use NEXT as the target."
            raise DefinitionError(message)
        return {"name": plan.name, "steps": [step.to_document() for step in plan.steps]}

    def _as_child(self, *, is_independent: bool = False) -> Mapping[str, Any]:
        definition = self._definition
        if not is_independent and any(step.ends_round for step in definition.steps):
            raise DefinitionError(
                f"{definition.plan.name!r} has a restart(), so it cannot be a leg or a run_workflow child, "
                "which is undone as a whole. Start it with start_workflows, or loop with repeat_until."
            )
        if isinstance(self._key, Debounce) or definition.when_full.keys() - {"wait"}:
            raise DefinitionError(
                f"The child {definition.plan.name!r} is debounced, skipped or replaced, which only a "
                "dispatch can do: a step starts each of its children exactly once. "
                'A child can use when_full="wait".'
            )
        if self._key is not None:
            raise DefinitionError(
                f"The child {definition.plan.name!r} has an idempotency key, which all its runs would share. "
                "Leave it off: a step starts its children exactly once."
            )
        if definition.depth >= MAX_NESTING:
            message = f"Workflows can be nested at most {MAX_NESTING} deep. Flatten one of the levels."
            raise DefinitionError(message)
        return definition.document

    def _wait_options(
        self,
        mode: WaitMode | WaitModeName,
        result_key: str | None,
        timeout: Seconds | None,
        on_timeout: "TargetRef | None",
        reminders: "Reminders | None",
        overwrite: bool,
    ) -> dict[str, Any]:
        if not isinstance(reminders, Mapping | None):
            raise checks.wrong("reminders", "a dict from lengths of time to handlers", reminders)
        times = [
            [checks.seconds("A reminder's time", after), self._registry.name_of(handler)]
            for after, handler in (reminders or {}).items()
        ]
        return {
            "mode": checks.choice("mode", mode, WaitMode).value,
            "result_key": result_key,
            "timeout": None if timeout is None else checks.seconds("timeout", timeout),
            "on_timeout": None if on_timeout is None else self._target("on_timeout", on_timeout),
            "reminders": sorted(times) or (),
            "overwrite": bool(overwrite) or result_key is not None,
        }


TargetRef = StateHandler | BuilderBase
Reminders = Mapping[Any, StateHandler]
"""Its keys are lengths of time."""


def encoded(option: str, value: Any) -> str:
    try:
        return codec.encode(value, option)
    except InvalidPayload as error:
        raise DefinitionError(str(error)) from None
