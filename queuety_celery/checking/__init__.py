"""``Queuety.check``: mistakes that a run would meet, found without one. It reports only what is certain."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from ..definition import Definition
from ..engine import limits
from ..errors import DefinitionError
from ..handlers.registry import Registry
from ..model import Problem
from . import jumps, signatures
from .uses import Use, uses_in


def problems(definitions: Sequence[Definition], registry: Registry) -> list[Problem]:
    used = [(definition.plan.name, use) for definition in definitions for use in uses_in(definition)]
    by_handler: dict[str, list[Use]] = defaultdict(list)
    for _, use in used:
        by_handler[use.handler].append(use)
    found = [
        Problem(workflow, use.step, f"{use.where}{message}")
        for workflow, use in used
        for message in _wrong_with(use, by_handler[use.handler], registry)
    ]
    for definition in definitions:
        try:
            limits.refuse_nesting(definition, registry)
        except DefinitionError as error:
            found.append(Problem(definition.plan.name, None, str(error)))
    return list(dict.fromkeys(found))


def _wrong_with(use: Use, all_uses: Sequence[Use], registry: Registry) -> Iterator[str]:
    if handler := registry.get(use.handler):
        yield from signatures.problems(handler, use)
        yield from jumps.problems(handler, use, all_uses)
        return
    # Any other name may be another code base's.
    module = use.handler.rpartition(".")[0]
    if module and (others := [one.name for one in registry.all() if one.name.rpartition(".")[0] == module]):
        close = get_close_matches(use.handler, others, 1, 0.8)
        remedy = f"Did you mean {close[0]}?" if close else "Register it, or correct the name."
        yield f"No handler is named {use.handler}, although this process has others from {module}. {remedy}"
