"""Deleting finished runs, in transactions short enough to go unnoticed by the live ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import datetime
from functools import partial

from sqlalchemy import Connection

from ..engine import owed, unreadable
from ..engine.core import Engine
from ..engine.view import Context, View
from ..engine.visits import wait
from ..errors import DatabaseBusy, QueuetyError, WorkflowNotFound
from ..model import WorkflowStatus
from ..store.db.columns import Row
from ..store.db.database import read_clock
from ..store.queries import (
    blobs,
    debounces,
    definitions,
    held_signals,
    links,
    purged_keys,
    purging,
    rounds,
    run_rows,
    runs,
)
from ..store.queries.links import Link, LinkStatus
from ..values import checks, clock
from ..values.formats import Damaged, MissingKey, Unreadable

# From 1,000 ids, MariaDB turns a list into a join, which may scan.
_RUNS_PER_PAGE = 500
# A run's revision counts its writes, which is about how many rows it owns.
_WRITES_PER_BATCH = 10_000


def cutoff_for(engine: Engine, older_than: checks.Seconds | datetime, option: str = "older_than") -> int:
    if not isinstance(older_than, datetime):
        age = clock.micros(checks.seconds(option, older_than, error=QueuetyError))
        return engine.database.run(read_clock).reading - age
    if older_than.utcoffset() is None:
        raise checks.wrong(option, "a timedelta or an aware datetime", older_than, QueuetyError)
    return clock.from_datetime(older_than)


def batches(engine: Engine, cutoff: int, *, dry_run: bool = False) -> Iterator[int]:
    """Delete the runs and the rounds that ended before ``cutoff``, yielding each batch's count of runs."""
    needed, after, counted = awaited_later(engine, cutoff), 0, set[int]()
    while rows := engine.database.run(partial(purging.page, after=after, cutoff=cutoff, most=_RUNS_PER_PAGE)):
        if all(row.created_at >= cutoff for row in rows):
            break  # ids rise with time
        for run_ids in _split([row for row in rows if row.over and row.id not in needed]):
            if not dry_run:
                yield len(engine.database.transact(partial(_purge, engine.context, run_ids, cutoff)))
                continue
            find = partial(
                deletable, context=engine.context, run_ids=run_ids, cutoff=cutoff, as_if_gone=counted
            )
            doomed = engine.database.run(find)
            counted.update(doomed)
            yield len(doomed)
        after = rows[-1].id
        yield 0
    if not dry_run:
        yield from _purge_rounds(engine, cutoff)
        delete_unused_definitions(engine)
        # Of two processes that delete a run's last children at once, each sees the other's.
        for run_id in engine.database.run(blobs.shared_with_nobody):
            engine.database.transact(partial(blobs.delete_shared, run_ids=[run_id]))
        while engine.database.transact(partial(held_signals.purge, cutoff=cutoff)):
            yield 0
        retention = clock.micros(engine.context.settings.key_retention)
        while engine.database.transact(partial(purged_keys.forget_expired, retention=retention)):
            yield 0


def _purge_rounds(engine: Engine, cutoff: int) -> Iterator[int]:
    retention = clock.micros(engine.context.settings.key_retention)

    def purge_some(run_id: int, db: Connection) -> bool:
        last = runs.lock_unread(db, run_id, wait=False) and rounds.next_to_purge(db, run_id, cutoff)
        if last:
            rounds.purge(db, run_id, last, read_clock(db).reading, retention)
        return bool(last)

    for run_id in engine.database.run(partial(rounds.runs_with_old_rounds, cutoff=cutoff)):
        with suppress(Damaged, Unreadable):
            while engine.database.transact(partial(purge_some, run_id)):
                yield 0


def delete_unused_definitions(engine: Engine) -> None:
    for digest in engine.database.run(definitions.unused):
        with suppress(DatabaseBusy):  # a dispatch is using it
            engine.database.transact(partial(definitions.delete_if_unused, digest=digest), patience=0)


def _split(rows: Sequence[Row]) -> Iterator[list[int]]:
    batch: list[int] = []
    writes = 0
    for row in rows:
        batch.append(row.id)
        writes += row.revision
        if writes >= _WRITES_PER_BATCH or row is rows[-1]:
            yield batch
            batch, writes = [], 0


def awaited_later(engine: Engine, cutoff: int, *, at_once: bool = False) -> set[int]:
    """A run may hold an id for a wait that it has not reached, and so has no link for.

    For a caller that deletes ``at_once``, the links speak for the runs that are at their only wait.
    """
    samples = engine.database.run(purging.definitions_that_may_go_on)
    waiting = [digest for digest, run_id in samples if _awaited_by(engine, run_id, None) is not None]
    linked_at = {digest: _only_wait(engine, digest) if at_once else None for digest in waiting}
    run_ids = engine.database.run(partial(purging.may_go_on, unless_waiting_at=linked_at))
    return {awaited for run_id in run_ids for awaited in _awaited_by(engine, run_id, cutoff) or ()}


