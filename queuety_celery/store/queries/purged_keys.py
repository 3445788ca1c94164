"""The hashed idempotency keys of purged runs, so that a late repeat starts nothing."""

from collections.abc import Sequence

from sqlalchemy import Connection, LargeBinary, bindparam, select, type_coerce

from ..db.columns import Row
from ..db.database import read_clock
from ..db.dialects import Now, straight_join
from ..db.lookups import among, as_stored, by_form
from ..tables.schema import purged_keys, runs

_c = purged_keys.c
_MOST_AT_ONCE = 500

HAS_KEY = select(_c.workflow_id).where(
    as_stored(_c.key_digest).in_([bindparam(name, type_=LargeBinary) for name in ("digest", "plain")]),
    _c.name == bindparam("of_workflow"),
)


def find(db: Connection, workflow: str, digests: Sequence[bytes], retention: int) -> dict[bytes, Row]:
    """The run's id and its payload's digest, for those that were purged within ``retention``."""
    query = select(_c.key_digest, _c.workflow_id, _c.payload_digest).where(_c.purged_at > Now() - retention)
    rows = db.execute(query.where(among(_c.key_digest, digests), _c.name == workflow))
    given = by_form(_c.key_digest, digests)
    return {given[row.key_digest]: row for row in rows}


def forget(db: Connection, run_ids: Sequence[int]) -> None:
    """Whatever is kept under the keys of these runs."""
    theirs = (runs.c.key_digest == _c.key_digest) & (runs.c.name == _c.name)
    query = select(_c.key_digest, _c.name).join_from(runs, purged_keys, theirs).where(runs.c.id.in_(run_ids))
    _delete(db, db.execute(straight_join(query)).all())


def keep(db: Connection, run_ids: Sequence[int]) -> None:
    """The keys of these runs, which are about to be deleted. What is hashed or encrypted stays as it is."""
    digest = type_coerce(runs.c.payload_digest, LargeBinary)
    query = select(runs.c.key_digest, runs.c.name, runs.c.id, Now(), digest).where(runs.c.id.in_(run_ids))
    if rows := db.execute(query.where(runs.c.idempotency_key.is_not(None))).all():
        forget(db, run_ids)
        statement = purged_keys.insert().values(
            key_digest=bindparam("digest", type_=LargeBinary),
            payload_digest=bindparam("stored", type_=LargeBinary),
        )
        names = ("digest", "name", "workflow_id", "purged_at", "stored")
        db.execute(statement, [dict(zip(names, row, strict=True)) for row in rows])


def forget_run(db: Connection, run_id: int) -> bool:
    return _delete(db, db.execute(select(_c.key_digest, _c.name).where(_c.workflow_id == run_id)).all())


def forget_expired(db: Connection, retention: int) -> bool:
    """Some of them. False once none is left."""
    query = select(_c.key_digest, _c.name).where(_c.purged_at <= read_clock(db).reading - retention)
    return _delete(db, db.execute(query.limit(_MOST_AT_ONCE)).all())


def _delete(db: Connection, keys: Sequence[Row]) -> bool:
    if keys:
        statement = purged_keys.delete().where(
            as_stored(_c.key_digest) == bindparam("digest"), _c.name == bindparam("workflow")
        )
        db.execute(statement, [{"digest": digest, "workflow": name} for digest, name in keys])
    return bool(keys)
