"""The run row. Its lock guards everything that belongs to the run."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, cast

import msgspec
from sqlalchemy import Connection, bindparam, func, select, type_coerce
from sqlalchemy.exc import IntegrityError

from ...model import LIVE, WorkflowStatus
from ...values import codec
from ...values.clock import Clock
from ...values.formats import FORMAT, Damaged, Unreadable, wrong_format
from ...values.state import Entries
from ..db.columns import ListedError, ListedText, Row, load_document, member
from ..db.dialects import CommaJoined, Now, delete_listed, in_batches, insert_if_absent, using_index
from ..db.lookups import among, as_stored, forms_of
from ..db.prepared import Packet, Prepared
from ..tables.run import Run
from ..tables.schema import runs

_c = runs.c
_WORDS = (
    "format",
    "status",
    "compensation",
    "revision",
    "step",
    "definition_hash",
    "finished_at",
    "has_lost_slots",
)
RUN_WORDS = (Now(), *(_c[name] for name in _WORDS))
RUN_TEXTS = (_c.error, _c.state, _c.details, _c.headers)
_NOT_LISTED = (
    "state",
    "details",
    "key_digest",
    "payload_digest",
    "headers",
    "format",
    "has_lost_slots",
)
_LISTED_AS = {"error": ListedError, "idempotency_key": ListedText, "definition_version": ListedText}
SUMMARY_COLUMNS = [
    type_coerce(one, _LISTED_AS[one.name]).label(one.name) if one.name in _LISTED_AS else one
    for one in _c
    if one.name not in _NOT_LISTED
]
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
_SUMMARY = select(*SUMMARY_COLUMNS).where(_IS_THIS)
_WITH_SUMMARY = _SUMMARY.add_columns(CommaJoined(*RUN_WORDS).label("words"), _c.state, _c.details, _c.headers)
_IN_COLUMNS = frozenset(Run.__struct_fields__[: Run.__struct_fields__.index("uid")])
# In a caller's REPEATABLE READ transaction, only a locking read sees the row behind a duplicate key.
_HAS_KEY = (_c.key_digest == bindparam("digest"), _c.name == bindparam("workflow"))
_BY_KEY = select(_c.id).where(*_HAS_KEY).with_for_update(read=True)


def key_digest(key: str) -> bytes:
    return sha256(codec.to_bytes(key)).digest()


def dump_details(run: Run) -> str:
    """The fields that have no column of their own, as JSON."""
    document = msgspec.to_builtins(msgspec.structs.replace(run, entries={}))
    return codec.dump_json({key: part for key, part in document.items() if part and key not in _IN_COLUMNS})


def load_details(text: str) -> Run:
    """A run that has only those fields."""
    try:
        return msgspec.convert(load_document(text), Run)
    except msgspec.ValidationError as error:
        raise Damaged(f"the run's details are not valid: {error}") from None


def to_run(run_id: int, words: str, texts: Sequence[Any], asked_at: float) -> tuple[Run, Clock]:
    """``words`` and ``texts`` are the values of ``RUN_WORDS``, joined by commas, and of ``RUN_TEXTS``."""
    (now, number, *rest), (error, entries, details, headers) = words.split(","), texts
    if int(number or 0) != FORMAT:
        raise wrong_format(int(number or 0))
    if len(rest) != len(RUN_WORDS) - 2 or not isinstance(entries, dict):
        raise Damaged("the run's row has a bad status, definition or state")
    run = load_details(details)
    status, compensation, revision, step, run.definition_hash, finished_at, has_lost_slots = rest
    run.id, run.revision, run.step = run_id, int(revision), int(step)
    run.status = member(WorkflowStatus, status)
    run.compensation = cast(Any, compensation or None)
    run.finished_at = int(finished_at) if finished_at else None
    if run.undo.is_in_doubt:
        error = (error or "").removeprefix(str(run.undo.error)).removeprefix("\n") or None
    run.error, run.entries, run.headers = error, entries, headers
    if has_lost_slots == "1":
        run.has_lost_slots, run.slots.ticket = True, None
    return run, Clock(int(now), asked_at)


def _read(db: Connection, query: Prepared, run_id: int) -> tuple[Run, Clock] | None:
    asked_at = time.monotonic()
    for words, *texts in query.read(db, {"run_id": run_id}):
        return to_run(run_id, words, texts, asked_at)
    return None


def read(db: Connection, run_id: int) -> tuple[Run, Clock] | None:
    return _read(db, _READ, run_id)


def lock(db: Connection, run_id: int, *, wait: bool = True) -> tuple[Run, Clock] | None:
    return _read(db, _LOCK if wait else _LOCK_IF_FREE, run_id)


def lock_unread(db: Connection, run_id: int, *, wait: bool = True) -> bool:
    """For a run that may be damaged. False if it is gone or, without ``wait``, locked."""
    return db.scalar(select(_c.id).where(_c.id == run_id).with_for_update(skip_locked=not wait)) is not None


def mark_slots_lost(db: Connection, run_id: int) -> None:
    db.execute(runs.update().where(_c.id == run_id).values(has_lost_slots=1, revision=_c.revision + 1))


def insert_unless_key_taken(db: Connection, values: dict[str, Any]) -> tuple[int, bool]:
    """The run's id, and whether this call made it."""
    if values["idempotency_key"] and (earlier := _from_before_encryption(db, [values])):
        return earlier[values["key_digest"]], False
    try:
        packet = Packet(db).add(_INSERT if "created_at" in values else _INSERT_NOW, values)
        return packet.send()[0].generated_id, True
    except IntegrityError:
        found = db.execute(_BY_KEY, {"digest": values["key_digest"], "workflow": values["name"]})
        return found.scalar_one(), False