def _only_wait(engine: Engine, digest: str) -> int | None:
    """The index of the step, if just one waits for other runs."""
    if not (definition := engine.context.definitions.get(digest)):
        return None
    waits = list(definition.waits_for_runs())
    return next(
        (at for at, step in enumerate(definition.steps) if len(waits) == 1 and step is waits[0]), None
    )


def _awaited_by(engine: Engine, run_id: int, cutoff: int | None) -> set[int] | None:
    """None if no run with its definition ever waits for another. One that goes by ``cutoff`` needs none."""
    try:
        view = engine.view(run_id)
        if not any(view.definition.waits_for_runs()):
            return None
        goes = cutoff and (view.run.finished_at or cutoff) < cutoff and not owed.anything(view)
        return set() if goes else wait.runs_referred_to(view)
    except WorkflowNotFound:  # just purged, which says nothing of its definition
        return set()
    except (MissingKey, Damaged) as error:
        if engine.database.run(partial(unreadable.is_lost, context=engine.context, error=error)):
            return set()  # it will never go on
        raise MissingKey(
            f"Nothing was deleted, since workflow {run_id} may need other runs. {error}"
        ) from None


def _purge(context: Context, run_ids: list[int], cutoff: int, db: Connection) -> list[int]:
    if doomed := deletable(db, context, run_ids, cutoff):
        purged_keys.keep(db, doomed)
        delete(db, doomed)
    return doomed


def delete(db: Connection, run_ids: Sequence[int]) -> None:
    run_rows.delete(db, run_ids)
    debounces.forget(db, run_ids)


def may_owe(db: Connection, context: Context, run_id: int) -> bool:
    """Whether a failed run has compensations that never ran, or cannot be read to tell."""
    try:
        found = runs.read(db, run_id)
        return found is not None and owed.anything(View(context, *found, lambda work: work(db)))
    except (Unreadable, Damaged):
        return True


def deletable(
    db: Connection,
    context: Context,
    run_ids: list[int],
    cutoff: int,
    as_if_gone: AbstractSet[int] = frozenset(),
) -> list[int]:
    """Lock those of the runs that may be deleted, and return their ids."""
    rows = purging.lock_if_over(db, run_ids, cutoff)
    needed_by: dict[int, set[int]] = defaultdict(set)
    for link in (incoming := links.leading_to(db, run_ids)):
        if link.status is LinkStatus.AWAITED:
            needed_by[link.target_id].add(link.run_id)
    parents = runs.those_readable(db, list({row.parent_id for row in rows if row.parent_id}))
    for row in rows:
        is_of_ended_round = row.parent_id in parents and row.id <= parents[row.parent_id].round.last_child
        if row.parent_id is not None and not is_of_ended_round:
            needed_by[row.id].add(row.parent_id)
    unsettled = purging.unsettled(db, set().union(*needed_by.values()) - as_if_gone) if needed_by else set()
    doomed: list[int] = []
    busy = purging.with_jobs(db, run_ids) | _with_work_below(db, run_ids)
    owners = {leg: owner for leg, owner in owners_by_target(incoming).items() if owner not in as_if_gone}
    for row in rows:  # parents come first, so their children can go with them
        stays_with_owner = row.id in owners and owners[row.id] not in doomed
        is_needed = row.id in busy or stays_with_owner or needed_by[row.id] & unsettled
        if not is_needed and not (row.status == WorkflowStatus.FAILED and may_owe(db, context, row.id)):
            doomed.append(row.id)
            unsettled.discard(row.id)
    return doomed


def owners_by_target(incoming: Iterable[Link]) -> dict[int, int]:
    """The parents of the runs that are undone with them, and so must stay as long as they do."""
    return {link.target_id: link.run_id for link in incoming if link.stays_with_run}


def _with_work_below(db: Connection, run_ids: Sequence[int]) -> set[int]:
    """The runs with a leg or a child, at any depth, that is live, has a job or has compensation left."""
    below = list(links.descendants(db, run_ids))
    parents, found = {one.id: one.parent_id for one in below}, set[int]()
    for one in below:
        if one.is_live or one.has_jobs or one.compensation in ("running", "failed"):
            above: int | None = one.parent_id
            while above is not None and above not in found:
                found.add(above)
                above = parents.get(above)
    return found
