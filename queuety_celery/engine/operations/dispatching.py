"""A dispatch: it makes a run, unless its key, its debounce or a full limit names one that exists."""

from functools import partial

from ...definition import Debounce, Definition
from ...errors import DefinitionError
from ...handlers.registry import Registry
from ...store.db.database import read_clock
from ...store.queries import debounces, runs
from ...store.tables.job_details import JobKind
from ...values.clock import micros
from ...values.state import State
from ..flow import advance, launch, starting
from ..limits.locked import LockedAllowances
from ..transaction import needs
from ..transaction.change import Change, Transaction
from . import held_signals


def dispatch(tx: Transaction, new: launch.Launch, debounce: Debounce | None = None) -> int:
    if debounce:
        digest = needs.digest(new.definition.plan.name, debounce.key)
        latest = debounces.lock(tx.db, digest)
        pending = tx.try_lock(latest) if latest else None
        if pending and pending.run.live and (pending.run.ledger.starts_at or 0) > pending.now:
            _postpone(pending, new, debounce)
            return pending.run.id
    if "skip" in new.definition.when_full and (holder := _holder_if_full(tx, new)):
        return _already_stored(tx, new) or holder
    if new.idempotency_key is None:
        run_id, change = launch.create(tx, new, read_clock(tx.db))
    else:
        run_id, change = held_signals.create_run(tx, new, new.idempotency_key)
    if change is None:
        return run_id
    if debounce:
        debounces.set_latest(tx.db, digest, run_id)
        ledger = change.run.ledger
        ledger.format, ledger.first_dispatch_at = max(ledger.format, 2), change.now
        ledger.starts_at = _start_time(change, debounce)
    if change.waits_to_start:
        _request_start(change)
    advance.proceed(change)
    return run_id


def _request_start(change: Change) -> None:
    starting.request(change, replaces="replace" in change.definition.when_full)


def _start_time(change: Change, debounce: Debounce) -> int:
    quiet_at, first = change.now + micros(debounce.seconds), change.run.ledger.first_dispatch_at or 0
    return quiet_at if debounce.at_most is None else min(quiet_at, first + micros(debounce.at_most))


def _postpone(change: Change, new: launch.Launch, debounce: Debounce) -> None:
    """The run's timer finds that its time has moved, so only an earlier start needs a new one."""
    run, ledger = change.run, change.run.ledger
    run.entries = change.pack(new.entries)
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
    wanted = needs.of_state(definition.limits, State(new.entries, str))
    if not isinstance(wanted, list):
        return None  # the run fails, and says why
    locked = LockedAllowances.of(tx)
    locked.lock(wanted, {})
    allowances = {need.limit.name: locked[need.allowance] for need in wanted}
    deciding = allowances[definition.when_full["skip"]]
    if locked.has_free_slot(deciding):
        tx.slots.has_room_for_run = all(
            not one.waiting and locked.has_room(one) for one in allowances.values()
        )
        return None
    read = partial(starting.holders, allowance=deciding.id)
    if tx.outside is None:
        return min(read(tx.db), default=None)
    # A caller's snapshot shows its own runs, but also those that have ended since.
    own = set(read(tx.db))
    own -= tx.outside(partial(runs.statuses, run_ids=list(own))).keys()
    return min([*tx.outside(read), *own], default=None)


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
