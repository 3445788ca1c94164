"""A dispatch: it makes a run, unless its key, its debounce or a full limit names one that exists."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from ..definition import Debounce
from ..engine import adopting, advance, deadline, limits, queueing, starting
from ..engine.launch import Launch
from ..engine.transaction import Change, Transaction
from ..store.db.database import read_clock
from ..store.queries import debounces, runs
from ..store.tables.job import DeadlineJob, SkipJob, StartJob
from ..values import codec
from ..values.clock import micros
from ..values.formats import Damaged, Unreadable
from ..values.state import State
from . import held_signals, keys

_RUNS_AT_ONCE = 500


def dispatch(tx: Transaction, new: Launch, debounce: Debounce | None = None) -> int:
    if debounce:
        digest = codec.digest(new.definition.plan.name, debounce.key)
        if pending := _lock_if_pending(tx, debounces.lock(tx.db, digest)):
            _postpone(pending, new, debounce)
            return pending.run.id
    if "skip" in new.definition.when_full and (
        holder := limits.holder_if_full(tx, new.definition, State(new.entries, new.long_texts.__getitem__))
    ):
        if debounce:
            debounces.set_latest(tx.db, digest, holder)  # so that the row is purged with a run
        return _give_way(tx, new, holder)
    if new.idempotency_key is None:
        run_id, change = new.create(tx, read_clock(tx.db))
    else:
        run_id, change = keys.create_run(tx, new)
    if change is None:
        return run_id
    start = change.run.start
    if debounce or "replace" in new.definition.when_full:
        start.last_dispatch_at = change.now
    if debounce:
        debounces.set_latest(tx.db, digest, run_id)
        start.first_dispatch_at = change.now
        start.at = _start_time(change, debounce)
    if change.waits_to_start:
        _request_start(change)
    advance.proceed(change)
    return run_id


def dispatch_all(tx: Transaction, launches: Sequence[Launch]) -> list[int]:
    """Of one definition. A key that comes twice names one run."""
    digests = [new.key_digest for new in launches]
    firsts: dict[bytes, Launch] = {}
    for digest, new in zip(digests, launches, strict=True):
        firsts.setdefault(digest, new)
    ids, order, clock = {}, list(firsts), keys.clock_for(tx, launches)
    for start in range(0, len(order), _RUNS_AT_ONCE):
        some = order[start : start + _RUNS_AT_ONCE]
        rows = [firsts[one].row(clock) for one in some]
        stored = dict(zip(some, runs.insert_those_not_taken(tx.db, rows), strict=True))
        ids.update({digest: run_id for digest, (run_id, _) in stored.items()})
        keys.require_same_payloads(
            tx, {run_id: firsts[one] for one, (run_id, is_new) in stored.items() if not is_new}
        )
        fresh = {run_id: firsts[digest] for digest, (run_id, is_new) in stored.items() if is_new}
        ids.update(purged := keys.take_back_if_purged(tx, fresh))
        changes = {
            new.key_digest: new.begin(tx, run_id, clock)
            for run_id, new in fresh.items()
            if new.key_digest not in purged
        }
        if keyed := {digest: changes[digest] for digest in changes if firsts[digest].idempotency_key}:
            held_signals.deliver_to_new_runs(tx, launches[0].definition.plan.name, keyed)
        for change in changes.values():
            if change.waits_to_start:
                _request_start(change)
            advance.proceed(change)
        tx.save(changes.values())  # now, or the server may find the transaction idle for too long
        _forget_saved(tx, changes.values())
    for new in launches:
        keys.require_same_payload(new, ids[new.key_digest], firsts[new.key_digest].payload_digest)
    return [ids[digest] for digest in digests]


def _forget_saved(tx: Transaction, saved: Iterable[Change]) -> None:
    """Drop the runs that need no more work, so that memory does not grow with their number."""
    for run in (change.run for change in saved):
        if run.live and not (run.slots.has_tickets or run.visit.exit or run.id in tx.to_proceed):
            del tx.changes[run.id]


def _lock_if_pending(tx: Transaction, run_id: int | None) -> Change | None:
    """A caller must not hold up a run that has started."""
    if run_id is None:
        return None
    stored = tx.outside(partial(runs.without_state, run_ids=[run_id])).get(run_id) if tx.outside else None
    change = None if stored and stored.start.at is None else tx.try_lock(run_id)
    return change if change and change.run.live and (change.run.start.at or 0) > change.now else None


def _request_start(change: Change) -> None:
    starting.request(change, replaces="replace" in change.definition.when_full)


def _start_time(change: Change, debounce: Debounce) -> int:
    quiet_at, first = change.now + micros(debounce.seconds), change.run.start.first_dispatch_at or 0
    return quiet_at if debounce.at_most is None else min(quiet_at, first + micros(debounce.at_most))


def _postpone(change: Change, new: Launch, debounce: Debounce) -> None:
    """Give a debounced run the new payload and definition, and move its start and its deadline."""
    run, start = change.run, change.run.start
    run.entries, run.headers, start.last_dispatch_at = dict(new.entries), new.headers, change.now
    change.unsaved_texts.update(new.long_texts)
    if is_changed := new.definition.hash != change.definition.hash:
        adopting.adopt(change, new.definition, 0)
    run.queue, run.routes, run.replaceable = new.queue, new.routes, list(new.replaceable)
    run.usage.payload_keys = list(run.entries) if change.definition.plan.prune_after else []
    change.record(
        "debounced", step_index=None, step_name=None, state=run.entries, replaceable=run.replaceable or None
    )
    if run.deadline_at:
        run.deadline_at = None
        queueing.drop(change, DeadlineJob)
    deadline.start(change)
    before, start.at = start.at or 0, _start_time(change, debounce)
    if is_changed or start.at < before:  # a timer that comes too early finds the new time by itself
        queueing.drop(change, StartJob)
        _request_start(change)


def _give_way(tx: Transaction, new: Launch, holder: int) -> int:
    """Under ``when_full="skip"``. The holder's timeline tells of the dispatch."""
    if first := new.idempotency_key and keys.first_run(tx, new):
        return first
    # Its worker locks the run before the allowance that this holds, so this must not wait for it.
    if not tx.borrowed and (holder in tx.changes or runs.lock_unread(tx.db, holder, wait=False)):
        with suppress(Damaged, Unreadable):
            starting.record_skip(tx.lock(holder), new.idempotency_key)
        return holder
    plan = new.definition.plan
    job = SkipJob(run_id=holder, label=f"{plan.name}.skip", key=new.idempotency_key, headers=new.headers)
    queueing.add_without_lock(tx, job.changed(queue=plan.queue or new.queue, priority=plan.priority))
    return holder
