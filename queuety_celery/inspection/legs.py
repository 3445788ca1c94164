"""What tells one leg from another."""

from ..engine.view import View
from ..steps.for_each import ForEach
from ..values.redaction import HIDDEN
from . import previews
from .wording import shorten

_LONGEST = 80


def item_of(leg: View, parent: View) -> str | None:
    """On one line. None unless the run is a leg of a ``for_each``."""
    if not leg.run.family.is_leg or leg.run.family.item_index is None:
        return None
    name, redactor, entries = leg.definition.plan.name, leg.context.settings.redactor, leg.run.entries
    steps = [
        step
        for step in parent.definition.steps
        if isinstance(step, ForEach)
        and any(one.plan.name == name for one in parent.definition.legs.get(step.name, {}).values())
    ]
    # Any of them may have started this leg.
    if any(redactor.hides(step.items_key) for step in steps):
        return HIDDEN
    for step in (step for step in steps if step.item_key in entries):
        item = {step.item_key: entries[step.item_key]}
        (shown,) = previews.shown(item, previews.beginnings(leg, [item]), redactor)
        return shorten(" ".join(shown.text.split()), _LONGEST)
    return None
