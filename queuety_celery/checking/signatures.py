"""Whether a handler can be called as its place in a workflow will call it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..handlers.annotations import parameters_of
from ..handlers.registry import Handler
from .uses import Use


def function_of(handler: Handler, use: Use) -> Any:
    """None for a class that lacks the method."""
    target = handler.target
    if not inspect.isclass(target):
        return target
    return getattr(target, "stream" if use.may_stream and handler.is_streaming_class else use.method, None)


def problems(handler: Handler, use: Use) -> Iterator[str]:
    target, function, arguments = handler.target, function_of(handler, use), list(use.arguments)
    listed = ", ".join(arguments)
    if function is None:
        yield f"As {use.role}, the class {handler.name} needs a method {use.method}({listed})."
        return
    may_take = [arguments]
    if inspect.isclass(target):
        if why := _refusal(target, []):
            yield f"The class {handler.name} is made without arguments, which fails: {why}."
        is_stream = use.may_stream and handler.is_streaming_class
        may_take += [[*arguments, "chunks"]] if is_stream else []
        if inspect.isfunction(inspect.getattr_static(target, "stream" if is_stream else use.method, None)):
            may_take = [["self", *one] for one in may_take]
    if all(whys := [_refusal(function, one) for one in may_take]):
        yield f"As {use.role}, {handler.name} is called with ({listed}), which fails: {whys[0]}."
    if not use.may_stream and (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
        yield f"{handler.name} is a generator. As {use.role} it cannot stream; only a step of then() can."


def _refusal(function: Callable[..., Any], arguments: list[str]) -> str | None:
    # A decorator may supply arguments of its own. One that is a context manager, such as atomic, does not.
    while (
        hasattr(function, "__wrapped__")
        and getattr(function, "__globals__", {}).get("__name__") == "contextlib"
    ):
        function = function.__wrapped__
    try:
        signature = inspect.Signature(list(parameters_of(function, follow_wrapped=False).values()))
    except (TypeError, ValueError):  # it has none that Python can read
        return None
    try:
        signature.bind(*arguments)
    except TypeError as error:
        return str(error)
    return None
