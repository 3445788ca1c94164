"""The tables as the code expects them. A test checks that the migrations build exactly this.

There are no foreign keys: every write holds its run's row lock already, and they would add more locks.
"""

import secrets
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Connection, Index, Integer, MetaData, String, Table

from ..db.columns import (
    Digest,
    Document,
    Encoded,
    EventDocument,
    Headers,
    HexDigest,
    JobDocument,
    Name,
    PlainDocument,
    PrivateName,
    PrivateText,
    ShortDigest,
    Text,
)
from ..db.dialects import BYTES, SERIAL
from ..db.version import REVISION, VERSION_TABLE

metadata = MetaData()


def _table(name: str, *parts: Any, **options: Any) -> Table:
    return Table(f"queuety_{name}", metadata, *parts, mysql_engine="InnoDB", **options)


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


runs = _table(
    "runs",
    Column("id", SERIAL, primary_key=True),
    _required("name", Name),
    _required("status", String(24)),
    Column("compensation", String(12)),
    _required("revision", BigInteger),
    _required("step", Integer),
    Column("step_name", Name),
    _required("total_steps", Integer),
    _required("definition_hash", String(64)),
    Column("definition_version", PrivateName),
    _required("key_digest", Digest),
    Column("idempotency_key", PrivateText),
    Column("parent_id", BigInteger),
    Column("error", PrivateText),
    _required("state", Document),
    _required("details", Encoded),
    _required("created_at", BigInteger),
    Column("finished_at", BigInteger),
    Column("headers", Headers),
    Column("format", Integer),
    Column("payload_digest", Encoded),
    Column("has_lost_slots", Integer),
    Index("queuety_runs_key", "key_digest", "name", unique=True),
    Index("queuety_runs_name", "name"),
    Index("queuety_runs_status", "status"),
    Index("queuety_runs_name_status", "name", "status"),
    Index("queuety_runs_compensation", "compensation"),
    Index("queuety_runs_parent", "parent_id"),
    Index("queuety_runs_key_start", "idempotency_key", mysql_length=100, mariadb_length=100),
    Index("queuety_runs_created", "created_at"),
    Index("queuety_runs_finished", "status", "finished_at"),
    Index("queuety_runs_definition", "definition_hash", mysql_length=12, mariadb_length=12),
    sqlite_autoincrement=True,
)

# What is left of a purged run that had an idempotency key.
purged_keys = _table(
    "purged_keys",
    _key("key_digest", Digest),
    _key("name", Name),
    _required("workflow_id", BigInteger),
    _required("purged_at", BigInteger),
    Column("payload_digest", Encoded),
    Index("queuety_purged_keys_run", "workflow_id"),
    Index("queuety_purged_keys_age", "purged_at"),
)

# The key's name is empty for a copy that is not encrypted.
definitions = _table(
    "definitions",
    _key("hash", String(64)),
    _key("key_name", String(8)),
    _key("copy"),
    _required("content", Encoded),
)

# The outbox. The transaction that decides on the work writes its job, the relay publishes it,
# a worker leases it, and the transaction that records the work deletes it.
jobs = _table(
    "jobs",
    _key("run_id"),
    _key("id", String(48)),
    _required("kind", String(12)),
    _required("status", String(8)),
    _required("check_at", BigInteger),
    _required("due_at", BigInteger),
    _required("attempt", Integer),
    _required("queue", Name),
    _required("priority", String(8)),
    _required("task_number", BigInteger),
    _required("details", JobDocument),
    Column("claim", BigInteger),
    Column("worker", Text),
    Column("task_id", Text),
    Column("progress", Encoded),
    Index("queuety_jobs_check", "status", "check_at"),
)

# A row for each path of a run's search_by. The term is a hash of the path and its value, if it has one.
search = _table(
    "search",
    _key("run_id"),
    _key("place", Integer),
    Column("term", ShortDigest),
    Index("queuety_search_term", "term", "run_id"),
)

events = _table(
    "events",
    _key("run_id"),
    _key("number"),
    _required("kind", String(32)),
    _required("created_at", BigInteger),
    _required("details", EventDocument),
)

# A row for each attempt_failed event, so that failures are found by their time with no index on all events.
failures = _table(
    "failures",
    _key("run_id"),
    _key("number"),
    _required("failed_at", BigInteger),
    _required("workflow", Name),
    _required("step", Name),
    _required("error", Name),
    Index("queuety_failures_time", "failed_at"),
)

