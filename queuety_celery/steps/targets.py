"""Where a step can send its run, and which failures send it there."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..model import CANCEL, NEXT
from .outcomes import Fail

Target = str | Mapping[str, Any]
"""A step's name, NEXT, END or CANCEL; or a detour, which is a ``name`` and ``steps``."""

ErrorRoute = Mapping[str, Any]
"""The qualified ``classes`` and the plain ``names`` that it catches, its ``target`` and its ``error_key``."""

NEVER_CAUGHT = ("BudgetExceeded", "DeadlineExceeded")


def is_new(target: Target | None) -> bool:
    """Whether the first release lacks this kind of target."""
    return isinstance(target, Mapping) or target in (NEXT, CANCEL)


def catches(route: ErrorRoute, failure: Fail) -> bool:
    """A class never matches a failure of the engine, because the step's effect may have happened."""
    names = [*failure.raised, *(name.rpartition(".")[2] for name in failure.raised)]
    names = names or [failure.error.partition(":")[0]]
    return any(name in failure.raised for name in route["classes"]) or any(
        name in names for name in route["names"]
    )


def first_that_catches(routes: Sequence[ErrorRoute], failure: Fail) -> ErrorRoute | None:
    return next((route for route in routes if catches(route, failure)), None) if failure.undo else None


def describe(route: ErrorRoute) -> str:
    return ", ".join(name.rpartition(".")[2] for name in (*route["classes"], *route["names"]))
