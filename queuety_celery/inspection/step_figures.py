"""Which steps fail most, and which are slowest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from ..definition import Definition
from ..engine.core import Engine
from ..errors import WorkflowNotFound
from ..model import FailureCount, StepTime
from ..store.db.dialects import in_batches
from ..store.queries import activity, definitions
from ..store.queries import failures as failed_attempts
from ..values.clock import to_datetime
from ..values.formats import Damaged, Unreadable

_EVENTS_FOR_EACH_SAMPLED_RUN = 15


def definition_of(engine: Engine, digest: str) -> Definition | None:
    """None if it has been purged, or cannot be read here."""
    context = engine.context
    with suppress(WorkflowNotFound, Damaged, Unreadable):
        read = partial(definitions.read, digest=digest, afresh=None)
        return context.definitions.get(digest) or context.definition(digest, engine.database.run(read))
    return None


def failures(engine: Engine, since: int, name: str | None, most: int | None = None) -> list[FailureCount]:
    rows = engine.database.run(lambda db: failed_attempts.tally(db, since, name, most))
    return [
        FailureCount(workflow, step, error, attempts, runs, to_datetime(last_at))
        for workflow, step, error, attempts, runs, last_at in rows
    ]


def times(engine: Engine, since: int, name: str | None, sample: int | None = None) -> list[StepTime]:
    """The slowest first. With ``sample``, it reads only that many runs of each status."""
    found = engine.database.run(lambda db: activity.runs_active_since(db, since, name, sample))
    runs, most = {row.id: row for row in found}, sample and sample * _EVENTS_FOR_EACH_SAMPLED_RUN
    known = {digest: definition_of(engine, digest) for digest in {row.definition_hash for row in found}}

    def read(run_ids: list[int], db: Connection) -> list[tuple[int, str, float]]:
        timed = (row for row in activity.successes(db, run_ids, since, most) if "duration" in row.details)
        return [(run_id, details["step_name"], details["duration"]) for run_id, details in timed]

    seconds = defaultdict(list)
    for some in in_batches(runs):
        for run_id, step, duration in engine.database.run(partial(read, some)):
            definition = known[runs[run_id].definition_hash]
            seconds[runs[run_id].name, (definition and definition.title_of(step)) or step].append(duration)
    rows = (StepTime(*key, len(some), *_percentiles(sorted(some))) for key, some in seconds.items())
    return sorted(rows, key=lambda row: (-row.p95, row.workflow, row.step))


def _percentiles(ordered: Sequence[float]) -> tuple[float, float]:
    median, high = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 95))
    return median, high
