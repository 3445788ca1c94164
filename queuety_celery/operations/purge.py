"""Deleting finished runs, in transactions short enough to go unnoticed by the live ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import datetime
from functools import partial

from sqlalchemy import Connection

from ..engine.core import Engine
from ..engine.transaction import not_found
from ..engine.visits import wait
from ..errors import DatabaseBusy, InvalidTransition, QueuetyError, WorkflowNotFound
from ..model import LIVE
from ..store.db.columns import Row
from ..store.db.database import read_clock
from ..store.db.dialects import in_batches
from ..store.queries import debounces, definitions, held_signals, links, purging, run_rows, runs
from ..store.queries.links import Link, LinkStatus
from ..values import checks, clock
from ..values.formats import Damaged, MissingKey

# From 1,000 ids, MariaDB turns a list into a join, which may scan.
_RUNS_PER_PAGE = 500
# A run's revision counts its writes, which is about how many rows it owns.
_WRITES_PER_BATCH = 10_000
_NO_CUTOFF = 2**62


def cutoff_for(engine: Engine, older_than: checks.Seconds | datetime) -> int:
    if not isinstance(older_than, datetime):
        age = clock.micros(checks.seconds("older_than", older_than, error=QueuetyError))
        return engine.database.run(read_clock).reading - age
    if older_than.utcoffset() is None:
        raise checks.wrong("older_than", "a timedelta or an aware datetime", older_than, QueuetyError)
    return clock.from_datetime(older_than)


def batches(engine: Engine, cutoff: int, *, dry_run: bool = False) -> Iterator[int]:
    """Delete the runs that finished before ``cutoff``, yielding each batch's count."""
    needed, after, counted = _awaited_later(engine, cutoff), 0, set[int]()
    while rows := engine.database.run(partial(purging.page, after=after, cutoff=cutoff, most=_RUNS_PER_PAGE)):
        if all(row.created_at >= cutoff for row in rows):
            break  # ids rise with time
        for run_ids in _split([row for row in rows if row.over and row.id not in needed]):
            if not dry_run:
                yield len(engine.database.transact(partial(_delete, run_ids=run_ids, cutoff=cutoff)))
                continue
            find = partial(_deletable, run_ids=run_ids, cutoff=cutoff, as_if_gone=counted)
            doomed = engine.database.run(find)
            counted.update(doomed)
            yield len(doomed)
        after = rows[-1].id
    if not dry_run:
        _delete_unused_definitions(engine)


def _delete_unused_definitions(engine: Engine) -> None:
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


def _awaited_later(engine: Engine, cutoff: int) -> set[int]:
    """A run may hold an id for a wait that it has not reached, and so has no watch for."""
    samples = engine.database.run(partial(purging.staying_definitions, cutoff=cutoff))
    waiting = [digest for digest, run_id in samples if _awaited_by(engine, run_id) is not None]
    run_ids = engine.database.run(partial(purging.staying, cutoff=cutoff, definitions=waiting))
    return {awaited for run_id in run_ids for awaited in _awaited_by(engine, run_id) or ()}


def _awaited_by(engine: Engine, run_id: int) -> set[int] | None:
    """None if no run with its definition ever waits for another."""
    try:
        view = engine.view(run_id)
        return wait.runs_referred_to(view) if any(view.definition.waits_for_runs()) else None
    except WorkflowNotFound:  # just purged, which says nothing of its definition
        return set()
    except MissingKey as error:
        message = f"Nothing was deleted, since workflow {run_id} may need other runs. {error}"
        raise MissingKey(message) from None
    except Damaged as error:
        raise QueuetyError(
            f"Nothing was purged: workflow {run_id} is damaged ({error}), so there is no telling "
            "which runs it needs. Mend its row in queuety_runs."
        ) from None


def delete_tree(engine: Engine, run_id: int) -> None:
    """Delete the run with its legs and children at any depth: all of them, or none."""
    needed = _awaited_later(engine, _NO_CUTOFF)

    def delete(db: Connection) -> None:
        if not runs.statuses(db, [run_id], lock=True):
            raise not_found(run_id)
        tree = sorted([run_id, *(one.id for one in links.descendants(db, [run_id]))])
        runs.statuses(db, tree, lock=True)
        for some in in_batches(tree):
            held_signals.forget(db, some)
            if kept := set(some) - set(_delete(db, [one for one in some if one not in needed], _NO_CUTOFF)):
                raise _refusal(db, run_id, min(kept))

    engine.database.transact(delete, repeatable=False)
    _delete_unused_definitions(engine)


def _refusal(db: Connection, run_id: int, kept: int) -> InvalidTransition:
    status, compensation = runs.status_of(db, kept) or (None, None)
    if status in LIVE:
        reason = f"is {status}. Cancel it, or let it finish"
    elif compensation in ("running", "failed"):
        reason = f"has a compensation that is {compensation}. Let that end, or retry it"
    elif owner := _owners(links.leading_to(db, [kept])).get(kept):
        reason = f"is undone with workflow {owner}. Delete that one, which takes this along"
    else:
        reason = "still has work in flight, or a run that may go on needs it. Delete it once those have ended"
    which = "it" if kept == run_id else f"its child {kept}"
    return InvalidTransition(f"Cannot delete workflow {run_id}: {which} {reason}.")


def _delete(db: Connection, run_ids: list[int], cutoff: int) -> list[int]:
    if doomed := _deletable(db, run_ids, cutoff):
        run_rows.delete(db, doomed)
        debounces.forget(db, doomed)
    return doomed


def _deletable(
    db: Connection, run_ids: list[int], cutoff: int, as_if_gone: AbstractSet[int] = frozenset()
) -> list[int]:
    """Lock those of the runs that may be deleted, and return their ids."""
    rows = purging.lock_if_over(db, run_ids, cutoff)
    needed_by: dict[int, set[int]] = defaultdict(set)
    for link in (incoming := links.leading_to(db, run_ids)):
        if link.status is LinkStatus.AWAITED:
            needed_by[link.target_id].add(link.run_id)
    for row in rows:
        if row.parent_id is not None:
            needed_by[row.id].add(row.parent_id)
    unsettled = purging.unsettled(db, set().union(*needed_by.values()) - as_if_gone) if needed_by else set()
    doomed: list[int] = []
    busy = purging.with_jobs(db, run_ids) | _with_work_below(db, run_ids)
    owners = {leg: owner for leg, owner in _owners(incoming).items() if owner not in as_if_gone}
    for row in rows:  # parents come first, so their children can go with them
        stays_with_owner = row.id in owners and owners[row.id] not in doomed
        if row.id not in busy and not stays_with_owner and not needed_by[row.id] & unsettled:
            doomed.append(row.id)
            unsettled.discard(row.id)
    return doomed


def _owners(incoming: Iterable[Link]) -> dict[int, int]:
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
