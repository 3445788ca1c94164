"""A schedule as the engine holds it in memory."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from operator import ge
from typing import Any

from msgspec import Struct

from ...values.clock import SECOND, to_datetime
from ...values.state import Entries
from ...values.timetable import Timetable

SCHEDULED_FOR = "scheduled_for"


class Rule(Struct):
    workflow: str
    timetable: Timetable
    overlap: bool
    catch_up: bool


class Stretch(Struct):
    """A timetable that was in force until a change or a resume."""

    timetable: Timetable
    anchor: int
    until: int


class Progress(Struct, omit_defaults=True):
    anchor: int = 0
    """When it was made, changed or resumed."""
    next_at: int | None = None
    """The oldest tick that has not started."""
    earlier: list[Stretch] = []
    """Oldest first. A backfill goes by these, or it would not know the ticks that have run."""
    known_since: int = 0
    """Stretches from before this have been forgotten."""
    is_paused: bool = False
    has_backfill: bool = False
    missed: int = 0
    last_run: int | None = None
    open_runs: list[int] = []
    """Those of its runs that may not have ended."""


class RunStart(Struct, omit_defaults=True):
    """What each of its runs starts with."""

    payload: Entries
    validated: Entries | None = None
    """What the ``state=`` class made of the payload, for a relay that lacks the class."""
    routes: dict[str, dict[str, Any]] = {}
    queue: str = ""
    supersedes: str | None = None
    """The hash of a registered definition that is older than the schedule's own."""


class Schedule(Struct):
    """Each field is a column."""

    id: int
    given_key: str
    rule: Rule
    progress: Progress
    launch: RunStart
    headers: str | None
    definition_hash: str | None
    """None if it was declared with a name that nobody had registered."""
    is_waiting: bool = False
    """A tick is due, and waits for an earlier run to end."""
    check_at: int | None = None
    declared_by: str | None = None
    """The key of a code base."""
    declared_at: int | None = None

    def idempotency_key(self, tick: int) -> str:
        precision = "microseconds" if tick % SECOND else "seconds"
        return f"schedule:{self.given_key}:{to_datetime(tick).isoformat(timespec=precision)[:-6]}Z"

    def tick_after(self, moment: int) -> int | None:
        return next(self.rule.timetable.after(moment, self.progress.anchor), None)

    def ticks_since(self, start: int) -> Iterator[int]:
        """Each as the timetable had it at the time."""
        for one in self.progress.earlier:
            if start <= one.until:
                yield from takewhile(partial(ge, one.until), one.timetable.after(start - 1, one.anchor))
                start = one.until + 1
        yield from self.rule.timetable.after(start - 1, self.progress.anchor)

    def count_due(self, now: int) -> int:
        first = self.progress.next_at
        return self.rule.timetable.due(first, now)[0] if first is not None and first <= now else 0
