"""Converts every run to format 3. It can be interrupted at any point, and goes on where it stopped.

It first renames the table of jobs and a column of the runs. From then on no process of an earlier release can
read, claim or change a run, so nothing moves while the runs are converted, a batch to a transaction.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGBLOB

from queuety_celery.store.db import encryption
from queuety_celery.store.db.columns import Document, Encoded, JobDocument, Name, Text, seal, unseal
from queuety_celery.store.tables.migrations import earlier_formats
from queuety_celery.store.tables.migrations.earlier_formats import Json
from queuety_celery.values.formats import Damaged

revision = "0005"
down_revision = "0004"

BYTES = sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")
NAME = sa.LargeBinary().with_variant(sa.VARBINARY(800), "mysql", "mariadb")
DIGEST = sa.LargeBinary().with_variant(sa.VARBINARY(32), "mysql", "mariadb")

_RUNS_AT_ONCE = 500


def _table(name: str, /, *plain: str, **typed: Any) -> sa.TableClause:
    return sa.table(f"queuety_{name}", *map(sa.column, plain), *(sa.column(one, typed[one]) for one in typed))


_RUN_WORDS = ("id", "format", "status", "compensation", "step", "definition_hash", "parent_id")
_runs = _table("runs", *_RUN_WORDS, name=Name, step_name=Name, headers=Text, error=BYTES, details=BYTES)
_jobs = _table("jobs", "run_id", "id", "kind", details=JobDocument)
_events = _table("events", "run_id", "number", "kind", details=Document)
_blobs = _table("blobs", "run_id", "digest", "part", content=BYTES)
_snapshots = _table("snapshots", "run_id", "position", "status", "hook", step_name=Name, failure=Document)
_branches = _table("branches", "run_id", "position", output=BYTES)
_chunks = _table("chunks", "run_id", "step", "visit", "after_event")
_legs = _table("legs", "run_id", "leg_id", "activation", "position", "status", "undo_window", "has_news")
_watches = _table("watches", "run_id", "target_id")
_definitions = _table("definitions", "hash", "key_name", "copy", content=Encoded)
_LINK_WORDS = ("run_id", "visit", "target_id", "status", "priority", *earlier_formats.PLAIN_LINK)
_links = _table("links", *_LINK_WORDS, queue=Name, label=Text, headers=Text)


def upgrade() -> None:
    db, attributes = op.get_bind(), op.get_context().config.attributes  # type: ignore[union-attr]
    _require_keys(db)
    _shut_out_earlier_releases(db)
    _add_columns_and_indexes(db)
    _add_tables(db)
    _add_tables_for_new_features(db)
    db.exec_driver_sql("UPDATE queuety_tickets SET is_for_run = (SUBSTR(job_id, 1, 6) = 'start.')")
    if _convert_runs(db, attributes["save_progress"], attributes["report"]):
        for table in ("queuety_legs", "queuety_watches"):
            db.exec_driver_sql(f"DROP TABLE IF EXISTS {table}")


def _columns(db: sa.Connection, table: str) -> set[str]:
    return {column["name"] for column in sa.inspect(db).get_columns(table)}


def _indexes(db: sa.Connection, table: str) -> set[str | None]:
    return {index["name"] for index in sa.inspect(db).get_indexes(table)}


def _require_keys(db: sa.Connection) -> None:
    """Before anything changes, so that the earlier release can go on while a key is fetched."""
    keys = encryption.in_use.get()
    details = "ledger" if "ledger" in _columns(db, "queuety_runs") else "details"
    for table, column, where in (("runs", details, "1 = 1"), ("blobs", "content", "part = 0")):
        is_encrypted = f"{where} AND SUBSTR({column}, 1, 1) = x'ff'"
        query = f"SELECT DISTINCT SUBSTR({column}, 1, 6) FROM queuety_{table} WHERE {is_encrypted}"
        for start in map(bytes, db.exec_driver_sql(query).scalars()):
            if start.endswith(b"\x80") and not (keys and start[:5] in keys.prefixes):
                raise encryption.missing_key(start, has_others=bool(keys))


def _shut_out_earlier_releases(db: sa.Connection) -> None:
    if not sa.inspect(db).has_table("queuety_jobs"):
        db.exec_driver_sql("ALTER TABLE queuety_outbox RENAME TO queuety_jobs")
    db.exec_driver_sql("DROP TABLE IF EXISTS queuety_outbox")  # an empty one, if the migrations started over
    for table, old, new in (
        ("runs", "ledger", "details"),
        ("chunks", "activation", "visit"),
        ("relays", "seen_at", "beat_at"),
    ):
        if old in _columns(db, f"queuety_{table}"):
            db.exec_driver_sql(f"ALTER TABLE queuety_{table} RENAME COLUMN {old} TO {new}")
    if "format" in _columns(db, "queuety_relays"):
        db.exec_driver_sql("ALTER TABLE queuety_relays DROP COLUMN format")


def _add_columns_and_indexes(db: sa.Connection) -> None:
    for table, name, kind in (
        ("queuety_runs", "format", sa.Integer()),
        ("queuety_runs", "payload_digest", BYTES),
        ("queuety_runs", "has_lost_slots", sa.Integer()),
        ("queuety_snapshots", "hook", sa.String(12)),
        ("queuety_snapshots", "failure", BYTES),
        ("queuety_snapshots", "doubt", sa.String(16)),
        ("queuety_snapshots", "is_partial", sa.Boolean()),
        ("queuety_snapshots", "aggregate_key", BYTES),
        ("queuety_relays", "beat_every", sa.BigInteger()),
        ("queuety_workers", "beat_every", sa.BigInteger()),
        ("queuety_identity", "writer", sa.String(64)),
        ("queuety_identity", "writer_at", sa.BigInteger()),
        ("queuety_signals", "reply", BYTES),
        ("queuety_signals", "purged_at", sa.BigInteger()),
        ("queuety_tickets", "is_for_run", sa.Boolean()),
        ("queuety_tickets", "has_yielded", sa.Boolean()),
        ("queuety_allowances", "failures", sa.Integer()),
        ("queuety_allowances", "failed_at", sa.BigInteger()),
        ("queuety_allowances", "probe", sa.BigInteger()),
    ):
        if name not in _columns(db, table):
            op.add_column(table, sa.Column(name, kind))
    if "queuety_runs_definition" not in _indexes(db, "queuety_runs"):
        lengths: Json = {"mysql_length": 12, "mariadb_length": 12}
        op.create_index("queuety_runs_definition", "queuety_runs", ["definition_hash"], **lengths)
    for table, name, columns in (
        ("queuety_jobs", "queuety_jobs_check", ["status", "check_at"]),
        ("queuety_runs", "queuety_runs_finished", ["status", "finished_at"]),
        ("queuety_signals", "queuety_signals_unconsumed", ["consumed", "run_id"]),
    ):
        if name not in _indexes(db, table):
            op.create_index(name, table, columns)
    if "queuety_outbox_check" in _indexes(db, "queuety_jobs"):
        op.drop_index("queuety_outbox_check", "queuety_jobs")
    if "queuety_signals_once" not in _indexes(db, "queuety_signals"):
        op.create_index(
            "queuety_signals_once", "queuety_signals", ["run_id", "id_digest", "name"], unique=True
        )
    if "queuety_signals_id" in _indexes(db, "queuety_signals"):
        op.drop_index("queuety_signals_id", "queuety_signals")


def _add_tables(db: sa.Connection) -> None:
    _add_table(
        db,
        "queuety_catalog",
        *(sa.Column(name, NAME, primary_key=True) for name in ("code_base", "queue")),
        sa.Column("default_queue", NAME, nullable=False),
        *(sa.Column(name, BYTES, nullable=False) for name in ("handlers", "workflows")),
        sa.Column("published_at", sa.BigInteger(), nullable=False),
    )
    _add_table(
        db,
        "queuety_purged_keys",
        sa.Column("key_digest", DIGEST, primary_key=True),
        sa.Column("name", NAME, primary_key=True),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("workflow_id", "purged_at")),
        sa.Column("payload_digest", BYTES),
        sa.Index("queuety_purged_keys_run", "workflow_id"),
        sa.Index("queuety_purged_keys_age", "purged_at"),
    )
    _add_table(
        db,
        "queuety_stray_branches",
        *(
            sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False)
            for name in ("run_id", "visit")
        ),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        *(sa.Column(name, BYTES) for name in ("item", "output", "error")),
    )
    _add_table(
        db,
        "queuety_definitions",
        sa.Column("hash", sa.String(64), primary_key=True, autoincrement=False),
        sa.Column("key_name", sa.String(8), primary_key=True, autoincrement=False),
        sa.Column("copy", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("content", BYTES, nullable=False),
    )
    _add_table(
        db,
        "queuety_links",
        *(
            sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False)
            for name in ("run_id", "visit", "target_id")
        ),
        sa.Column("status", sa.String(8), nullable=False),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("position", "undo_window")),
        *(sa.Column(name, sa.Boolean(), nullable=False) for name in ("is_part", "has_news")),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("priority", sa.String(8), nullable=False),
        sa.Column("label", BYTES, nullable=False),
        sa.Column("headers", BYTES),
        sa.Index("queuety_links_news", "run_id", "has_news"),
        sa.Index("queuety_links_status", "run_id", "status", "visit", "position"),
        sa.Index("queuety_links_target", "target_id"),
    )


def _add_tables_for_new_features(db: sa.Connection) -> None:
    def key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
        return sa.Column(name, kind, primary_key=True, autoincrement=False)

    def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names]

    _add_table(
        db,
        "queuety_checkpoints",
        *(key("run_id"), key("job_id", sa.String(48))),
        *(*required(sa.BigInteger, "claim", "number"), *required(BYTES, "content")),
    )
    _add_table(
        db,
        "queuety_rounds",
        *(key("run_id"), key("last_event"), *required(sa.BigInteger, "last_visit", "ended_at")),
        sa.Index("queuety_rounds_ended", "ended_at"),
    )
    _add_table(
        db,
        "queuety_schedules",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *(*required(DIGEST, "key_digest"), *required(BYTES, "given_key", "rule", "progress", "launch")),
        *(sa.Column("headers", BYTES), sa.Column("definition_hash", sa.String(64))),
        *(*required(sa.Boolean, "is_waiting"), sa.Column("check_at", sa.BigInteger())),
        *(sa.Column("declared_by", NAME), sa.Column("declared_at", sa.BigInteger())),
        sa.Index("queuety_schedules_key", "key_digest", unique=True),
        sa.Index("queuety_schedules_check", "check_at"),
        sa.Index("queuety_schedules_declared", "declared_by"),
        sa.Index("queuety_schedules_definition", "definition_hash"),
        sqlite_autoincrement=True,
    )
    _add_table(
        db,
        "queuety_failures",
        *(key("run_id"), key("number"), *required(sa.BigInteger, "failed_at")),
        *required(NAME, "workflow", "step", "error"),
        sa.Index("queuety_failures_time", "failed_at"),
    )
    _add_table(db, "queuety_backfills", key("schedule_id"), key("is_held", sa.Boolean), key("tick"))


def _add_table(db: sa.Connection, name: str, *parts: Any, **options: Any) -> None:
    table = sa.Table(name, sa.MetaData(), *parts, mysql_engine="InnoDB", **options)
    table.create(db, checkfirst=True)
    for index in table.indexes:
        index.create(db, checkfirst=True)


def _convert_runs(
    db: sa.Connection, save_progress: Callable[[], None], report: Callable[[str], None]
) -> bool:
    """False if some run is damaged, and was left as it is."""
    is_old = _runs.c.format.is_(None)
    total, done, last_id, is_whole = db.scalar(sa.select(sa.func.count()).where(is_old)), 0, 0, True
    definitions: dict[str, Json] = {}
    page = sa.select(_runs.c.id).where(is_old).order_by(_runs.c.id).limit(_RUNS_AT_ONCE)
    while run_ids := db.scalars(page.where(_runs.c.id > last_id)).all():
        converted = []
        for run in _read(db, run_ids):
            try:
                converted.append(_convert(db, run, definitions))
            except (Damaged, LookupError, TypeError, ValueError, AttributeError) as error:
                is_whole = False
                report(f"Workflow {run['id']} is damaged ({type(error).__name__}), and was left as it is.")
        _write(db, converted)
        save_progress()
        done, last_id = done + len(run_ids), run_ids[-1]
        report(f"Converted {done:,} of {total:,} runs.")
    return is_whole


def _read(db: sa.Connection, run_ids: Sequence[int]) -> list[Json]:
    """The runs in the shape of an export, with what may be damaged still packed."""
    rows = db.execute(sa.select(_runs).where(_runs.c.id.in_(run_ids)).order_by(_runs.c.id))
    runs = [dict(row) for row in rows.mappings()]
    queries = {
        "jobs": sa.select(_jobs.c.run_id, _jobs.c.id, _jobs.c.kind, sa.type_coerce(_jobs.c.details, BYTES)),
        "snapshots": sa.select(
            _snapshots.c.run_id, _snapshots.c.position, _snapshots.c.status, _snapshots.c.step_name
        ).where((_snapshots.c.position < 0) | (_snapshots.c.status == "failed")),
        "branches": sa.select(_branches).where(_branches.c.output.is_not(None)),
        "chunks": sa.select(_chunks.c.run_id, _chunks.c.visit.label("activation"))
        .where(_chunks.c.after_event.is_(None))
        .distinct(),
        "legs": sa.select(_legs),
        "watches": sa.select(_watches),
    }
    for name, query in queries.items():
        by_run = defaultdict(list)
        for row in db.execute(query.where(query.selected_columns.run_id.in_(run_ids))).mappings():
            by_run[row["run_id"]].append(dict(row))
        for run in runs:
            run[name] = by_run[run["id"]]
    return runs


def _events_of(db: sa.Connection, run: Json, kinds: Collection[str] | None) -> list[Json]:
    query = sa.select(_events).where(_events.c.run_id == run["id"]).order_by(_events.c.number)
    query = query.where(_events.c.kind.in_(kinds)) if kinds else query
    return [dict(row) for row in db.execute(query).mappings()]


def _convert(db: sa.Connection, run: Json, definitions: dict[str, Json]) -> Json:
    run["ledger"], run["child"] = unseal(run["details"]), None
    ledger = json.loads(run["ledger"])
    # A child is newer than its parent, and so is not converted yet.
    if child_id := ledger["visit"].get("child_id"):
        for child in _read(db, [child_id]):
            run["child"] = {**child, "ledger": unseal(child["details"])}
    run["watches"] = [row["target_id"] for row in run["watches"]]
    run["branches"] = [{**row, "output": unseal(row["output"])} for row in run["branches"]]
    run["jobs"] = [job for job in map(_opened, run["jobs"]) if job]
    if run["definition_hash"] not in definitions:
        definitions[run["definition_hash"]] = _store_definition(db, run)
    plan = definitions[run["definition_hash"]]
    address = {"queue": plan.get("queue") or "", "priority": plan.get("priority", "normal")}
    address |= {"label": f"{run['name']}.wake", "headers": run["headers"]}
    parent_id = ledger["ancestors"][-1] if ledger.get("ancestors") else None
    new = earlier_formats.convert(run, partial(_events_of, db))
    return {**run, **new, "address": address, "parent_id": parent_id}


def _opened(job: Json) -> Json | None:
    """None for a damaged job, which stays as it is."""
    try:
        details = JobDocument().process_result_value(job["details"], None)
    except Damaged:
        return None
    if isinstance(details, dict) and "encrypted" in details:
        JobDocument.decrypt(details["encrypted"])  # which raises, and names the key
    return {**job, "details": details} if isinstance(details, dict) else None


def _blob_names(digest: str) -> list[str]:
    keys = encryption.in_use.get()
    return [digest, *(keys.conceal_under_each(digest) if keys else ())]


def _store_definition(db: sa.Connection, run: Json) -> Json:
    """Copy the run's definition to the new table, unless it is there. Returns its options."""
    digest, keys = run["definition_hash"], encryption.in_use.get()
    text = db.scalar(sa.select(_definitions.c.content).where(_definitions.c.hash == digest))
    if text is None:
        parts = sa.select(_blobs.c.content).where(_blobs.c.run_id == run["id"]).order_by(_blobs.c.part)
        copies = (b"".join(db.scalars(parts.where(_blobs.c.digest == name))) for name in _blob_names(digest))
        text = unseal(max(copies, key=len))
        if sha256(text.encode("utf-8", "surrogatepass")).hexdigest() != digest:
            raise Damaged("its definition does not have its hash")
        key_name = keys.names[0] if keys else ""
        db.execute(_definitions.insert().values(hash=digest, key_name=key_name, copy=0, content=text))
    return {key: value for key, value in json.loads(text).items() if key in ("queue", "priority")}