def _from_before_encryption(db: Connection, rows: Sequence[dict[str, Any]]) -> dict[bytes, int]:
    """The runs that have these keys under a plain hash, which the unique index takes for another key."""
    plain = [form for row in rows for form in forms_of(_c.key_digest, row["key_digest"])[1:]]
    if not plain:
        return {}
    query = using_index(select(_c.key_digest, _c.id), runs, "queuety_runs_key")
    query = query.where(as_stored(_c.key_digest).in_(plain), _c.name == rows[0]["name"])
    return {row.key_digest: row.id for row in db.execute(query)}


def insert_those_not_taken(db: Connection, rows: Sequence[dict[str, Any]]) -> list[tuple[int, bool]]:
    """As ``insert_unless_key_taken``, for some hundred runs of one workflow whose keys differ."""
    earlier = _from_before_encryption(db, rows)
    rest = [row for row in rows if row["key_digest"] not in earlier]
    stored = iter(_insert_those_not_taken(db, rest) if rest else ())
    return [
        (earlier[row["key_digest"]], False) if row["key_digest"] in earlier else next(stored) for row in rows
    ]


def _insert_those_not_taken(db: Connection, rows: Sequence[dict[str, Any]]) -> list[tuple[int, bool]]:
    name, digests = rows[0]["name"], [forms_of(_c.key_digest, row["key_digest"])[0] for row in rows]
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
    query = select(_c.id, _c.created_at).where(among(_c.key_digest, [digest]), _c.name == name)
    return db.execute(query.with_for_update() if lock else query).first()


def payload_digests(db: Connection, run_ids: Iterable[int]) -> dict[int, str | None]:
    return {row.id: row.payload_digest for row in _by_id(db, [_c.payload_digest], run_ids)}


def delete(db: Connection, run_ids: Collection[int]) -> None:
    delete_listed(db, _c.id, run_ids)


def free_key(db: Connection, run: Run) -> None:
    values = {"key_digest": bytes.fromhex(run.uid), "idempotency_key": None, "payload_digest": None}
    db.execute(runs.update().where(_c.id == run.id).values(values))


def dispatched_as(db: Connection, name: str, run_ids: Iterable[int]) -> list[int]:
    """Those of the runs that have this name and no parent."""
    rows = _by_id(db, [_c.name, _c.parent_id], run_ids)
    return [row.id for row in rows if row.name == name and row.parent_id is None]


def small_columns(run: Run) -> dict[str, Any]:
    names = ("compensation", "step", "finished_at", "headers")
    return {
        "status": run.status.value,
        "error": run.shown_error,
        "has_lost_slots": int(run.has_lost_slots),
        **{name: getattr(run, name) for name in names},
    }


def save_if_unchanged(packet: Packet, run: Run, values: dict[str, Any], changed: type[Exception]) -> None:
    """Write the run and so lock it, unless somebody else has written it since it was read."""
    guard = {"run_id": run.id, "seen": run.revision, "revision": run.revision + 1}
    packet.add(_SAVE, {**guard, **values}, changed)
    run.revision += 1


