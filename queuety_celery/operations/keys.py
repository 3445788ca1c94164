"""Idempotency keys: a repeat names the first run, even a purged one, and must have the same payload."""

from collections.abc import Mapping, Sequence
from functools import partial

from ..engine.launch import Launch
from ..engine.transaction import Change, Transaction
from ..errors import IdempotencyConflict
from ..store.db.database import read_clock
from ..store.queries import held_signals as held_signal_rows
from ..store.queries import runs
from ..values.clock import Clock
from . import held_signals


def create_run(tx: Transaction, new: Launch) -> tuple[int, Change | None]:
    """As ``Launch.create``, for a keyed dispatch. The run gets the signals that were held for it."""
    run_id, is_new = runs.insert_unless_key_taken(tx.db, new.row(None))
    if not is_new:
        require_same_payloads(tx, {run_id: new})
        return run_id, None
    key = held_signals.RunKey(new.definition.plan.name, new.key_digest)
    clock, any_held, was_purged = held_signal_rows.clock_and_any(tx.db, *key, lock=not tx.borrowed)
    if (was_purged or tx.borrowed) and (purged := take_back_if_purged(tx, {run_id: new})):
        return purged[new.key_digest], None
    change = new.begin(tx, run_id, clock)
    if any_held:
        held_signals.deliver(change, key, clock.reading)
    return run_id, change


def clock_for(tx: Transaction, launches: Sequence[Launch]) -> Clock:
    """The time for many dispatches. If any has a key, that query also checks that keys can be compared."""
    for new in launches:
        if new.idempotency_key:
            return held_signal_rows.clock_and_any(
                tx.db, new.definition.plan.name, new.key_digest, lock=False
            )[0]
    return read_clock(tx.db)


def first_run(tx: Transaction, new: Launch) -> int | None:
    """The run that this dispatch repeats, if any, for a dispatch that will store none."""
    find = partial(runs.by_key, name=new.definition.plan.name, digest=new.key_digest)
    if row := find(tx.db) or (tx.outside and tx.outside(find)):
        require_same_payloads(tx, {row.id: new})
        return int(row.id)
    return _purged(tx, [new]).get(new.key_digest)


def require_same_payloads(tx: Transaction, repeats: Mapping[int, Launch]) -> None:
    """``repeats`` is by the id of the run that has the key."""
    strict = [run_id for run_id, new in repeats.items() if new.payload_digest and not new.takes_any_payload]
    found = tx.outside(partial(runs.payload_digests, run_ids=strict)) if tx.outside and strict else {}
    found |= runs.payload_digests(tx.db, [run_id for run_id in strict if run_id not in found])
    for run_id, digest in found.items():
        require_same_payload(repeats[run_id], run_id, digest)


def require_same_payload(new: Launch, run_id: int, digest: str | None) -> None:
    """A run of an earlier release has no digest, and takes any payload."""
    if digest not in (None, new.payload_digest) and not new.takes_any_payload:
        raise IdempotencyConflict(
            f"Workflow {run_id} was dispatched with the idempotency key {new.idempotency_key!r:.200} and "
            "another payload, so nothing was started. Give new work a key of its own, or pass "
            "any_payload=True if the difference does not matter.",
            run_id,
        )


def take_back_if_purged(tx: Transaction, stored: Mapping[int, Launch]) -> dict[bytes, int]:
    """Delete those of the rows just stored whose keys purged runs had, and return those runs' ids by key.

    Asking before would miss a purge that commits in between, which storing the row waits for.
    """
    found = _purged(tx, [new for new in stored.values() if new.idempotency_key])
    if found:
        runs.delete(tx.db, [run_id for run_id, new in stored.items() if new.key_digest in found])
    return found


def _purged(tx: Transaction, launches: Sequence[Launch]) -> dict[bytes, int]:
    by_key = {new.key_digest: new for new in launches}
    found = held_signals.purged(tx, launches[0].definition.plan.name, list(by_key)) if launches else {}
    for digest, row in found.items():
        require_same_payload(by_key[digest], row.workflow_id, row.payload_digest)
    return {digest: row.workflow_id for digest, row in found.items()}
