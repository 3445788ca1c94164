"""Finding the long values that a run's rows refer to."""

import re

from sqlalchemy import Connection, select

from ..tables.schema import branches, events, runs, snapshots

_DIGEST = re.compile(r"\b[0-9a-f]{64}\b")


def found_in(documents: object) -> set[str]:
    """Whatever looks like a reference to a long value. Taking other text for one only keeps a row longer."""
    return set(_DIGEST.findall(repr(documents)))


def of_run(db: Connection, run_id: int) -> set[str]:
    found = found_in(tuple(db.execute(select(runs.c.state, runs.c.details).where(runs.c.id == run_id)).one()))
    for column in (events.c.details, snapshots.c.state, branches.c.output):
        found.update(*map(found_in, db.scalars(select(column).where(column.table.c.run_id == run_id))))
    return found
