"""Signals that name their run by its idempotency key, and may come before it is dispatched.

A dispatch stores its run and then looks for held signals, while a sender commits its signal and then looks
for the run, so whichever comes second sees the other. A caller's transaction can do neither for sure, and for
that case the relay looks again.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ... import log_context
from ...errors import DatabaseBusy, DatabaseUnavailable, WorkflowNotFound
from ...store.db.database import read_clock
from ...store.queries import held_signals, runs
from ...store.tables.records import Row
from ...values.clock import SECOND, Clock, micros
from ...values.formats import Damaged, Unreadable
from ..core import Engine
from ..flow import advance, launch
from ..transaction.change import Change, Transaction
from ..worker.faults import report_error
from . import signalling
from .signalling import NewSignal

log = log_context.get_logger(__name__)

_FIRST_LOOK = SECOND // 4
_MOST_AT_ONCE = 100


@dataclass(frozen=True)
class RunKey:
    workflow: str
    digest: bytes

    @classmethod
    def of(cls, workflow: str, key: str) -> "RunKey":
        return cls(workflow, runs.key_digest(key))


def create_run(tx: Transaction, new: launch.Launch, key: str) -> tuple[int, Change | None]:
    """As ``launch.create``, and the run gets the signals that were held for it."""
    run_key, any_held = RunKey.of(new.definition.plan.name, key), False

    def clock() -> Clock:
        nonlocal any_held
        found, any_held = held_signals.clock_and_any(
            tx.db, run_key.workflow, run_key.digest, lock=not tx.borrowed
        )
        return found

    run_id, change = launch.create(tx, new, clock)
    if change is not None and any_held:
        _deliver(change, run_key, change.clock.reading)
    return run_id, change


def deliver_to_new_runs(tx: Transaction, workflow: str, by_digest: Mapping[bytes, Change]) -> None:
    for digest in held_signals.keys_with_any(tx.db, workflow, list(by_digest), lock=not tx.borrowed):
        _deliver(by_digest[digest], RunKey(workflow, digest), by_digest[digest].clock.reading)


def send(tx: Transaction, key: RunKey, new: NewSignal, hold_for: float | None) -> int | None:
    find = partial(runs.by_key, name=key.workflow, digest=key.digest)
    if run := find(tx.db) or (tx.outside and tx.outside(find)):
        return _send_to(tx, run, key, new)
    if hold_for is None:
        raise WorkflowNotFound(
            f"No run of {key.workflow!r} has this idempotency key. "
            "If the signal can come before the dispatch, pass hold_for=."
        )
    now = read_clock(tx.db).reading
    held_signals.insert(
        tx.db,
        key_digest=key.digest,
        workflow=key.workflow,
        name=new.name,
        data=new.data,
        signal_id=new.signal_id,
        token=new.token,
        held_at=now,
        expires_at=now + micros(hold_for),
        check_at=now + _FIRST_LOOK,
    )
    return None


def look_again(engine: Engine, key: RunKey, new: NewSignal) -> int | None:
    """Once the held signal is committed. It does not wait long for a dispatch that stays uncommitted."""

    def look(tx: Transaction) -> int | None:
        run = runs.by_key(tx.db, key.workflow, key.digest, lock=True)
        return None if run is None else _send_to(tx, run, key, new)

    with suppress(DatabaseUnavailable):
        return engine.write(look, transact=partial(engine.database.transact, patience=0))
    return None


def _send_to(tx: Transaction, run: Row, key: RunKey, new: NewSignal) -> int:
    change = tx.lock(run.id)
    delivered = _deliver(change, key, run.created_at)
    signalling.send(change, new)
    if delivered:
        advance.proceed(change)
    return change.run.id


def _deliver(change: Change, key: RunKey, dispatched_at: int) -> bool:
    run, delivered = change.run, False
    for row in held_signals.take(change.db, key.workflow, key.digest, lock=not change.tx.borrowed):
        if row.expires_at < dispatched_at:
            continue
        if run.live or run.failed_not_undone:
            delivered |= signalling.store(
                change, NewSignal(row.name, row.data, None, row.signal_id, row.token)
            )
        else:
            change.log_error(
                None, "Workflow %s ended before it could be given the held signal %r.", run.id, row.name
            )
    return delivered


def sweep(engine: Engine, now: int) -> None:
    """Deliver what a dispatch could not see, and drop what has expired."""
    for row in engine.database.run(lambda db: held_signals.due(db, now, _MOST_AT_ONCE)):
        with suppress(DatabaseBusy):
            engine.write(
                partial(_sweep_one, row, now), transact=partial(engine.database.transact, patience=0)
            )


def _sweep_one(row: Row, now: int, tx: Transaction) -> None:
    if not held_signals.lock_if_free(tx.db, row.id):
        return
    tx.waits_for_runs = False
    key = RunKey(row.workflow, row.key_digest)
    run = runs.by_key(tx.db, key.workflow, key.digest)
    try:
        change = run and tx.try_lock(run.id)
    except (Damaged, Unreadable) as error:
        report_error(f"deliver the held signal {row.name!r}", run.id, error)
        held_signals.check_again(tx.db, row.id, now + 60 * SECOND)
        return
    if change:
        if _deliver(change, key, run.created_at):
            advance.proceed(change)
    elif now >= row.expires_at:
        held_signals.delete(tx.db, row.id)
        message = "The signal %r was dropped: no run of %r with its key was dispatched while it was held."
        tx.after_commit.append(partial(log.warning, message, row.name, row.workflow))
    else:
        held_signals.check_again(
            tx.db, row.id, min(now + max((now - row.held_at) // 2, _FIRST_LOOK), row.expires_at)
        )
