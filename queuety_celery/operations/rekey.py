"""Putting every stored value under the first encryption key, while workers go on."""

import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from sqlalchemy import Table

from ..errors import DatabaseBusy, SetupError
from ..store.db.database import Database
from ..store.db.encryption import Keys
from ..store.queries import rekeying

_MOST_PASSES = 10
_PAUSE_SECONDS = 0.2


class Progress(NamedTuple):
    table: str
    rewritten: int
    """Rows, since the last report."""


def rekey(database: Database) -> Iterator[Progress]:
    """It ends once a pass has found nothing to do. What is done needs no record, since each row shows it."""
    if database.keys is None:
        raise SetupError("There is no key to encrypt under. Set queuety_encryption_keys first.")
    for number in range(_MOST_PASSES):
        time.sleep(number * _PAUSE_SECONDS)
        stale = []
        for table in rekeying.TABLES:
            for rewritten, found in _one_pass(database, table, database.keys):
                stale += [table.name] * bool(found)
                yield Progress(table.name, rewritten)
        if not stale:
            return
    raise DatabaseBusy(
        f"Some rows of {stale[0]} are still not under the first key. Either another process has other "
        "queuety_encryption_keys, or a transaction keeps them locked. Mend that, and run rekey again."
    )


def _one_pass(database: Database, table: Table, ours: Keys) -> Iterator[tuple[int, int]]:
    after = None
    while True:
        after, groups = database.run(partial(rekeying.page, table=table, after=after, keys=ours))
        if after is None:
            return
        counts = [database.transact(partial(rekeying.rewrite, table=table, keys=keys)) for keys in groups]
        yield sum(counts), len(groups)
