"""What users and operators do to a schedule."""

from collections.abc import Collection
from functools import partial
from itertools import islice, takewhile

import msgspec

from .. import log_context
from ..definition import Definition
from ..engine.transaction import Transaction
from ..errors import InvalidTransition, QueuetyError, ScheduleNotFound
from ..privacy import Privacy
from ..store.db import hash_keys
from ..store.db.database import read_clock
from ..store.queries import runs, schedules
from ..store.tables.schedule import Progress, Schedule, Stretch
from ..values.clock import SECOND, to_datetime
from . import dispatching, held_signals, ticks

log = log_context.get_logger(__name__)

RETIRE_AFTER_SECONDS = 600
_MOST_BACKFILLED = 100_000
_KEYS_AT_ONCE = 400
_MOST_STRETCHES = 50


def _try_lock(tx: Transaction, key: str) -> Schedule | None:
    """It looks first, since locking a row that is not there would lock a gap for a caller's transaction."""
    find = partial(schedules.id_of, key=key)
    found = (tx.outside and tx.outside(find)) or find(tx.db)
    return next(iter(schedules.lock(tx.db, [found] if found else [])), None)


def lock(tx: Transaction, key: str) -> Schedule:
    if found := _try_lock(tx, key):
        return found
    hash_keys.require_ours(hash_keys.oldest(tx.db))
    raise not_found(key)


def not_found(key: str) -> ScheduleNotFound:
    return ScheduleNotFound(
        f"There is no schedule with the key {key!r}. One that is declared in code appears when a worker "
        "starts."
    )


def _refuse_if_declared(one: Schedule, now: int) -> None:
    if one.declared_by and now - (one.declared_at or 0) < RETIRE_AFTER_SECONDS * SECOND:
        raise declared_in_code(one.given_key)


def declared_in_code(key: str) -> InvalidTransition:
    return InvalidTransition(
        f"The schedule {key!r} is declared in code, with queuety.schedule(). Change or remove it there, and "
        "restart the workers. pause_schedule stops it at once."
    )


def put(tx: Transaction, new: Schedule, definition: Definition | None) -> None:
    """Make the schedule, or bring the one with its key into line with it."""
    clock, context = read_clock(tx.db), tx.context
    if definition:
        tx.new_definitions[definition.hash] = definition.text
        published = context.templates.published(tx.db)
        registered = context.templates.newest(new.rule.workflow, published, context.code_base, clock)
        new.launch.supersedes = registered and registered.definition.hash
    new.progress = Progress()
    now, old = clock.reading, _try_lock(tx, new.given_key)
    new.declared_at = now if new.declared_by else None
    if old is None:
        hash_keys.require_ours(hash_keys.oldest(tx.db))
        _count_from(new, now)
        if schedules.insert(tx.db, new):
            return
        (old,) = schedules.lock(tx.db, [schedules.id_of(tx.db, new.given_key, lock=True) or 0])
    if not new.declared_by:
        _refuse_if_declared(old, now)
    one = msgspec.structs.replace(
        new, id=old.id, progress=old.progress, is_waiting=old.is_waiting, check_at=old.check_at
    )
    if (one.rule, one.launch.payload) != (old.rule, old.launch.payload):
        is_same_work = (one.rule.timetable, one.rule.workflow) == (old.rule.timetable, old.rule.workflow)
        if is_same_work and old.count_due(now):
            one.check_at = now  # a deploy that spans a tick must not lose it
        else:
            ticks.note_missed(tx, one, old.count_due(now), "it was changed while they were due")
            _end_stretch(old, now)
            if one.rule.workflow != old.rule.workflow:
                _forget_the_past(tx, one)
            _count_from(one, now)
    schedules.save(tx.db, one)


def _end_stretch(one: Schedule, now: int) -> None:
    progress, timetable = one.progress, one.rule.timetable
    if progress.last_run is None and not progress.has_backfill:
        return
    anchor = progress.anchor if timetable.every else 0
    if progress.earlier and (progress.earlier[-1].timetable, progress.earlier[-1].anchor) == (
        timetable,
        anchor,
    ):
        progress.earlier.pop()
    progress.earlier.append(Stretch(timetable, anchor, now))
    if len(progress.earlier) > _MOST_STRETCHES:
        progress.known_since = progress.earlier.pop(0).until + 1


