"""The run row. Its lock guards everything that belongs to the run."""

import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import Connection, bindparam, func, select
from sqlalchemy.exc import IntegrityError

from ...model import LIVE, WorkflowStatus
from ...values import codec
from ...values.clock import Clock
from ...values.formats import Damaged
from ...values.state import Entries
from ..db.columns import MYSQL, CommaJoined, Now, insert_if_absent, using_index
from ..db.prepared import Packet, Prepared
from ..tables.records import Ledger, Row, Run, member
from ..tables.schema import runs

_IDS_PER_READ = 500
_c = runs.c
RUN_WORDS = (Now(), _c.status, _c.compensation, _c.revision, _c.step, _c.definition_hash, _c.finished_at)
RUN_TEXTS = (_c.error, _c.state, _c.ledger, _c.headers)
SUMMARY_COLUMNS = [column for column in _c if column.name not in ("state", "ledger", "key_digest", "headers")]
INDEX_OF = {frozenset(index.columns.keys()): index.name for index in runs.indexes}
_IS_THIS = _c.id == bindparam("run_id")

_RUN = select(CommaJoined(*RUN_WORDS), *RUN_TEXTS).where(_IS_THIS)
_READ = Prepared(_RUN)
_LOCK = Prepared(_RUN.with_for_update())
_LOCK_IF_FREE = Prepared(_RUN.with_for_update(skip_locked=True))
_INSERT = Prepared(runs.insert())
_INSERT_IF_ABSENT = Prepared(insert_if_absent(runs))
_INSERT_NOW = Prepared(runs.insert().values(created_at=Now()))
_SAVE = Prepared(runs.update().where(_IS_THIS, _c.revision == bindparam("seen")))
_STATUS = select(_c.status, _c.compensation).where(_IS_THIS)
_WHOLE = select(*SUMMARY_COLUMNS, _c.state, _c.ledger).where(_IS_THIS)
# In a caller's REPEATABLE READ transaction, only a locking read sees the row behind a duplicate key.
_BY_KEY = (
    select(_c.id)
    .where(_c.key_digest == bindparam("digest"), _c.name == bindparam("workflow"))
    .with_for_update(read=True)
)


def key_digest(key: str) -> bytes:
    return sha256(codec.to_bytes(key)).digest()


def to_run(run_id: int, words: Sequence[str], texts: Sequence[Any], asked_at: float) -> tuple[Run, Clock]:
    error, entries, ledger_text, headers = texts
    ledger = Ledger.loads(ledger_text)  # first, since a newer format may have changed the rest
    if len(words) != len(RUN_WORDS) or not isinstance(entries, dict):
        raise Damaged("the run's row has a bad status, definition or state")
    now, status, compensation, revision, step, definition_hash, finished_at = words
    run = Run(
        run_id,
        member(WorkflowStatus, status),
        compensation or None,
        int(revision),
        int(step),
        definition_hash,
        error,
        int(finished_at) if finished_at else None,
        entries,
        ledger,
        headers,
    )
    return run, Clock(int(now), asked_at)


def _read(db: Connection, query: Prepared, run_id: int) -> tuple[Run, Clock] | None:
    asked_at = time.monotonic()
    for words, *texts in query.read(db, {"run_id": run_id}):
        return to_run(run_id, words.split(","), texts, asked_at)
    return None


def read(db: Connection, run_id: int) -> tuple[Run, Clock] | None:
    return _read(db, _READ, run_id)


def lock(db: Connection, run_id: int, *, wait: bool = True) -> tuple[Run, Clock] | None:
    return _read(db, _LOCK if wait else _LOCK_IF_FREE, run_id)


def insert_unless_key_taken(db: Connection, values: dict[str, Any]) -> tuple[int, bool]:
    """The run's id, and whether this call made it."""
    try:
        packet = Packet(db).add(_INSERT if "created_at" in values else _INSERT_NOW, values)
        return packet.send()[0].generated_id, True
    except IntegrityError:
        found = db.execute(_BY_KEY, {"digest": values["key_digest"], "workflow": values["name"]})
        return found.scalar_one(), False


def insert_those_not_taken(db: Connection, rows: Sequence[dict[str, Any]]) -> list[tuple[int, bool]]:
    """As ``insert_unless_key_taken``, for some hundred runs of one workflow whose keys differ."""
    name, digests = rows[0]["name"], [row["key_digest"] for row in rows]
    _INSERT_IF_ABSENT.insert(db, rows)
    query = using_index(select(_c.key_digest, _c.id), runs, "queuety_runs_key").where(_c.name == name)
    # A run is saved again before it is committed, so only the new ones have revision 0.
    is_new = _c.revision == 0
    ids = {row.key_digest: row.id for row in db.execute(query.where(_c.key_digest.in_(digests), is_new))}
    new = set(ids.values())
    if rest := [digest for digest in digests if digest not in ids]:
        # As for _BY_KEY: a caller's snapshot may lack a run, or show a purged one in place of ours.
        found = db.execute(query.where(_c.key_digest.in_(rest)).with_for_update(read=True)).all()
        ids.update({row.key_digest: row.id for row in found})
        new.update(db.scalars(select(_c.id).where(_c.id.in_([row.id for row in found]), is_new)))
    return [(ids[digest], ids[digest] in new) for digest in digests]


