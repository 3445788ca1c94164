"""What streaming steps have yielded, in order within each visit.

A stream that is started again goes on with higher numbers, so that a reader's place stays valid.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from ..db.columns import Row
from ..db.dialects import in_batches, insert_if_absent
from ..tables.schema import chunks, runs

_NUMBERS_PER_START = 10**9
_c = chunks.c
_INSERT = insert_if_absent(chunks)


class Stream(NamedTuple):
    """The chunks of one visit to a step."""

    run_id: int
    step: int
    visit: int


def number_of(restarts: int, place: int) -> int:
    return restarts * _NUMBERS_PER_START + place


def parts_of(number: int) -> tuple[int, int]:
    """How often the chunk's stream had been started again, and the chunk's place in it."""
    return divmod(number, _NUMBERS_PER_START)


def delete(db: Connection, stream: Stream) -> None:
    db.execute(chunks.delete().filter_by(**stream._asdict()))


def append(db: Connection, stream: Stream, number: int, content: str, after_event: int) -> None:
    """Safe to repeat. ``after_event`` is the run's last event when the attempt began."""
    db.execute(_INSERT, dict(stream._asdict(), number=number, content=content, after_event=after_event))


def read(db: Connection, stream: Stream, start: int, most: int | None, lock: bool = False) -> Sequence[Row]:
    query = select(_c.number, _c.after_event, _c.content).filter_by(**stream._asdict())
    query = query.where(_c.number >= start).order_by(_c.number).limit(most)
    return db.execute(query.with_for_update() if lock else query).all()


def streams(db: Connection, run_ids: Collection[int]) -> dict[Stream, int]:
    """The number of each stream's last chunk, in the order of their visits."""
    key = (_c.run_id, _c.step, _c.visit)
    rows = db.execute(select(*key, func.max(_c.number)).where(_c.run_id.in_(run_ids)).group_by(*key))
    return {Stream(*row[:3]): row[3] for row in sorted(rows, key=lambda row: row.visit)}


def latest_visit(db: Connection, run_id: int, step: int) -> int:
    """Zero if the step has yielded nothing."""
    return db.scalar(select(func.max(_c.visit)).where(_c.run_id == run_id, _c.step == step)) or 0


def renumber(db: Connection, run_id: int, places: Mapping[int, int]) -> None:
    """A step that has no new place gets -1."""
    for stream in streams(db, [run_id]):
        db.execute(chunks.update().filter_by(**stream._asdict()).values(step=places.get(stream.step, -1)))


def marks(db: Connection, run_ids: Collection[int]) -> dict[int, tuple[int, ...]]:
    """For each run that exists, numbers that change whenever it has a new event or chunk."""
    found: dict[int, tuple[int, ...]] = {}
    for some in in_batches(run_ids):
        revisions = db.execute(select(runs.c.id, runs.c.revision).where(runs.c.id.in_(some)))
        found.update((run_id, (revision,)) for run_id, revision in revisions)
        for stream, last in streams(db, some).items():
            if stream.run_id in found:
                found[stream.run_id] += (last,)
    return found
