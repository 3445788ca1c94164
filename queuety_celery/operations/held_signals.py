"""Signals that name their run by its idempotency key, and may come before it is dispatched.

A dispatch stores its run and then looks for held signals, while a sender commits its signal and then looks
for the run, so whichever comes second sees the other. A caller's transaction can do neither for sure, and for
that case the relay looks again.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..engine import advance
from ..engine.core import Engine
from ..engine.transaction import Change, Transaction
from ..errors import DatabaseUnavailable, InvalidTransition, WorkflowNotFound
from ..store.db import hash_keys
from ..store.db.columns import Row
from ..store.db.database import read_clock
from ..store.queries import held_signals, purged_keys, runs
from ..values.clock import SECOND, micros
from . import signalling
from .signalling import NewSignal

FIRST_LOOK = SECOND // 4


class RunKey(NamedTuple):
    workflow: str
    digest: bytes

    @classmethod
    def of(cls, workflow: str, key: str) -> "RunKey":
        return cls(workflow, runs.key_digest(key))


def purged(tx: Transaction, workflow: str, digests: Sequence[bytes]) -> dict[bytes, Row]:
    """What is kept of the purged runs that had these keys."""
    retention = micros(tx.context.settings.key_retention)
    find = partial(purged_keys.find, workflow=workflow, digests=digests, retention=retention)
    return tx.outside(find) if tx.outside else find(tx.db)


def deliver_to_new_runs(tx: Transaction, workflow: str, by_digest: Mapping[bytes, Change]) -> None:
    for digest in held_signals.keys_with_any(tx.db, workflow, list(by_digest), lock=not tx.borrowed):
        deliver(by_digest[digest], RunKey(workflow, digest), by_digest[digest].clock.reading)


def send(tx: Transaction, key: RunKey, new: NewSignal, hold_for: float | None) -> int | None:
    find = partial(runs.by_key, name=key.workflow, digest=key.digest)
    if run := find(tx.db) or (tx.outside and tx.outside(find)):
        return _send_to(tx, run, key, new)
    if hold_for is None:
        hash_keys.require_ours(hash_keys.oldest(tx.db))
        raise WorkflowNotFound(
            f"No run of {key.workflow!r} has this idempotency key. "
            "If the signal can come before the dispatch, pass hold_for=."
        )
    for row in purged(tx, key.workflow, [key.digest]).values():
        raise InvalidTransition(
            f"Cannot signal workflow {row.workflow_id}, which had this key: it has ended and was purged. "
            "Undo whatever this signal reports, or dispatch a new run with another key."
        )
    now = read_clock(tx.db).reading
    signal = {"name": new.name, "data": new.data, "signal_id": new.signal_id, "token": new.token}
    times = {"held_at": now, "expires_at": now + micros(hold_for), "check_at": now + FIRST_LOOK}
    held_signals.insert(tx.db, key_digest=key.digest, workflow=key.workflow, **signal, **times)
    return None


def look_again(engine: Engine, key: RunKey, new: NewSignal) -> int | None:
    """Once the held signal is committed. It does not wait long for a dispatch that stays uncommitted."""

    def look(tx: Transaction) -> int | None:
        run = runs.by_key(tx.db, key.workflow, key.digest, lock=True)
        return None if run is None else _send_to(tx, run, key, new)

    with suppress(DatabaseUnavailable):
        return engine.write_at_once(look)
    return None


def _send_to(tx: Transaction, run: Row, key: RunKey, new: NewSignal) -> int:
    change = tx.lock(run.id)
    delivered = deliver(change, key, run.created_at)
    signalling.send(change, new)
    if delivered:
        advance.proceed(change)
    return change.run.id


def deliver(change: Change, key: RunKey, dispatched_at: int) -> bool:
    """Give the run the signals that were held for its key. True if it got any."""
    run, delivered = change.run, False
    for row in held_signals.take(change.db, key.workflow, key.digest, lock=not change.tx.borrowed):
        if row.expires_at < dispatched_at:
            held_signals.put_back_expired(change.db, row)
        elif run.live or run.failed_not_undone:
            new = NewSignal(row.name, row.data, None, row.signal_id, row.token)
            delivered |= signalling.store(change, new)
        else:
            held_signals.put_back_expired(change.db, row)
            message = "Workflow %s ended before it could be given the held signal %s."
            change.log_error(None, message, run.id, change.privacy().name_for_log(row.name))
    return delivered
