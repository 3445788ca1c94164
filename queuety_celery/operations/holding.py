"""Keeping many runs from starting work while they are cancelled one by one.

Each cancel would otherwise hand its slot to the next. The jobs are only made due later, so if the process
dies, they go on by themselves.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from ..engine.core import Engine
from ..errors import DatabaseUnavailable
from ..store.db.columns import Row
from ..store.db.database import read_clock
from ..store.db.dialects import in_batches
from ..store.queries import jobs, links
from ..values.clock import micros

_LEAST_SECONDS, _SECONDS_PER_RUN = 60, 0.1


@contextmanager
def held_back(engine: Engine, run_ids: Sequence[int]) -> Iterator[None]:
    database, held = engine.database, list[Row]()
    until = database.run(read_clock).reading + micros(_LEAST_SECONDS + _SECONDS_PER_RUN * len(run_ids))

    def hold(ids: Iterable[int]) -> None:
        for some in in_batches(ids):
            held.extend(database.transact(partial(jobs.hold_back, run_ids=some, until=until)))

    try:
        hold(run_ids)
        hold(database.run(lambda db: [one.id for one in links.descendants(db, run_ids) if one.is_live]))
        yield
    finally:
        with suppress(DatabaseUnavailable):
            for some in in_batches(held):
                database.transact(partial(jobs.let_go, held=some, until=until))
