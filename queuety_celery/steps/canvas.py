"""The steps that a Celery canvas is compiled to. Each leaves its result in the state, for the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model import CANCEL, END
from ..values import codec
from ..values.state import Entries, State
from .base import RunView, Step
from .fan_out import FanOutStep
from .outcomes import Advance, Call, FanOut

TASK_PREFIX = "celery:"
"""With a task's name, it makes the name of the task's handler."""
HANDLER_PREFIXES = (TASK_PREFIX, "canvas:")

RESULT = "result"
CALLS = "calls"
"""The state key that has each step's arguments and options, by the step's name."""
IS_SAGA = "is_saga"
UNLINKED, AFTER_LINKS = "unlinked", "after_links"
"""State keys for the step that starts links: whose links it leaves out, and where it then goes."""
MARK = "__canvas__"
"""The key of a dict that stands for what JSON cannot hold."""
IGNORED = {MARK: "ignored"}
"""The result of a task that raised ``Ignore``."""
_IGNORED = codec.encode(IGNORED)


class Ending(NamedTuple):
    """The value of a task that has cancelled the rest of its chain, or its links."""

    value: Any
    ends_chain: bool
    skips_links: bool


def is_ignored(result: str) -> bool:
    """Whether this encoded result, or one in a group's, is that of a task that raised ``Ignore``."""
    return _IGNORED in result


@dataclass(frozen=True, kw_only=True)
class _CanvasStep(Step):
    on_ignore: str = END

    def output_if_skipped(self, given: Entries | None) -> Entries:
        """The output is the result. One that is no dict is given under the key ``result``."""
        if not given:
            return {RESULT: codec.encode(None), UNLINKED: codec.encode(self.name)}
        values = {key: codec.decode(str(text)) for key, text in given.items()}
        return given if given.keys() == {RESULT} else {RESULT: codec.encode(values)}

    def _advance(self, result: str) -> Advance:
        return Advance({RESULT: result}, self.on_ignore if is_ignored(result) else None)


@dataclass(frozen=True, kw_only=True)
class Task(_CanvasStep):
    kind = "task"
    reads_lazily = True

    handler: str
    has_links: bool = False

    def handlers(self) -> list[str]:
        return [self.handler]

    def enter(self, run: RunView) -> Call:
        return Call(self.handler)

    def finish(self, run: RunView, value: Any) -> Advance:
        if not isinstance(value, Ending):
            return self._advance(codec.encode(value, RESULT))
        output, end = (
            {RESULT: codec.encode(value.value, RESULT)},
            END if self.on_ignore == CANCEL else self.on_ignore,
        )
        if value.skips_links:
            output[UNLINKED] = codec.encode(self.name)
        if value.ends_chain and self.has_links:
            return Advance({**output, AFTER_LINKS: codec.encode(end)})
        return Advance(output, end if value.ends_chain else None)

    def output_so_far(self, run: RunView) -> Entries:
        return {RESULT: codec.encode(None)}  # and not that of the task before


@dataclass(frozen=True, kw_only=True)
class Group(_CanvasStep, FanOutStep):
    """The state has an item for each member under the step's name: a task's call, or a leg's payload."""

    kind = "group"
    reads_lazily = True

    shapes: Sequence[str | Mapping[str, Any]]
    """Each is the name of a handler, or the definition of a leg."""
    places: Sequence[int] = ()
    """The index of each member's shape, unless there is only one."""
    has_timers: bool = False

    def work(self) -> Sequence[str | Mapping[str, Any]]:
        return self.shapes

    def place_of(self, position: int) -> int:
        return self.places[position] if self.places else 0

    def enter(self, run: RunView) -> FanOut:
        items = [codec.encode_trusted(member) for member in run.state.get(self.name)]
        # A member's countdown runs from when it is released, so no member may wait for another's.
        return FanOut(items, len(items), len(items) if self.has_timers else None, runs_all=True)

    def leg_state(self, state: State, item: str | None) -> State:
        own = {key: codec.encode_trusted(value) for key, value in codec.decode(str(item)).items()}
        shared = {key: state.entries[key] for key in (RESULT, IS_SAGA) if key in state}
        return State({**shared, **own}, state.fetch)

    def finish(self, run: RunView, value: Any) -> Advance:
        return self._advance(f"[{','.join(branch.output for branch in run.branches())}]")
