"""The first tables."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGBLOB

revision = "0001"
down_revision = None

BYTES = sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")
NAME = sa.LargeBinary().with_variant(sa.VARBINARY(800), "mysql", "mariadb")
DIGEST = sa.LargeBinary().with_variant(sa.VARBINARY(32), "mysql", "mariadb")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    metadata = sa.MetaData()
    sa.Table(
        "queuety_runs",
        metadata,
        sa.Column("id", SERIAL, primary_key=True),
        sa.Column("name", NAME, nullable=False),
        sa.Column("status", sa.String(24), nullable=False),
        sa.Column("compensation", sa.String(12)),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("step_name", NAME),
        sa.Column("total_steps", sa.Integer(), nullable=False),
        sa.Column("definition_hash", sa.String(64), nullable=False),
        sa.Column("definition_version", NAME),
        sa.Column("key_digest", DIGEST, nullable=False),
        sa.Column("idempotency_key", BYTES),
        sa.Column("parent_id", sa.BigInteger()),
        sa.Column("error", BYTES),
        sa.Column("state", BYTES, nullable=False),
        sa.Column("ledger", BYTES, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("finished_at", sa.BigInteger()),
        sa.Index("queuety_runs_compensation", "compensation"),
        sa.Index("queuety_runs_key", "key_digest", "name", unique=True),
        sa.Index("queuety_runs_name", "name"),
        sa.Index("queuety_runs_parent", "parent_id"),
        sa.Index("queuety_runs_status", "status"),
        sa.Index("queuety_runs_name_status", "name", "status"),
        mysql_engine="InnoDB",
        sqlite_autoincrement=True,
    )
    sa.Table(
        "queuety_outbox",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("id", sa.String(48), primary_key=True, autoincrement=False),
        sa.Column("kind", sa.String(12), nullable=False),
        sa.Column("status", sa.String(8), nullable=False),
        sa.Column("check_at", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("priority", sa.String(8), nullable=False),
        sa.Column("task_number", sa.BigInteger(), nullable=False),
        sa.Column("details", BYTES, nullable=False),
        sa.Column("claim", sa.BigInteger()),
        sa.Column("worker", BYTES),
        sa.Column("task_id", BYTES),
        sa.Column("progress", BYTES),
        sa.Index("queuety_outbox_check", "status", "check_at"),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_events",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("details", BYTES, nullable=False),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_blobs",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("digest", sa.String(64), primary_key=True, autoincrement=False),
        sa.Column("part", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("content", BYTES, nullable=False),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_branches",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("item", BYTES),
        sa.Column("output", BYTES),
        sa.Column("error", BYTES),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_snapshots",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("position", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("status", sa.String(8), nullable=False),
        sa.Column("step_name", NAME, nullable=False),
        sa.Column("handler", NAME, nullable=False),
        sa.Column("state", BYTES, nullable=False),
        sa.Column("error", BYTES),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_signals",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("id_digest", DIGEST, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("data", BYTES, nullable=False),
        sa.Column("rejects", sa.Boolean(), nullable=False),
        sa.Column("consumed", sa.Boolean(), nullable=False),
        sa.Index("queuety_signals_id", "run_id", "id_digest", unique=True),
        sa.Index("queuety_signals_waiting", "run_id", "consumed", "number"),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_watches",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("target_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("wake", BYTES, nullable=False),
        sa.Index("queuety_watches_target", "target_id"),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_chunks",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("step", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("activation", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("content", BYTES, nullable=False),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_artifacts",
        metadata,
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("name", NAME, primary_key=True, autoincrement=False),
        sa.Column("kind", NAME, nullable=False),
        sa.Column("body", BYTES, nullable=False),
        sa.Column("step_name", NAME),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_relays",
        metadata,
        sa.Column("name", NAME, primary_key=True, autoincrement=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
        mysql_engine="InnoDB",
    )
    sa.Table(
        "queuety_lanes",
        metadata,
        sa.Column("queue", NAME, primary_key=True, autoincrement=False),
        sa.Column("priority", sa.String(8), primary_key=True, autoincrement=False),
        sa.Column("probed_at", sa.BigInteger(), nullable=False),
        sa.Column("unanswered", sa.Integer(), nullable=False),
        mysql_engine="InnoDB",
    )
    for table in metadata.sorted_tables:
        table.create(op.get_bind(), checkfirst=True)
        for index in table.indexes:
            index.create(op.get_bind(), checkfirst=True)
