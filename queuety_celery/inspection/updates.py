"""``follow_workflow``: a run's events and chunks as one sequence that can be resumed anywhere."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from ..engine.core import Engine
from ..engine.operations import history
from ..engine.transaction.view import View
from ..errors import QueuetyError
from ..model import WorkflowUpdate
from ..store.queries import chunks, events, following
from ..store.tables.records import Event, Row
from ..values import checks, codec
from .reading import is_over
from .streams import POLL_SECONDS, patiently

_PER_READ = 200
_ENDINGS = ("completed", "failed", "cancelled")


class Cursor(NamedTuple):
    """Events and chunks are each in order, so a place in both says what has been given."""

    event: int = 0
    activation: int = 0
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


def follow(engine: Engine, view: View, cursor: Cursor) -> Iterator[WorkflowUpdate]:
    while True:
        for update in _news(engine, view, cursor):
            cursor = Cursor.parse(update.cursor)
            yield update
        if is_over(view.run.status, view.run.compensation):
            return
        engine.wait(POLL_SECONDS)
        view = patiently(partial(engine.view, view.run.id))


class Page(NamedTuple):
    updates: list[WorkflowUpdate]
    is_full: bool
    """There may be more at once."""
    is_over: bool


def page(engine: Engine, view: View, cursor: Cursor) -> Page:
    found = list(islice(_news(engine, view, cursor), _PER_READ))
    return Page(found, len(found) == _PER_READ, is_over(view.run.status, view.run.compensation))


def _news(engine: Engine, view: View, cursor: Cursor) -> Iterator[WorkflowUpdate]:
    # The run is read first, so every chunk that precedes one of its events is there to be read.
    run, ledger = view.run, view.run.ledger
    waiting = _events(engine, run.id, cursor.event, ledger.events)
    event = next(waiting, None)
    for step, activation, chunk in chain(_chunks(engine, view, cursor), [(0, 0, None)]):
        while event and (chunk is None or _precedes(event, activation, chunk)):
            cursor = cursor._replace(event=event.number)
            shown = patiently(partial(history.public_event, view, event))
            yield WorkflowUpdate(event.kind, shown.step_name, None, str(cursor), shown)
            event = next(waiting, None)
        if chunk is None or (chunk.after_event or 0) > ledger.events:
            break
        cursor = cursor._replace(activation=activation, chunks=chunk.number + 1)
        yield WorkflowUpdate(
            "chunk", view.definition.step_name(step), codec.decode(chunk.content), str(cursor), None
        )


def _precedes(event: Event, activation: int, chunk: Row) -> bool:
    if chunk.after_event is not None:
        return bool(event.number <= chunk.after_event)
    # The first release noted no place, so its chunks go just before the end of their visit.
    return event.details.get("activation", 0) < activation and event.kind not in _ENDINGS


def _events(engine: Engine, run_id: int, after: int, last: int) -> Iterator[Event]:
    for start in range(after, last, _PER_READ):
        read = partial(events.after, run_id=run_id, number=start, last=min(start + _PER_READ, last))
        yield from patiently(partial(engine.database.run, read))


def _chunks(engine: Engine, view: View, cursor: Cursor) -> Iterator[tuple[int, int, Row]]:
    run_id = view.run.id
    passes = patiently(partial(engine.database.run, partial(following.streams, run_id=run_id)))
    for step, activation, last in sorted(passes, key=lambda one: one[1]):
        if cursor.activation <= activation <= view.run.ledger.activation:
            for start in range(cursor.chunks if activation == cursor.activation else 0, last + 1, _PER_READ):
                most = min(_PER_READ, last + 1 - start)
                read = partial(
                    chunks.with_places,
                    run_id=run_id,
                    step=step,
                    activation=activation,
                    start=start,
                    most=most,
                )
                yield from (
                    (step, activation, chunk) for chunk in patiently(partial(engine.database.run, read))
                )
