"""Giving a handler the models and dataclasses that its annotations ask for."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

from ..values import records

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(function: Callable[..., Any], **options: Any) -> Mapping[str, inspect.Parameter]:
    """From Python 3.14, ``signature`` evaluates annotations, also those that only a type checker can."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF, **options).parameters
    return inspect.signature(function, **options).parameters


@lru_cache(maxsize=4096)
def classes(target: Callable[..., Any], method: str) -> tuple[Any, Any]:
    """For the state, and for the item or the data. None where a plain value is wanted."""
    function: Any = getattr(target, method, None) if inspect.isclass(target) else target
    try:
        declared = parameters_of(function).values()
        parameters = [one for one in declared if one.kind in _POSITIONAL]
    except (TypeError, ValueError):
        return None, None
    if inspect.isclass(target) and inspect.isfunction(inspect.getattr_static(target, method)):
        parameters = parameters[1:]
    state, second, *_ = *(_class_of(one.annotation, function) for one in parameters[:2]), None, None
    return state, second


def _class_of(annotation: Any, function: Any) -> Any:
    if isinstance(annotation, str):
        inner = inspect.unwrap(function)
        module = sys.modules.get(getattr(inner, "__module__", ""))
        try:
            annotation = eval(annotation, getattr(inner, "__globals__", None) or vars(module or object))
        except Exception:
            return None  # such as a name that is imported only for type checkers
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    return annotation if records.classes_in(annotation) else None


def convert(of_state: Any, of_second: Any, state: Any, extra: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Raises ``records.Mismatch``."""
    what, kind = "state", of_state
    try:
        typed = state if of_state is None else records.from_state(of_state, state)
        if of_second is not None and extra:
            what, kind = "item" if len(extra) > 1 else "data", of_second
            extra = (records.from_value(of_second, extra[0]), *extra[1:])
    except records.Mismatch as problem:
        message = f"the {what} does not fit {records.name_of(kind)}: {problem}"
        raise records.Mismatch(message) from problem.__cause__
    return typed, extra