def _forget_the_past(tx: Transaction, one: Schedule) -> None:
    """Its ticks were another workflow's."""
    progress = one.progress
    if progress.has_backfill:
        ticks.note_missed(
            tx, one, schedules.count_backfilled(tx.db, one.id, None), "it has another workflow now"
        )
        schedules.remove_backfill(tx.db, one.id)
    progress.earlier, progress.known_since, progress.has_backfill = [], 0, False


def _count_from(one: Schedule, now: int) -> None:
    progress = one.progress
    progress.anchor = now
    progress.next_at = None if progress.is_paused else one.tick_after(now)
    one.is_waiting, one.check_at = False, now if progress.has_backfill else progress.next_at


def set_paused(tx: Transaction, key: str, *, is_paused: bool) -> None:
    one, now = lock(tx, key), read_clock(tx.db).reading
    if one.progress.is_paused != is_paused:
        ticks.note_missed(tx, one, one.count_due(now), "it was paused while they were due")
        one.progress.is_paused = is_paused
        if one.progress.has_backfill:
            schedules.hold_backfill(tx.db, one.id, is_held=is_paused)
        if is_paused:
            one.progress.next_at = one.check_at = None
            one.is_waiting = False
        else:
            _end_stretch(one, now)
            _count_from(one, now)
        schedules.save_progress(tx.db, [one])


def delete(tx: Transaction, key: str) -> None:
    _refuse_if_declared(one := lock(tx, key), read_clock(tx.db).reading)
    schedules.delete(tx.db, one)


def trigger(tx: Transaction, key: str, uid: str) -> int:
    one, starter = lock(tx, key), ticks.Ticks(tx)
    run_id = dispatching.dispatch(tx, new := starter.launch(one, starter.now, uid))
    if new.run_id:
        ticks.note_run(one, run_id)
        schedules.save_progress(tx.db, [one])
    return run_id


def backfill(tx: Transaction, key: str, start: int, end: int) -> int:
    one, now = lock(tx, key), read_clock(tx.db).reading
    if start < (since := one.progress.known_since):
        raise QueuetyError(
            f"The schedule has changed so often that its ticks before {to_datetime(since):%Y-%m-%d %H:%M} "
            "UTC "
            "are no longer known. Start the backfill later, or dispatch those runs yourself."
        )
    found = takewhile(lambda tick: tick < end and tick <= now, one.ticks_since(start))
    if len(moments := list(islice(found, _MOST_BACKFILLED + 1))) > _MOST_BACKFILLED:
        raise QueuetyError(f"That period has over {_MOST_BACKFILLED:,} ticks. Backfill it in shorter parts.")
    wanted = _without_a_run(
        tx, one, set(moments).difference(schedules.backfilled(tx.db, one.id, held_too=True))
    )
    if wanted:
        schedules.add_backfill(tx.db, one.id, wanted)
        one.progress.has_backfill, one.check_at = True, now
        schedules.save_progress(tx.db, [one])
    return len(wanted)


def _without_a_run(tx: Transaction, one: Schedule, moments: Collection[int]) -> list[int]:
    by_digest = {runs.key_digest(one.idempotency_key(tick)): tick for tick in moments}
    digests, workflow = list(by_digest), one.rule.workflow
    for start in range(0, len(digests), _KEYS_AT_ONCE):
        some = digests[start : start + _KEYS_AT_ONCE]
        for digest in {
            *schedules.keys_in_use(tx.db, workflow, some),
            *held_signals.purged(tx, workflow, some),
        }:
            del by_digest[digest]
    return list(by_digest.values())


def retire_undeclared(tx: Transaction) -> bool:
    """Delete those of this code base that no worker has declared of late. False if it has none at all."""
    cutoff = read_clock(tx.db).reading - RETIRE_AFTER_SECONDS * SECOND
    ours = schedules.declared_by(tx.db, tx.context.code_base.key)
    for one in schedules.lock(
        tx.db, [schedule_id for schedule_id, at in ours.items() if at < cutoff], wait=False
    ):
        if one.declared_by and (one.declared_at or 0) < cutoff:
            schedules.delete(tx.db, one)
            name = Privacy(tx.context.settings).name_for_log(one.given_key)
            tx.after_commit.append(
                partial(log.warning, "The schedule %s is retired: no worker declares it.", name)
            )
    return bool(ours)
