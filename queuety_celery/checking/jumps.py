"""The steps that a handler's source names in ``_next_step``."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from ..handlers.registry import Handler
from ..values.state import NEXT_STEP
from .signatures import function_of
from .uses import Use

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def problems(handler: Handler, use: Use, all_uses: Sequence[Use]) -> Iterator[str]:
    returns = _jumps(function_of(handler, use))
    targets = dict.fromkeys(filter(None, returns))
    always_jumps = bool(returns) and all(returns)
    if use.is_branch and targets and (always_jumps or all(one.is_branch for one in all_uses)):
        yield f"{handler.name} returns {NEXT_STEP}, and a branch cannot jump. Jump from a later step."
    if use.jumps_from is None:
        return
    for target in targets:
        # A handler that serves several workflows may take each jump in only one of them.
        places = [use] if always_jumps and len(targets) == 1 else all_uses
        if not any(_knows(one, target) for one in places):
            steps = ", ".join(use.definition.index_of)
            yield f"{handler.name} jumps to the unknown step {target!r}. The steps are {steps:.1000}."


def _knows(use: Use, target: str) -> bool:
    layout = use.definition.layout
    if use.step is None:  # a signal's handler runs at any step
        return any(layout.knows(index, target) for index in range(len(layout.steps)))
    return use.jumps_from is not None and layout.knows(use.jumps_from, target)


def _jumps(function: Any) -> list[str | None]:
    """For each way in which the function can return: the step that it spells out, or None."""
    if not inspect.isroutine(function):
        return []
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):  # no source, or that of a lambda
        return []
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    values = [value for one in _returns(node) for value in _alternatives(one.value)]
    falls_off = not isinstance(node.body[-1], ast.Return | ast.Raise)
    return [*(target for value in values for target in _targets(value)), *([None] if falls_off else [])]


def _returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, _SCOPES):
            yield from _returns(child)


def _alternatives(value: ast.expr | None) -> list[ast.expr | None]:
    return (
        [*_alternatives(value.body), *_alternatives(value.orelse)]
        if isinstance(value, ast.IfExp)
        else [value]
    )


def _targets(value: ast.expr | None) -> list[str | None]:
    pairs = zip(value.keys, value.values, strict=True) if isinstance(value, ast.Dict) else ()
    for key, target in pairs:
        if isinstance(key, ast.Constant) and key.value == NEXT_STEP:
            found = (one.value if isinstance(one, ast.Constant) else None for one in _alternatives(target))
            return [one if isinstance(one, str) else None for one in found]
    return [None]
