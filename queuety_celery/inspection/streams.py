"""Following a streaming step from any process."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from ..engine.core import Engine
from ..engine.transaction.view import View
from ..engine.worker.backlog import through_outage
from ..store.queries import chunks
from ..values import codec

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
    latest = partial(engine.database.run, partial(chunks.latest_activation, run_id=run_id, step=step))
    before = latest() if view.run.live and view.definition.layout.precedes(view.run.step, step) else None
    while (
        view.run.live and view.definition.layout.precedes(view.run.step, step) and patiently(latest) == before
    ):
        yield None
        view = patiently(partial(engine.view, run_id))
    activation = view.run.ledger.activation if view.run.step == step else patiently(latest)
    while True:
        # The run is read before the chunks, so none can slip in between the last read and the end.
        # It may even have been read before the step began, when its activation was lower.
        ended = not view.run.live or view.run.ledger.activation > activation
        read = partial(
            chunks.read, run_id=run_id, step=step, activation=activation, start=start, most=_CHUNKS_PER_READ
        )
        found = patiently(partial(engine.database.run, read))
        yield [codec.decode(text) for text in found]
        start += len(found)
        if len(found) < _CHUNKS_PER_READ:
            if ended:
                return
            yield None
            view = patiently(partial(engine.view, run_id))


def patiently(read: Callable[[], T]) -> T:
    return through_outage(read, _OUTAGE_SECONDS)
