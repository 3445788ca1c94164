"""The relay's duty of starting the ticks that are due."""

from collections.abc import Sequence
from functools import partial

from .. import log_context
from ..engine.core import Engine
from ..engine.transaction import Transaction
from ..errors import DatabaseBusy, DatabaseUnavailable, QueuetyError, describe
from ..operations import ticks
from ..store.queries import schedules
from ..values.clock import SECOND

log = log_context.get_logger(__name__)

MOST_AT_ONCE = ticks.MOST_AT_ONCE


def start(engine: Engine, now: int, pause: int = 10 * SECOND) -> int:
    """How many schedules it has seen to. A schedule that cannot start is left alone for ``pause``."""
    due = partial(schedules.due, now=now, most=MOST_AT_ONCE)
    try:
        return engine.write_at_once(lambda tx: _start(due(tx.db, lock=True), tx))
    except Exception as error:
        if type(error) is DatabaseUnavailable:
            raise
    for schedule_id in engine.database.run(due):  # one at a time, so that the one to blame holds up no other
        try:
            engine.write_at_once(partial(_start, [schedule_id]))
        except Exception as error:
            if type(error) is DatabaseUnavailable:
                raise
            if not isinstance(error, DatabaseBusy):
                message = "The schedule with the id %s cannot start its tick, and will try again. %s"
                log.error(message, schedule_id, describe(error), exc_info=not isinstance(error, QueuetyError))
            until = now + (SECOND // 2 if isinstance(error, DatabaseBusy) else pause)
            engine.database.transact(
                partial(schedules.postpone, schedule_id=schedule_id, until=until), patience=0
            )
    return 1


def _start(ids: Sequence[int], tx: Transaction) -> int:
    if locked := schedules.lock(tx.db, ids, wait=False):
        ticks.Ticks(tx).start_due(locked)
    return len(locked)