blobs = _table(
    "blobs",
    _key("run_id"),
    _key("digest", String(64)),
    _key("part", Integer),
    _required("content", BYTES),
)

branches = _table(
    "branches",
    _key("run_id"),
    _key("position", Integer),
    Column("item", Encoded),
    Column("output", Document),
    Column("error", PrivateText),
)

# The branches that succeeded after their step had enough, and those in doubt, which have no output.
stray_branches = _table(
    "stray_branches",
    _key("run_id"),
    _key("visit"),
    _key("position", Integer),
    Column("item", Encoded),
    Column("output", Encoded),
    Column("error", PrivateText),
)

# From a run to each of its legs and children, and to the runs that it waits for.
links = _table(
    "links",
    _key("run_id"),
    _key("visit"),
    _key("target_id"),
    _required("status", String(8)),
    _required("position", Integer),
    _required("undo_window", Integer),
    _required("is_part", Boolean),
    _required("has_news", Boolean),
    _required("queue", Name),
    _required("priority", String(8)),
    _required("label", Text),
    Column("headers", Headers),
    Index("queuety_links_news", "run_id", "has_news"),
    Index("queuety_links_status", "run_id", "status", "visit", "position"),
    Index("queuety_links_target", "target_id"),
)

# The compensations and hooks that a run may owe. They run from the highest position down.
snapshots = _table(
    "snapshots",
    _key("run_id"),
    _key("position"),
    _required("status", String(8)),
    _required("step_name", Name),
    _required("handler", Name),
    _required("state", Document),
    Column("error", PrivateText),
    Column("hook", String(12)),
    Column("failure", Document),
    Column("doubt", String(16)),
    Column("is_partial", Boolean),
    Column("aggregate_key", PrivateText),
    Index("queuety_snapshots_owed", "run_id", "status", "position"),
)

signals = _table(
    "signals",
    _key("run_id"),
    _key("number"),
    _required("id_digest", Digest),
    _required("name", PrivateName),
    _required("data", Encoded),
    _required("rejects", Boolean),
    _required("consumed", Boolean),
    Column("signal_id", PrivateText),
    Column("match_key", BigInteger),
    Column("reply", Document),
    Column("purged_at", BigInteger),
    Index("queuety_signals_once", "run_id", "id_digest", "name", unique=True),
    Index("queuety_signals_waiting", "run_id", "consumed", "number"),
    Index("queuety_signals_unconsumed", "consumed", "run_id"),
    Index("queuety_signals_match", "run_id", "consumed", "name", "match_key", "number"),
)

# Signals for a run that has not been dispatched yet.
held_signals = _table(
    "held_signals",
    Column("id", SERIAL, primary_key=True),
    _required("key_digest", Digest),
    _required("workflow", Name),
    _required("name", PrivateName),
    Column("data", Encoded),
    Column("signal_id", PrivateText),
    _required("token", String(32)),
    _required("held_at", BigInteger),
    _required("expires_at", BigInteger),
    _required("check_at", BigInteger),
    Index("queuety_held_signals_key", "key_digest", "workflow"),
    Index("queuety_held_signals_check", "check_at"),
    sqlite_autoincrement=True,
)

limits = _table(
    "limits", _key("name", Name), _required("declared", PlainDocument), _required("override", PlainDocument)
)

# A limit's counts for one value of its `per`. The row's lock guards them, its tickets and its claims.
allowances = _table(
    "allowances",
    _key("id", String(32)),
    _required("limit_name", Name),
    _required("running", Integer),
    _required("waiting", Integer),
    _required("queued", Integer),
    _required("claims", Integer),
    _required("turns", PlainDocument),
    Column("check_at", BigInteger),
    Column("failures", Integer),
    Column("failed_at", BigInteger),
    Column("probe", BigInteger),
    Index("queuety_allowances_limit", "limit_name"),
    Index("queuety_allowances_check", "check_at"),
)

# A job or a run that holds slots or waits for them has a ticket, with a row for each allowance.
tickets = _table(
    "tickets",
    _key("run_id"),
    _key("number"),
    _key("allowance", String(32)),
    _required("limit_name", Name),
    _required("job_id", String(48)),
    _required("size", Integer),
    _required("status", String(8)),
    _required("priority", Integer),
    _required("since", BigInteger),
    Column("turn", BigInteger),
    Column("line", String(32)),
    Column("share", String(32)),
    Column("is_for_run", Boolean),
    Column("has_yielded", Boolean),
    Index("queuety_tickets_queue", "allowance", "status", "priority", "turn", "since"),
    Index("queuety_tickets_line", "line", "since"),
    Index("queuety_tickets_share", "share", "turn"),
)

