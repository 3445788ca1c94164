"""Each place where a definition calls a handler, and how it calls it there."""

from collections.abc import Iterator
from typing import NamedTuple

from ..definition import Definition
from ..steps.base import Step
from ..steps.choose import Choose
from ..steps.fan_out import FanOutStep
from ..steps.for_each import ForEach

_STATE = ("state",)
_HOOKS = ("on_cancel", "on_deadline", "on_failure", "on_complete")


class Use(NamedTuple):
    handler: str
    role: str
    """Words that follow "as"."""
    step: str | None
    arguments: tuple[str, ...]
    method: str
    definition: Definition
    where: str
    """Names the leg or the child, at the start of a sentence."""
    may_stream: bool = False
    jumps_from: int | None = None
    """The index of the step from which ``_next_step`` counts, if it does."""
    is_branch: bool = False


def uses_in(definition: Definition, where: str = "") -> Iterator[Use]:
    plan = definition.plan
    for hook in _HOOKS:
        if handler := getattr(plan, hook):
            yield Use(handler, f"the hook {hook}", None, _STATE, "handle", definition, where)
    for name, taking in definition.signal_handlers.items():
        if handler := taking["handler"]:
            role = f"the handler of the signal {name!r}"
            yield Use(
                handler,
                role,
                None,
                ("state", "data"),
                "handle",
                definition,
                where,
                jumps_from=len(definition.steps),
            )
    for index, step in enumerate(definition.steps):
        yield from _of_step(Use("", "a step", step.name, _STATE, "handle", definition, where), index, step)
    for inner, _ in definition.nested():
        yield from uses_in(inner, f"In {inner.plan.name!r}: ")


def _of_step(plain: Use, index: int, step: Step) -> Iterator[Use]:
    for handler in step.other_handlers():
        yield plain._replace(
            handler=handler, role="a compensation" if handler == step.compensation else "a reminder"
        )
    if isinstance(step, FanOutStep):
        arguments = ("state", "item", "index") if isinstance(step, ForEach) else _STATE
        for handler in step.branch_handlers().values():
            yield plain._replace(
                handler=handler,
                role="a branch",
                arguments=arguments,
                method=step.branch_method,
                is_branch=True,
            )
        if step.reducer:
            yield plain._replace(
                handler=step.reducer,
                role="a reducer",
                arguments=("state", "aggregate"),
                method=step.method,
                jumps_from=index,
            )
        return
    is_condition = step.asks_yes_or_no or isinstance(step, Choose)
    for handler in step.handlers():
        use = plain._replace(handler=handler, method=step.method, may_stream=step.may_stream)
        yield use._replace(role="a condition") if is_condition else use._replace(jumps_from=index)