def _update(db: sa.Connection, table: sa.TableClause, key: Sequence[str], rows: Sequence[Json]) -> None:
    if rows:
        statement = table.update().where(*(table.c[name] == sa.bindparam(f"of_{name}") for name in key))
        values = [{f"of_{name}" if name in key else name: row[name] for name in row} for row in rows]
        db.execute(statement, values)


def _write(db: sa.Connection, runs: Sequence[Json]) -> None:
    def rows(name: str, *columns: str) -> list[Json]:
        found = [(run["id"], row) for run in runs for row in run[name]]
        return [{"run_id": run_id, **{one: row[one] for one in columns}} for run_id, row in found]

    details = [{"id": run["id"], "format": 3, "details": seal(run["details"])} for run in runs]
    _update(db, _runs, ["id"], details)
    _update(db, _jobs, ["run_id", "id"], rows("jobs", "id", "kind", "details"))
    _update(db, _snapshots, ["run_id", "position"], rows("snapshots", "position", "hook", "failure"))
    _update(db, _chunks, ["run_id", "visit"], rows("chunks", "visit", "after_event"))
    branches = rows("branches", "position", "output")
    branches = [{**row, "output": seal(json.dumps(row["output"], ensure_ascii=False))} for row in branches]
    _update(db, _branches, ["run_id", "position"], branches)
    if links := [{"run_id": run["id"], **link, **run["address"]} for run in runs for link in run["links"]]:
        db.execute(_links.insert(), links)
    _link_released_children(db, [run for run in runs if run["parent_id"]])
    for digest in {run["definition_hash"] for run in runs}:
        run_ids = [run["id"] for run in runs if run["definition_hash"] == digest]
        names = _blob_names(digest)
        db.execute(_blobs.delete().where(_blobs.c.run_id.in_(run_ids), _blobs.c.digest.in_(names)))


def _link_released_children(db: sa.Connection, children: Sequence[Json]) -> None:
    """A parent used to keep no record of a child that it had left behind."""
    if not children:
        return
    is_owned = _links.c.target_id.in_([child["id"] for child in children]) & (_links.c.status != "awaited")
    linked = set(db.scalars(sa.select(_links.c.target_id).where(is_owned)))
    parent_ids = {child["parent_id"] for child in children}
    parents = set(db.scalars(sa.select(_runs.c.id).where(_runs.c.id.in_(parent_ids))))
    link = {**earlier_formats.PLAIN_LINK, "visit": 0, "status": "released"}
    if rows := [
        {"run_id": child["parent_id"], "target_id": child["id"], **link, **child["address"]}
        for child in children
        if child["id"] not in linked and child["parent_id"] in parents
    ]:
        db.execute(_links.insert(), rows)
