"""A dispatch: it makes a run, unless its key, its debounce or a full limit names one that exists."""

from collections.abc import Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from ...definition import Debounce, Definition
from ...errors import DefinitionError
from ...handlers.registry import Registry
from ...store.db.database import read_clock
from ...store.queries import allowances, debounces, limits, runs
from ...store.tables.job_details import JobKind
from ...values.clock import micros
from ...values.state import State
from ..flow import advance, launch, starting
from ..limits.locked import LockedAllowances
from ..transaction import needs
from ..transaction.change import Change, Transaction
from . import held_signals

_RUNS_AT_ONCE = 500


def dispatch(tx: Transaction, new: launch.Launch, debounce: Debounce | None = None) -> int:
    if debounce:
        digest = needs.digest(new.definition.plan.name, debounce.key)
        if pending := _lock_if_pending(tx, debounces.lock(tx.db, digest)):
            _postpone(pending, new, debounce)
            return pending.run.id
    if "skip" in new.definition.when_full and (holder := _holder_if_full(tx, new)):
        if debounce:
            debounces.set_latest(tx.db, digest, holder)  # so that the row is purged with a run
        return _already_stored(tx, new) or holder
    if new.idempotency_key is None:
        run_id, change = launch.create(tx, new, read_clock(tx.db))
    else:
        run_id, change = held_signals.create_run(tx, new, new.idempotency_key)
    if change is None:
        return run_id
    ledger = change.run.ledger
    if debounce or "replace" in new.definition.when_full:
        ledger.last_dispatch_at = change.now
    if debounce:
        debounces.set_latest(tx.db, digest, run_id)
        ledger.format, ledger.first_dispatch_at = max(ledger.format, 2), change.now
        ledger.starts_at = _start_time(change, debounce)
    if change.waits_to_start:
        _request_start(change)
    advance.proceed(change)
    return run_id


def dispatch_all(tx: Transaction, launches: Sequence[launch.Launch]) -> list[int]:
    """Of one definition. A key that comes twice names the run of its first payload."""
    digests = [new.key_digest for new in launches]
    firsts: dict[bytes, launch.Launch] = {}
    for digest, new in zip(digests, launches, strict=True):
        firsts.setdefault(digest, new)
    ids, order, clock = {}, list(firsts), read_clock(tx.db)
    for start in range(0, len(order), _RUNS_AT_ONCE):
        some = order[start : start + _RUNS_AT_ONCE]
        created = launch.create_all(tx, [firsts[digest] for digest in some], clock)
        ids.update({digest: run_id for digest, (run_id, _) in zip(some, created, strict=True)})
        changes = {digest: change for digest, (_, change) in zip(some, created, strict=True) if change}
        if keyed := {
            digest: changes[digest] for digest in changes if firsts[digest].idempotency_key is not None
        }:
            held_signals.deliver_to_new_runs(tx, launches[0].definition.plan.name, keyed)
        for change in changes.values():
            if change.waits_to_start:
                _request_start(change)
            advance.proceed(change)
        tx.save(changes.values())  # now, or the server may find the transaction idle for too long
        _forget_finished_with(tx, changes.values())
    return [ids[digest] for digest in digests]


def _forget_finished_with(tx: Transaction, saved: Iterable[Change]) -> None:
    """So that memory does not grow with the number of runs."""
    for run in (change.run for change in saved):
        if run.live and not (run.ledger.has_tickets or run.visit.leaving or run.id in tx.to_proceed):
            del tx.changes[run.id]


def _lock_if_pending(tx: Transaction, run_id: int | None) -> Change | None:
    """A caller must not hold up a run that has started."""
    if run_id is None:
        return None
    stored = tx.outside(partial(runs.ledgers, run_ids=[run_id])).get(run_id) if tx.outside else None
    change = None if stored and stored.starts_at is None else tx.try_lock(run_id)
    return change if change and change.run.live and (change.run.ledger.starts_at or 0) > change.now else None


