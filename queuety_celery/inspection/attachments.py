"""What a run keeps beside its state, a page at a time: its payload, artifacts, streams and unused signals."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..engine.view import View
from ..model import WorkflowStatus
from ..steps.signals import WaitForSignal
from ..store.db.columns import Row
from ..store.queries import artifacts, attachments, chunks, timeline
from ..store.queries.timeline import MILESTONES
from ..values import codec
from ..values.clock import to_datetime
from . import previews

_PAYLOADS = ("dispatched", "debounced", "forked")
_CHUNKS = 200
_STREAM_CHARACTERS = 4000


@dataclass(frozen=True)
class Payload:
    event_number: int
    is_inherited: bool
    """A fork has no payload, and begins with its source's state."""
    values: list[previews.Preview]
    key_count: int


@dataclass(frozen=True)
class ArtifactPreview:
    key: str
    kind: str
    step_name: str | None
    updated_at: datetime
    content: str | None
    """None if it is long, and was not asked for."""
    metadata: str | None


@dataclass(frozen=True)
class Stream:
    step_name: str | None
    """None if an upgrade has removed the step."""
    visit: int
    numbers: range
    text: str
    is_cut: bool
    """Whether ``text`` is only the end of those chunks."""


@dataclass(frozen=True)
class UnusedSignal:
    number: int
    name: str
    data: str | None
    """None if it is long."""
    received_at: datetime
    is_awaited: bool
    outlook: str


def payload(view: View, most_keys: int) -> Payload | None:
    """Of a debounced run, the one that it was last given."""
    page = partial(timeline.read, run_id=view.run.id, limit=1, brief=True)
    # The search ends where the run began to move.
    moved = view.query(partial(page, only=[*MILESTONES, "branch_completed"], after=1))
    found = view.query(partial(page, only=_PAYLOADS, before=moved[0].number + 1 if moved else None))
    if not found:
        return None
    entries = found[0].details["state"]
    some = previews.some(entries, 0, most_keys)
    values = previews.shown(some, previews.beginnings(view, [some]), view.context.settings.redactor)
    return Payload(found[0].number, found[0].kind == "forked", values, len(entries))


def artifact_previews(view: View, start: int, most: int, whole: str | None) -> list[ArtifactPreview]:
    """``whole`` is the key of one to give however long it is."""
    run_id, redactor = view.run.id, view.context.settings.redactor

    def preview(row: Row) -> ArtifactPreview:
        if row.name == whole:
            row = next(iter(view.query(lambda db: artifacts.read(db, run_id, whole))), row)
        content = metadata = None
        if row.body is not None and (row.name == whole or len(row.body) <= previews.WHOLE_BYTES):
            body = codec.decode(row.body)
            value = redactor.value(body["content"], row.name)
            content = value if isinstance(value, str) else previews.readable(value)
            metadata = previews.readable(redactor.value(body["metadata"])) if body["metadata"] else None
        updated_at = to_datetime(row.updated_at)
        return ArtifactPreview(
            row.name, row.kind, view.definition.title_of(row.step_name), updated_at, content, metadata
        )

    if not view.run.has_artifacts:
        return []
    return list(map(preview, view.query(lambda db: attachments.page_of_artifacts(db, run_id, start, most))))


def streams(view: View, most: int, before: dict[int, int]) -> list[Stream]:
    """The end of each step's last stream. ``before`` has, by visit, a chunk to stop at instead."""
    latest = view.query(lambda db: attachments.latest_streams(db, view.run.id, most))
    return [_stream(view, chunks.Stream(*one), before.get(one.visit) or None) for one in latest]


def _stream(view: View, stream: chunks.Stream, before: int | None) -> Stream:
    rows = view.query(lambda db: attachments.last_chunks(db, stream, None, 1 if before else _CHUNKS))
    if before and rows:
        below = chunks.number_of(chunks.parts_of(rows[0].number)[0], before)
        rows = view.query(lambda db: attachments.last_chunks(db, stream, below, _CHUNKS))
    end, texts, length = chunks.parts_of(rows[0].number)[1] + 1 if rows else 0, list[str](), 0
    for number, content in rows:
        if texts and (content is None or length > _STREAM_CHARACTERS):
            break
        # At most one long chunk is read.
        whole = [] if content else view.query(partial(chunks.read, stream=stream, start=number, most=1))
        texts.append(codec.decode(content or next((row.content for row in whole), '""')))
        length += len(texts[-1])
    text = "".join(reversed(texts))
    shown = text if before else text[-2 * _STREAM_CHARACTERS :]
    name = view.definition.title_of(view.definition.step_name(stream.step))
    return Stream(name, stream.visit, range(end - len(texts), end), shown, len(shown) < len(text))


def unused_signals(view: View, most: int, before: int | None) -> list[UnusedSignal]:
    """The newest first."""
    redactor = view.context.settings.redactor
    found = []
    rows = view.query(lambda db: attachments.unconsumed_signals(db, view.run.id, before, most))
    for number, name, data, received_at in rows:
        shown = data and previews.brief(redactor.encoded(data, name))
        found.append(
            UnusedSignal(number, name, shown, to_datetime(received_at), *_outlook(view, name, number))
        )
    return found


def _outlook(view: View, name: str, number: int) -> tuple[bool, str]:
    """Whether anything is yet to take the signal, and the same in words."""
    run, definition, wait = view.run, view.definition, view.run.visit.wait
    if not run.live and (run.status is not WorkflowStatus.FAILED or run.undo.has_begun):
        return False, "The run ended without it."
    if name in definition.signal_handlers:
        return True, "It waits for its handler."
    if wait and number in wait.matched.values():
        return True, f"Step “{view.step.title}” has accepted it."
    for answer in run.gates.answers:
        if answer.number == number:
            return True, f"It is kept for step “{answer.step}”."
    steps = [(index, definition.steps[index]) for index in definition.layout.order]
    takers = [index for index, step in steps if isinstance(step, WaitForSignal) and name in step.signals]
    is_refused = wait is not None and run.step in takers and wait.seen >= number
    for index in takers:
        if definition.layout.precedes(run.step, index) or (index == run.step and not is_refused):
            return True, f"It is kept for step “{definition.steps[index].title}”."
    if wait and is_refused:
        why = "has one of this name already" if name in wait.matched else "waits for other data"
        return False, f"Step “{view.step.title}” {why}."
    if takers:
        return (
            False,
            f"The run is past step “{definition.steps[takers[-1]].title}”, which waits for this name.",
        )
    return False, "No step waits for this name."
