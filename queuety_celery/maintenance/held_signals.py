"""Delivering the held signals that a dispatch could not see, and marking those that have expired."""

from contextlib import suppress
from functools import partial

from .. import log_context
from ..engine import advance
from ..engine.core import Engine
from ..engine.transaction import Transaction
from ..errors import DatabaseBusy
from ..operations.held_signals import FIRST_LOOK, RunKey, deliver
from ..privacy import Privacy
from ..store.db.columns import Row
from ..store.queries import held_signals, runs
from ..values.clock import SECOND
from ..values.formats import Damaged, Unreadable
from ..worker.faults import report_error

log = log_context.get_logger(__name__)

_MOST_AT_ONCE = 100


def sweep(engine: Engine, now: int) -> None:
    for row in engine.database.run(lambda db: held_signals.due(db, now, _MOST_AT_ONCE)):
        with suppress(DatabaseBusy):
            engine.write_at_once(partial(_sweep_one, row, now))


def _sweep_one(row: Row, now: int, tx: Transaction) -> None:
    if not held_signals.lock_if_free(tx.db, row.id):
        return
    tx.waits_for_runs = False
    key = RunKey(row.workflow, row.key_digest)
    name = Privacy(tx.context.settings).name_for_log(row.name)
    run = runs.by_key(tx.db, key.workflow, key.digest)
    try:
        change = run and tx.try_lock(run.id)
    except (Damaged, Unreadable) as error:
        report_error(f"deliver the held signal {name}", run.id, error)
        held_signals.check_again(tx.db, row.id, now + 60 * SECOND)
        return
    if change:
        if deliver(change, key, run.created_at):
            advance.proceed(change)
    elif now >= row.expires_at:
        held_signals.expire(tx.db, row.id)
        message = "The signal %s has expired: no run of %r with its key was dispatched while it was held."
        tx.after_commit.append(partial(log.warning, message, name, row.workflow))
    else:
        pause = max((now - row.held_at) // 2, FIRST_LOOK)
        held_signals.check_again(tx.db, row.id, min(now + pause, row.expires_at))
