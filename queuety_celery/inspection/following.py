"""A run as an operator follows it: its steps, and its events and chunks as they come."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..engine.core import Engine
from ..engine.operations import history
from ..engine.transaction.view import View
from ..model import WorkflowEvent, WorkflowStatus
from ..steps import WaitForSignal
from ..store.queries import chunks, events, following, runs
from ..values import codec
from . import redacted

_CHUNKS_PER_READ = 500
_STEP_MARKS = {
    "step_completed": "completed",
    "step_timed_out": "completed",
    "step_skipped": "completed",
    "step_failed": "failed",
    "compensation_completed": "undone",
    "compensation_failed": "failed",
}


@dataclass(frozen=True)
class Chunk:
    step_name: str | None
    text: str


def undone(engine: Engine, run_ids: Sequence[int]) -> set[int]:
    """Those that have begun to undo their steps, and so cannot be retried."""
    ledgers = engine.database.run(lambda db: runs.ledgers(db, run_ids))
    return {run_id for run_id, ledger in ledgers.items() if ledger.undoing}


def expected_data(view: View) -> dict[str, Any]:
    """What a signal must carry for the current wait to take it."""
    if view.run.live and view.run.visit.wait and isinstance(view.step, WaitForSignal):
        return dict(view.context.settings.redactor.value(view.step.expected_data(view)))
    return {}


def step_marks(view: View) -> dict[int, str]:
    """The state of each step that the run has reached, by index."""
    run, precedes = view.run, view.definition.layout.precedes
    marks: dict[int, str] = {}
    for event in view.query(lambda db: events.of_run(db, run.id, [*_STEP_MARKS, "rewound"])):
        index = event.details.get("step_index")
        if index is None:
            continue
        if event.kind == "rewound":
            marks = {step: mark for step, mark in marks.items() if not precedes(index, step)}
        else:
            marks[index] = _STEP_MARKS[event.kind]
    if run.live and not view.past_last_step:
        marks[run.step] = "running" if run.status is WorkflowStatus.RUNNING else "waiting"
    elif run.status is WorkflowStatus.FAILED and not view.past_last_step:
        marks[run.step] = "failed"
    return marks


class Follower:
    """Gives each event and chunk of one run once, also if a read fails half-way and is tried again."""

    def __init__(self) -> None:
        self._last_event = 0
        self._chunks_given: dict[int, int] = {}
        self._closed: set[int] = set()

    def news(self, view: View) -> Iterator[WorkflowEvent | Chunk]:
        run_id, ledger = view.run.id, view.run.ledger
        streams = view.query(lambda db: following.streams(db, run_id))
        passes = sorted((number, step, last) for step, number, last in streams if number <= ledger.activation)
        for event in view.query(
            lambda db: following.events_between(db, run_id, self._last_event, ledger.events)
        ):
            # Chunks have no time, so those of a pass go before the first event about it.
            index = event.details.get("step_index")
            if found := next((one for one in passes if one[1] == index and one[0] not in self._closed), None):
                yield from self._chunks(view, *found)
                if event.kind == "step_completed":
                    self._closed.add(found[0])
            yield redacted.event(view.context.settings.redactor, history.public_event(view, event))
            self._last_event = event.number
        self._last_event = ledger.events
        for one in passes:
            yield from self._chunks(view, *one)

    def _chunks(self, view: View, activation: int, step: int, last: int) -> Iterator[Chunk]:
        read = partial(
            chunks.read, run_id=view.run.id, step=step, activation=activation, most=_CHUNKS_PER_READ
        )
        while (start := self._chunks_given.get(activation, 0)) <= last:
            found = view.query(partial(read, start=start))
            if not found:
                return  # purged meanwhile
            self._chunks_given[activation] = start + len(found)
            yield from (Chunk(view.definition.step_name(step), codec.decode(text)) for text in found)
