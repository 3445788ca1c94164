"""A workflow's steps and those of its detours as one list, and how a run moves through it.

The workflow's own steps come first, so that detours do not change their indexes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..errors import DefinitionError
from ..model import CANCEL, END, NEXT
from ..values import checks
from .base import Step
from .targets import Target

# No step's name can hold it.
_FROM_THE_TOP = "\n"


def from_the_top(name: str) -> str:
    """A target that means this very step, in whichever detour the run is."""
    return _FROM_THE_TOP + name


class Layout:
    def __init__(self, own_steps: Sequence[Step]) -> None:
        self.steps: list[Step] = []
        self.index_of: dict[str, int] = {}
        self._prefixes: list[tuple[str, ...]] = []
        self._following: list[int | None] = []
        self.order: list[int] = []
        """The indexes as a reader meets them: each step, and then its detours."""
        self._add(own_steps, ("",), None)
        self._place = {index: place for place, index in enumerate([*self.order, len(self.steps)])}
        self._check()

    def _add(self, steps: Sequence[Step], prefixes: tuple[str, ...], afterwards: int | None) -> None:
        indexes = range(len(self.steps), len(self.steps) + len(steps))
        for index, step in zip(indexes, steps, strict=True):
            name = prefixes[0] + step.name
            if name in self.index_of or len(name) > checks.MAX_NAME_LENGTH:
                too_long = f"is over {checks.MAX_NAME_LENGTH} characters"
                problem = "is taken" if name in self.index_of else too_long
                message = f"The name {name!r} of a detour's step {problem}. Rename the step or the detour."
                raise DefinitionError(message)
            self.index_of[name] = index
            self.steps.append(replace(step, name=name) if prefixes[0] else step)
            self._prefixes.append(prefixes)
            self._following.append(index + 1 if index + 1 in indexes else afterwards)
        for index in indexes:
            self.order.append(index)
            if any(not isinstance(target, str) for _, target in self.steps[index].targets()):
                self.steps[index] = self.steps[index].with_targets(partial(self._add_detour, index, []))

    def _add_detour(self, owner: int, added: list[tuple[Target, str]], target: Target) -> Target:
        if isinstance(target, str):
            return target
        if entry := next((entry for detour, entry in added if detour == target), None):
            return entry
        steps = [Step.from_document(step) for step in target["steps"]]
        stem = ".".join(filter(None, [self.steps[owner].name, target["name"]]))
        prefix, number = f"{stem}.", 1
        while any(prefix + step.name in self.index_of for step in steps):
            number += 1
            prefix = f"{stem}.{number}."
        added.append((target, from_the_top(prefix + steps[0].name)))
        self._add(steps, (prefix, *self._prefixes[owner]), self._following[owner])
        return added[-1][1]

    def _check(self) -> None:
        reached = {0}
        for index, step in enumerate(self.steps):
            for _, target in step.targets():
                if not self.knows(index, str(target)):
                    names = ", ".join(self.index_of)
                    expected = f"NEXT, END, CANCEL or a step ({names})"
                    raise checks.wrong(f"Where step {step.name!r} goes", expected, target)
                if target != CANCEL:
                    reached.add(self.step_after(index, str(target)))
            if step.falls_through:
                reached.add(self.step_after(index, None))
        for index, step in enumerate(self.steps):
            # A handler may jump to a step that was given a name.
            has_detour = any(str(target).startswith(_FROM_THE_TOP) for _, target in step.targets())
            if has_detour and index not in reached and step.name.rpartition(".")[2].isdigit():
                raise DefinitionError(
                    f"The detour of step {step.name!r} can never be reached: the step before always goes "
                    "elsewhere, and no step goes to this one. Remove it, or name it and jump to that."
                )

    def _find(self, index: int, name: str) -> int | None:
        """In the step's own detour first, and then outwards."""
        if name.startswith(_FROM_THE_TOP):
            return self.index_of.get(name.removeprefix(_FROM_THE_TOP))
        prefixes = self._prefixes[index] if index < len(self.steps) else ("",)
        candidates = (prefix + name for prefix in prefixes)
        return next((self.index_of[one] for one in candidates if one in self.index_of), None)

    def knows(self, index: int, target: str) -> bool:
        return target in (NEXT, END, CANCEL) or self._find(index, target) is not None

    def cancels(self, target: str | None) -> bool:
        return target == CANCEL and CANCEL not in self.index_of

    def step_after(self, index: int, target: str | None) -> int:
        """The number of steps stands for the end."""
        found = None if target is None else self._find(index, target)
        if found is None and target != END and index < len(self.steps):
            found = self._following[index]
        return len(self.steps) if found is None else found

    def precedes(self, index: int, other: int) -> bool:
        return self._place[index] < self._place[other]

    def jumps(self, index: int) -> dict[int | None, str]:
        """Where the step may go instead of falling through, and why. None stands for CANCEL."""
        found: dict[int | None, list[str]] = {}
        for why, target in self.steps[index].targets():
            place = None if self.cancels(str(target)) else self.step_after(index, str(target))
            found.setdefault(place, []).append(why)
        if self.steps[index].ends_round:
            found.setdefault(0, []).append("next round")
        return {place: ", ".join(whys) for place, whys in found.items()}

    def reachable(self, index: int, *, in_this_round: bool = False) -> set[int]:
        """The steps that may follow this one by what the steps declare. One in a loop is among its own."""
        found, reached = set[int](), [index]
        while reached:
            if (here := reached.pop()) < len(self.steps) and not (
                in_this_round and self.steps[here].ends_round
            ):
                following = [self.step_after(here, None)] if self.steps[here].falls_through else []
                reached += (
                    new := {one for one in [*following, *self.jumps(here)] if one is not None} - found
                )
                found |= new
        return found