# What counts against a rate: from a ticket's release until one period after its claim.
claims = _table(
    "claims",
    _key("ticket"),
    _key("allowance", String(32)),
    Column("claimed_at", BigInteger),
    Index("queuety_claims_allowance", "allowance", "claimed_at"),
)

debounces = _table(
    "debounces",
    _key("id", HexDigest),
    Column("latest_run", BigInteger),
    Index("queuety_debounces_run", "latest_run"),
)


chunks = _table(
    "chunks",
    _key("run_id"),
    _key("step", Integer),
    _key("visit"),
    _key("number"),
    _required("content", Encoded),
    Column("after_event", BigInteger),
)

artifacts = _table(
    "artifacts",
    _key("run_id"),
    _key("name", PrivateName),
    _required("kind", PrivateName),
    _required("body", Encoded),
    Column("step_name", Name),
    _required("updated_at", BigInteger),
)

# The number counts the saves of one claim.
checkpoints = _table(
    "checkpoints",
    _key("run_id"),
    _key("job_id", String(48)),
    _required("claim", BigInteger),
    _required("number", BigInteger),
    _required("content", Encoded),
)

# The rounds that have ended, and whose history has not been purged.
rounds = _table(
    "rounds",
    _key("run_id"),
    _key("last_event"),
    _required("last_visit", BigInteger),
    _required("ended_at", BigInteger),
    Index("queuety_rounds_ended", "ended_at"),
)

schedules = _table(
    "schedules",
    Column("id", SERIAL, primary_key=True),
    _required("key_digest", Digest),
    _required("given_key", PrivateText),
    _required("rule", PlainDocument),
    _required("progress", PlainDocument),
    _required("launch", Document),
    Column("headers", Headers),
    Column("definition_hash", String(64)),
    _required("is_waiting", Boolean),
    Column("check_at", BigInteger),
    Column("declared_by", Name),
    Column("declared_at", BigInteger),
    Index("queuety_schedules_key", "key_digest", unique=True),
    Index("queuety_schedules_check", "check_at"),
    Index("queuety_schedules_declared", "declared_by"),
    Index("queuety_schedules_definition", "definition_hash"),
    sqlite_autoincrement=True,
)

# The ticks that a backfill has queued. A pause holds those that are there.
backfills = _table("backfills", _key("schedule_id"), _key("is_held", Boolean), _key("tick"))

# The more relays or workers there are, the less often each beats. So a row says when to expect the next beat.
relays = _table(
    "relays", _key("name", Name), _required("beat_at", BigInteger), Column("beat_every", BigInteger)
)

# A row for each `celery worker`.
workers = _table(
    "workers",
    _key("id", String(32)),
    _required("name", Text),
    _required("queues", PlainDocument),
    _required("format", Integer),
    _required("pool", Name),
    _required("concurrency", Integer),
    _required("seen_at", BigInteger),
    Column("key_names", PlainDocument),
    Column("beat_every", BigInteger),
)

# What the workers of each code base on each queue have, as the last of them to start has said.
catalog = _table(
    "catalog",
    _key("code_base", Name),
    _key("queue", Name),
    _required("default_queue", Name),
    _required("handlers", PlainDocument),
    _required("workflows", Document),
    _required("published_at", BigInteger),
)

# One row. Messages carry a hash of its token. In a Galera cluster, it names the node that is in use.
identity = _table(
    "identity",
    _key("id", Integer),
    _required("token", String(32)),
    Column("shared_queue", Name),
    Column("shared_at", BigInteger),
    Column("writer", String(64)),
    Column("writer_at", BigInteger),
)

# The secret under which keys and search values are hashed, encrypted once under each encryption key.
hash_keys = _table(
    "hash_keys", _key("key_name", String(8)), _required("secret", BYTES), _required("since", BigInteger)
)

lanes = _table(
    "lanes",
    _key("queue", Name),
    _key("priority", String(8)),
    _required("probed_at", BigInteger),
    _required("unanswered", Integer),
)


def create_all(db: Connection) -> None:
    """What the migrations would build, quickly, for a database that is thrown away afterwards."""
    metadata.create_all(db, checkfirst=False)
    db.execute(identity.insert().values(id=1, token=secrets.token_hex(16)))
    db.exec_driver_sql(f"CREATE TABLE {VERSION_TABLE} AS SELECT '{REVISION:04}' AS version_num")
