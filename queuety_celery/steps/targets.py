"""Where a step can send its run, and which failures send it there."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..failure import Failure

Target = str | Mapping[str, Any]
"""A step's name, NEXT, END or CANCEL; or a detour, which is a ``name`` and ``steps``."""

ErrorRoute = Mapping[str, Any]
"""The qualified ``classes`` and the plain ``names`` that it catches, its ``target`` and its ``error_key``."""

NEVER_CAUGHT = ("BudgetExceeded", "DeadlineExceeded")


def catches(route: ErrorRoute, failure: Failure) -> bool:
    """A class never matches a failure of the engine, because the step's effect may have happened."""
    names = [*failure.raised, *(name.rpartition(".")[2] for name in failure.raised)]
    names = names or [failure.name]
    return not (set(failure.raised).isdisjoint(route["classes"]) and set(names).isdisjoint(route["names"]))


def first_that_catches(routes: Sequence[ErrorRoute], failure: Failure) -> ErrorRoute | None:
    return next((route for route in routes if catches(route, failure)), None) if failure.undo else None


def describe(route: ErrorRoute) -> str:
    return ", ".join(name.rpartition(".")[2] for name in (*route["classes"], *route["names"]))