def _request_start(change: Change) -> None:
    starting.request(change, replaces="replace" in change.definition.when_full)


def _start_time(change: Change, debounce: Debounce) -> int:
    quiet_at, first = change.now + micros(debounce.seconds), change.run.ledger.first_dispatch_at or 0
    return quiet_at if debounce.at_most is None else min(quiet_at, first + micros(debounce.at_most))


def _postpone(change: Change, new: launch.Launch, debounce: Debounce) -> None:
    """The run's timer finds that its time has moved, so only an earlier start needs a new one."""
    run, ledger = change.run, change.run.ledger
    run.entries, ledger.last_dispatch_at = change.pack(new.entries), change.now
    run.headers = new.headers
    if change.definition.plan.prune_after:
        ledger.payload_keys = list(run.entries)
    change.record("debounced", step_index=None, step_name=None, state=run.entries)
    before, ledger.starts_at = ledger.starts_at or 0, _start_time(change, debounce)
    if ledger.starts_at < before:
        change.drop_jobs([JobKind.START], by_key=change.tx.borrowed)
        _request_start(change)


def _holder_if_full(tx: Transaction, new: launch.Launch) -> int | None:
    """The allowances stay locked, so that two dispatches cannot both find room."""
    definition = new.definition
    wanted = needs.of_state(tx.context, definition.limits, State(new.entries, str))
    if not isinstance(wanted, list):
        return None  # the run fails, and says why
    deciding_need = needs.named(wanted, definition.when_full["skip"])
    if tx.outside and (holder := tx.outside(partial(_committed_holder_if_full, tx, deciding_need))):
        return holder  # without a lock, which the holder needs in order to end
    locked = LockedAllowances.of(tx)
    locked.lock(wanted, {})
    deciding = locked[deciding_need.allowance]
    if locked.has_free_slot(deciding):
        tx.slots.has_room_for_run = all(
            not one.waiting and locked.has_room(one) for one in (locked[need.allowance] for need in wanted)
        )
        return None
    read = partial(starting.holders, allowance=deciding.id)
    if tx.outside is None:
        return min(read(tx.db), default=None)
    # A caller's snapshot shows its own runs, but also those that have ended since.
    own = set(read(tx.db))
    own -= tx.outside(partial(runs.statuses, run_ids=list(own))).keys()
    return min([*tx.outside(read), *own], default=None)


def _committed_holder_if_full(tx: Transaction, need: needs.Need, db: Connection) -> int | None:
    name = need.limit.name
    stored, allowance = limits.read(db, name), allowances.read(db, need.allowance, name)
    if stored is None or allowance is None:
        return None
    if stored.with_code(tx.context.registry.limits).has_free_slot(allowance.running):
        return None
    return min(starting.holders(db, need.allowance), default=None)


def _already_stored(tx: Transaction, new: launch.Launch) -> int | None:
    find = partial(runs.by_key, name=new.definition.plan.name, digest=new.key_digest)
    row = find(tx.db) or (tx.outside and tx.outside(find))
    return int(row.id) if row else None


def refuse_nested_limits(
    definition: Definition, registry: Registry, held: frozenset[str] = frozenset()
) -> None:
    """Where a limit has ``per``, only the state can tell whether a child or leg needs the same allowance."""
    own = {limit.name for limit in definition.limits}
    handlers = filter(None, map(registry.get, definition.own_handlers))
    of_handlers = {limit.name for handler in handlers for limit in handler.limits}
    if both := (own & held) | (of_handlers & (own | held)):
        raise DefinitionError(f"In workflow {definition.plan.name!r}, {needs.describe_nesting(min(both))}")
    held |= {limit.name for limit in definition.limits if limit.per is None}
    for inner, is_awaited in definition.nested():
        refuse_nested_limits(inner, registry, held if is_awaited else frozenset())
