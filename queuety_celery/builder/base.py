"""What every builder method rests on: making a changed copy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Self

from .. import steps
from ..definition import Definition, Plan
from ..errors import DefinitionError, InvalidPayload
from ..handlers.registry import Registry
from ..model import END, WaitMode
from ..values import checks, codec
from ..values.checks import Seconds

Dispatch = Callable[[Definition, Mapping[str, Any] | None, str | None, Any], int]


class BuilderBase:
    def __init__(self, plan: Plan, registry: Registry, dispatch: Dispatch, key: str | None = None) -> None:
        self._plan = plan
        self._registry = registry
        self._dispatch = dispatch
        self._key = key
        self._built: Definition | None = None

    def __repr__(self) -> str:
        return f"<WorkflowBuilder {self._plan.name!r}, {len(self._plan.steps)} steps>"

    def _definition(self) -> Definition:
        if self._built is None:
            self._built = Definition(self._plan)
        return self._built

    def _with(self, **changes: Any) -> Self:
        return type(self)(replace(self._plan, **changes), self._registry, self._dispatch, self._key)

    def _add(self, kind: type[steps.Step], name: str | None, **fields: Any) -> Self:
        name = str(len(self._plan.steps)) if name is None else checks.name("A step's name", name)
        if name == END or any(step.name == name for step in self._plan.steps):
            raise DefinitionError(
                f"The step name {name!r} is taken in {self._plan.name!r}. Pass another as name=..."
            )
        step = kind(name=name, **fields)
        step.check_after([earlier.name for earlier in self._plan.steps])
        return self._with(steps=(*self._plan.steps, step))


def encoded(option: str, value: Any) -> str:
    try:
        return codec.encode(value, option)
    except InvalidPayload as error:
        raise DefinitionError(str(error)) from None


def wait_options(
    mode: WaitMode | str, result_key: str | None, timeout: Seconds | None, on_timeout: str | None
) -> dict[str, Any]:
    return {
        "mode": checks.choice("mode", mode, WaitMode).value,
        "result_key": result_key,
        "timeout": None if timeout is None else checks.seconds("timeout", timeout),
        "on_timeout": on_timeout,
    }
