"""Following a streaming step from any process."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ..engine.core import Engine
from ..engine.view import View
from ..store.db.columns import Row
from ..store.queries import chunks
from ..values import codec
from ..worker.backlog import through_outage

T = TypeVar("T")

_CHUNKS_PER_READ = 200
POLL_SECONDS = 0.05
_OUTAGE_SECONDS = 60


def follow(engine: Engine, view: View, step: int, start: int) -> Iterator[str]:
    for found in pages(engine, view, step, start):
        if found is None:
            engine.wait(POLL_SECONDS)
        else:
            yield from found


def pages(engine: Engine, view: View, step: int, start: int) -> Iterator[list[str] | None]:
    """The chunks of the step's current pass; if it is yet to come, its next; else its last.

    None says that there is nothing more until the run changes.
    """
    run_id = view.run.id
    latest = partial(engine.database.run, partial(chunks.latest_visit, run_id=run_id, step=step))
    before = latest() if view.run.live and view.definition.layout.precedes(view.run.step, step) else None
    precedes = view.definition.layout.precedes
    while view.run.live and precedes(view.run.step, step) and patiently(latest) == before:
        yield None
        view = patiently(partial(engine.view, run_id))
    visit = view.run.visit.number if view.run.step == step else patiently(latest)
    stream = chunks.Stream(run_id, step, visit)
    number, given = start, list[int]()
    while True:
        # The run is read before the chunks, so none can slip in between the last read and the end.
        # It may even have been read before the step began, when its visit was lower.
        ended = not view.run.live or view.run.visit.number > visit
        read = partial(chunks.read, stream=stream, start=number, most=_CHUNKS_PER_READ)
        found = patiently(partial(engine.database.run, read))
        yield list(_new_among(found, start, given))
        number = found[-1].number + 1 if found else number
        if len(found) < _CHUNKS_PER_READ:
            if ended:
                return
            yield None
            view = patiently(partial(engine.view, run_id))


def _new_among(found: Sequence[Row], start: int, given: list[int]) -> Iterator[str]:
    """A stream that begins again is skipped while it repeats the chunks whose hashes are ``given``."""
    for chunk in found:
        place, mark = chunks.parts_of(chunk.number)[1] - start, hash(chunk.content)
        if place >= 0 and given[place : place + 1] != [mark]:
            given[place:] = [mark]
            yield codec.decode(chunk.content)


def patiently(read: Callable[[], T]) -> T:
    return through_outage(read, _OUTAGE_SECONDS)
