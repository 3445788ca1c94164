"""A run's events and chunks as one resumable sequence, for ``follow_workflow`` and ``watch``."""

import re
import time
from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from ..engine.core import Engine
from ..engine.view import View
from ..errors import QueuetyError
from ..model import WorkflowUpdate
from ..store.db.columns import Row
from ..store.queries import chunks, timeline
from ..values import checks, codec
from . import events
from .streams import POLL_SECONDS, patiently

_PER_READ = 200


class Cursor(NamedTuple):
    """Events and chunks are each in order, so a place in both says what has been given."""

    event: int = 0
    visit: int = 0
    chunks: int = 0

    @classmethod
    def parse(cls, text: str | None) -> "Cursor":
        if text is None:
            return cls()
        if not isinstance(text, str) or not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){2}", text):
            raise checks.wrong("after", "the cursor of an update from follow_workflow", text, QueuetyError)
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return ".".join(map(str, self))


class Page(NamedTuple):
    updates: list[WorkflowUpdate]
    cursor: Cursor
    """Where the next page begins."""
    is_full: bool
    """There may be more at once."""
    is_over: bool


class Patience:
    """A follower's ``timeout``, counted from now."""

    def __init__(self, run_id: int, timeout: float | None) -> None:
        self._ends_at = None if timeout is None else time.monotonic() + timeout
        self.timed_out = TimeoutError(f"Workflow {run_id} has not finished after {timeout or 0:g} s.")

    def left(self) -> float | None:
        """Raises once there is none."""
        if self._ends_at is not None and time.monotonic() >= self._ends_at:
            raise self.timed_out
        return None if self._ends_at is None else self._ends_at - time.monotonic()


def follow(engine: Engine, view: View, cursor: Cursor, patience: Patience) -> Iterator[WorkflowUpdate]:
    while True:
        found = patiently(partial(page, view, cursor))
        yield from found.updates
        cursor = found.cursor
        if not found.is_full:
            if found.is_over:
                return
            engine.wait(max(min(POLL_SECONDS, patience.left() or POLL_SECONDS), 0))
            view = patiently(partial(engine.view, view.run.id))


def page(view: View, cursor: Cursor, without: Collection[str] = ()) -> Page:
    """What the run had after the cursor when it was read. ``without`` names kinds of event to leave out."""
    updates = list(islice(_after(view, cursor, without), _PER_READ))
    is_full, cursor = len(updates) == _PER_READ, Cursor.parse(updates[-1].cursor) if updates else cursor
    if not is_full:
        cursor = cursor._replace(event=max(cursor.event, view.run.events))
    return Page(updates, cursor, is_full, view.run.is_over)


def _after(view: View, cursor: Cursor, without: Collection[str]) -> Iterator[WorkflowUpdate]:
    # The run was read first, so every chunk that precedes one of its events is there to be read.
    run = view.run
    period: dict[str, Any] = {"after": cursor.event, "before": run.events + 1}
    read = partial(timeline.read, run_id=run.id, limit=_PER_READ, without=without, **period)
    waiting = deque(view.query(read) if cursor.event < run.events else ())
    for step, visit, chunk in chain(_chunks(view, cursor), [(0, 0, None)]):
        while waiting and (chunk is None or waiting[0].number <= chunk.after_event):
            cursor = cursor._replace(event=waiting[0].number)
            shown = events.public(view, waiting.popleft())
            yield WorkflowUpdate(shown.kind, shown.step_name, None, str(cursor), shown)
        if chunk is None or chunk.after_event > run.events:
            break
        cursor = cursor._replace(visit=visit, chunks=chunk.number + 1)
        text = codec.decode(chunk.content)
        yield WorkflowUpdate("chunk", view.definition.step_name(step), text, str(cursor), None)


def _chunks(view: View, cursor: Cursor) -> Iterator[tuple[int, int, Row]]:
    """A page's worth of each stream, with its step and its visit."""
    for stream, last in view.query(lambda db: chunks.streams(db, [view.run.id])).items():
        start = cursor.chunks if stream.visit == cursor.visit else 0
        if cursor.visit <= stream.visit <= view.run.visit.number and start <= last:
            read = partial(chunks.read, stream=stream, start=start, most=min(_PER_READ, last + 1 - start))
            yield from ((stream.step, stream.visit, chunk) for chunk in view.query(read))