def by_key(db: Connection, name: str, digest: bytes, *, lock: bool = False) -> Row:
    """Its id and creation time, or None. With ``lock``, it waits for a dispatch that has not committed."""
    query = select(_c.id, _c.created_at).where(_c.key_digest == digest, _c.name == name)
    return db.execute(query.with_for_update() if lock else query).first()


def small_columns(run: Run) -> dict[str, Any]:
    return {
        "status": run.status.value,
        "compensation": run.compensation,
        "step": run.step,
        "error": run.error,
        "finished_at": run.finished_at,
        "headers": run.headers,
    }


def save_if_unchanged(packet: Packet, run: Run, values: dict[str, Any], changed: type[Exception]) -> None:
    """Write the run and so lock it, unless somebody else has written it since it was read."""
    packet.add(
        _SAVE, {"run_id": run.id, "seen": run.revision, "revision": run.revision + 1, **values}, changed
    )
    run.revision += 1


def save_definition(db: Connection, run_id: int, **columns: Any) -> None:
    db.execute(runs.update().where(_c.id == run_id).values(columns))


def save_first_ledger(packet: Packet, run: Run, ledger: str) -> None:
    """For a run that this transaction has stored. Many share one statement."""
    packet.update_each(_c.ledger, _c.id, {run.id: ledger}, also="revision = 1")
    run.revision = 1


def _by_id(
    db: Connection, column: Any, run_ids: Sequence[int], *, lock: bool = False, wait: bool = True
) -> dict[int, Any]:
    ordered, found = sorted(run_ids), {}
    for start in range(0, len(ordered), _IDS_PER_READ):
        query = select(_c.id, column).where(_c.id.in_(ordered[start : start + _IDS_PER_READ]))
        if lock:
            # Only an exclusive lock can be skipped in the same words on both servers.
            query = query.with_for_update(read=wait, skip_locked=not wait)
            # A covering index would be locked in place of the row, which is what writers lock.
            for dialect in MYSQL:
                query = query.with_hint(runs, "FORCE INDEX (PRIMARY)", dialect)
        found.update({row[0]: row[1] for row in db.execute(query)})
    return found


def statuses(
    db: Connection, run_ids: Sequence[int], *, lock: bool = False, wait: bool = True
) -> dict[int, WorkflowStatus]:
    """With ``lock`` and without ``wait``, a run that somebody else has locked is left out."""
    found = _by_id(db, _c.status, run_ids, lock=lock, wait=wait)
    return {run_id: member(WorkflowStatus, text) for run_id, text in found.items()}


def states(db: Connection, run_ids: Sequence[int]) -> dict[int, Entries]:
    return _by_id(db, _c.state, run_ids)


def ledgers(db: Connection, run_ids: Sequence[int], *, lock: bool = False) -> dict[int, Ledger]:
    return {run_id: Ledger.loads(text) for run_id, text in _by_id(db, _c.ledger, run_ids, lock=lock).items()}


def status_of(db: Connection, run_id: int) -> tuple[WorkflowStatus, str | None] | None:
    row = db.execute(_STATUS, {"run_id": run_id}).first()
    return None if row is None else (member(WorkflowStatus, row.status), row.compensation)


def whole(db: Connection, run_id: int) -> Row:
    return db.execute(_WHOLE, {"run_id": run_id}).first()


def matching(query: Any, equal: dict[str, Any]) -> Any:
    """Narrow a query on runs to the values that are not None, through the index made for them, if any.

    Left to choose, MariaDB walks an index from the newest run down to ``id < before``, reading every row.
    """
    given = {column: value for column, value in equal.items() if value is not None}
    if "idempotency_key" in given:
        given["key_digest"] = key_digest(given.pop("idempotency_key"))
    if index := INDEX_OF.get(frozenset(given)):
        for dialect in MYSQL:
            query = query.with_hint(runs, f"FORCE INDEX ({index})", dialect)
    return query.where(*(_c[column] == value for column, value in given.items()))


def one_per_unfinished_definition(db: Connection) -> list[int]:
    unfinished = _c.status.in_([status.value for status in LIVE]) | _c.compensation.in_(["running", "failed"])
    return list(db.scalars(select(func.min(_c.id)).where(unfinished).group_by(_c.definition_hash)))