def save_definition(
    db: Connection, run_id: int, digest: str, version: str | None, step_name: str | None, steps: int
) -> None:
    columns = {
        "definition_hash": digest,
        "definition_version": version,
        "step_name": step_name,
        "total_steps": steps,
    }
    db.execute(runs.update().where(_c.id == run_id).values(columns))


def save_first_details(packet: Packet, run: Run, details: str) -> None:
    """For a run that this transaction has stored. Many share one statement."""
    packet.update_each(_c.details, _c.id, {run.id: details}, also="revision = 1")
    run.revision = 1


def _by_id(
    db: Connection, columns: Sequence[Any], run_ids: Iterable[int], lock: bool = False, wait: bool = True
) -> Iterator[Row]:
    for some in in_batches(run_ids):
        query = select(_c.id, *columns).where(_c.id.in_(some))
        if lock:
            # Only an exclusive lock can be skipped in the same words on both servers.
            # A covering index would be locked in place of the row, which is what writers lock.
            query = using_index(query.with_for_update(read=wait, skip_locked=not wait), runs, "PRIMARY")
        yield from db.execute(query).all()


def statuses(
    db: Connection, run_ids: Sequence[int], *, lock: bool = False, wait: bool = True
) -> dict[int, WorkflowStatus]:
    """With ``lock`` and without ``wait``, a run that somebody else has locked is left out."""
    rows = _by_id(db, [_c.status], run_ids, lock, wait)
    return {row.id: member(WorkflowStatus, row.status) for row in rows}


def states(db: Connection, run_ids: Sequence[int]) -> dict[int, Entries]:
    return {row.id: row.state for row in _by_id(db, [_c.state], run_ids)}


def without_state(db: Connection, run_ids: Sequence[int], *, lock: bool = False) -> dict[int, Run]:
    """The runs that exist, with empty ``entries``."""
    rows = _by_id(db, [CommaJoined(*RUN_WORDS), _c.error, _c.details], run_ids, lock)
    return {one: to_run(one, words, (error, {}, details, None), 0)[0] for one, words, error, details in rows}


def those_readable(db: Connection, run_ids: Sequence[int]) -> dict[int, Run]:
    """As ``without_state``, for a list that one run which cannot be read must not fail."""
    try:
        return without_state(db, run_ids)
    except (Damaged, Unreadable):
        halves = [run_ids[: len(run_ids) // 2], run_ids[len(run_ids) // 2 :]] if len(run_ids) > 1 else []
        return {run_id: run for half in halves for run_id, run in those_readable(db, half).items()}


def status_of(db: Connection, run_id: int) -> tuple[WorkflowStatus, str | None] | None:
    row = db.execute(_STATUS, {"run_id": run_id}).first()
    return None if row is None else (member(WorkflowStatus, row.status), row.compensation)


def summary(db: Connection, run_id: int) -> Row:
    """The row's ``SUMMARY_COLUMNS``, or None."""
    return db.execute(_SUMMARY, {"run_id": run_id}).first()


def with_summary(db: Connection, run_id: int) -> tuple[Row, Run, Clock] | None:
    asked_at = time.monotonic()
    for row in db.execute(_WITH_SUMMARY, {"run_id": run_id}).all():
        return row, *to_run(run_id, row.words, (row.error, row.state, row.details, row.headers), asked_at)
    return None


def matching(query: Any, equal: dict[str, Any]) -> Any:
    """Narrow a query on runs to the values that are not None, through the index made for them, if any.

    Left to choose, MariaDB walks an index from the newest run down to ``id < before``, reading every row.
    """
    given = {column: value for column, value in equal.items() if value is not None}
    if "idempotency_key" in given:
        given["key_digest"] = key_digest(given.pop("idempotency_key"))
    if index := INDEX_OF.get(frozenset(given)):
        query = using_index(query, runs, index)
    return query.where(*(has(column, value) for column, value in given.items()))


def has(column: str, value: Any) -> Any:
    return among(_c.key_digest, [value]) if column == "key_digest" else _c[column] == value


def one_per_unfinished_definition(db: Connection) -> list[int]:
    unfinished = _c.status.in_([status.value for status in LIVE]) | _c.compensation.in_(["running", "failed"])
    return list(db.scalars(select(func.min(_c.id)).where(unfinished).group_by(_c.definition_hash)))
