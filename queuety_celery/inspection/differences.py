"""How one definition differs from another, for whoever is about to upgrade a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..definition import Definition
from .wording import shorten


def between(old: Definition, new: Definition) -> list[str]:
    return list(_sentences(old, new))


def _sentences(old: Definition, new: Definition) -> Iterator[str]:
    if old.plan.name != new.plan.name:
        yield f"“{new.plan.name}” is another workflow than “{old.plan.name}”."
    for step in old.steps:
        if step.name not in new.index_of:
            yield f"Step “{step.title}” is removed."
    for step in new.steps:
        if step.name not in old.index_of:
            yield f"Step “{step.title}” is added."
        else:
            before = old.steps[old.index_of[step.name]]
            yield from _changes(f"Step “{before.title}”", before.to_document(), step.to_document())
    if _order(old, new) != _order(new, old):
        yield "The steps come in another order."
    options = (
        {key: one.document[key] for key in one.document.keys() - {"name", "steps"}} for one in (old, new)
    )
    yield from _changes("The workflow", *options)


def _order(definition: Definition, other: Definition) -> list[str]:
    names = (definition.steps[index].name for index in definition.layout.order)
    return [name for name in names if name in other.index_of]


def _changes(subject: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for option in sorted({*old, *new}):
        before, after = old.get(option, "none"), new.get(option, "none")
        if before == after:
            continue
        if any(isinstance(one, Mapping | list | tuple) for one in (before, after)):
            yield f"{subject} changes its {option}."
        else:
            was, becomes = (shorten(str(one), 100) for one in (before, after))
            yield f"{subject} changes its {option} from {was} to {becomes}."
