"""Generators that yield once, around every call of a handler."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import QueuetyError
from ..values import checks
from .context import StepContext

Middleware = Callable[[StepContext], Iterator[Any]]


def check(given: Any) -> None:
    if not inspect.isgeneratorfunction(given):
        raise checks.wrong("A middleware", "a plain def that takes the context and yields once", given)


def call_inside(chain: Sequence[Middleware], context: StepContext, call: Callable[[], Any]) -> Any:
    """The first is the outermost. One that swallows an error has no result to offer, so the error stands."""
    if not chain:
        return call()
    raised: BaseException | None = None
    with _as_context(chain[0], context):
        try:
            return call_inside(chain[1:], context, call)
        except BaseException as error:
            raised = error
            raise
    raise raised


@contextmanager
def _as_context(middleware: Middleware, context: StepContext) -> Iterator[None]:
    try:
        with contextmanager(middleware)(context):
            yield
    except RuntimeError as error:
        if not str(error).startswith("generator didn't"):  # contextlib's words, which name nobody
            raise
        name = getattr(middleware, "__qualname__", middleware)
        raise QueuetyError(f"The middleware {name} must yield exactly once.") from error
