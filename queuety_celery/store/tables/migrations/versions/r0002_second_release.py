"""What the second release adds. Each part skips what is there, so it can be repeated after a crash."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGBLOB

revision = "0002"
down_revision = "0001"

BYTES = sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")
NAME = sa.LargeBinary().with_variant(sa.VARBINARY(800), "mysql", "mariadb")
DIGEST = sa.LargeBinary().with_variant(sa.VARBINARY(32), "mysql", "mariadb")


def upgrade() -> None:
    _add_column("queuety_signals", "signal_id", BYTES)
    _add_column("queuety_signals", "match_key", sa.BigInteger())
    _add_index(
        "queuety_signals", "queuety_signals_match", "run_id", "consumed", "name", "match_key", "number"
    )
    _add_index("queuety_snapshots", "queuety_snapshots_owed", "run_id", "status", "position")
    _add_column("queuety_relays", "format", sa.Integer())
    _add_column("queuety_chunks", "after_event", sa.BigInteger())
    _add_table(
        "queuety_legs",
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("leg_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("activation", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("status", sa.String(8), nullable=False),
        sa.Column("undo_window", sa.Integer(), nullable=False),
        sa.Column("has_news", sa.Boolean(), nullable=False),
        sa.Index("queuety_legs_news", "run_id", "has_news"),
        sa.Index("queuety_legs_status", "run_id", "status", "activation", "position"),
        sa.Index("queuety_legs_leg", "leg_id"),
    )
    _add_table(
        "queuety_held_signals",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("key_digest", DIGEST, nullable=False),
        sa.Column("workflow", NAME, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("data", BYTES),
        sa.Column("signal_id", BYTES),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("held_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("check_at", sa.BigInteger(), nullable=False),
        sa.Index("queuety_held_signals_key", "key_digest", "workflow"),
        sa.Index("queuety_held_signals_check", "check_at"),
        sqlite_autoincrement=True,
    )
    _add_table(
        "queuety_identity",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("shared_queue", NAME),
        sa.Column("shared_at", sa.BigInteger()),
    )
    if op.get_bind().scalar(sa.text("SELECT id FROM queuety_identity")) is None:
        op.execute(f"INSERT INTO queuety_identity (id, token) VALUES (1, '{secrets.token_hex(16)}')")
    _add_table(
        "queuety_workers",
        sa.Column("id", sa.String(32), primary_key=True, autoincrement=False),
        sa.Column("name", BYTES, nullable=False),
        sa.Column("queues", BYTES, nullable=False),
        sa.Column("format", sa.Integer(), nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
    )
    _add_limits()


def _add_limits() -> None:
    _add_table(
        "queuety_limits",
        sa.Column("name", NAME, primary_key=True, autoincrement=False),
        sa.Column("declared", BYTES, nullable=False),
        sa.Column("override", BYTES, nullable=False),
    )
    _add_table(
        "queuety_allowances",
        sa.Column("id", sa.String(32), primary_key=True, autoincrement=False),
        sa.Column("limit_name", NAME, nullable=False),
        *(
            sa.Column(name, sa.Integer(), nullable=False)
            for name in ("running", "waiting", "queued", "claims")
        ),
        sa.Column("turns", BYTES, nullable=False),
        sa.Column("check_at", sa.BigInteger()),
        sa.Index("queuety_allowances_limit", "limit_name"),
        sa.Index("queuety_allowances_check", "check_at"),
    )
    _add_table(
        "queuety_tickets",
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("allowance", sa.String(32), primary_key=True, autoincrement=False),
        sa.Column("limit_name", NAME, nullable=False),
        sa.Column("job_id", sa.String(48), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("status", sa.String(8), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("since", sa.BigInteger(), nullable=False),
        sa.Column("turn", sa.BigInteger()),
        sa.Column("line", sa.String(32)),
        sa.Column("share", sa.String(32)),
        sa.Index("queuety_tickets_queue", "allowance", "status", "priority", "turn", "since"),
        sa.Index("queuety_tickets_line", "line", "since"),
        sa.Index("queuety_tickets_share", "share", "turn"),
    )
    _add_table(
        "queuety_claims",
        sa.Column("ticket", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("allowance", sa.String(32), primary_key=True, autoincrement=False),
        sa.Column("claimed_at", sa.BigInteger()),
        sa.Index("queuety_claims_allowance", "allowance", "claimed_at"),
    )
    _add_table(
        "queuety_debounces",
        sa.Column("id", sa.String(32), primary_key=True, autoincrement=False),
        sa.Column("latest_run", sa.BigInteger()),
        sa.Index("queuety_debounces_run", "latest_run"),
    )


def _add_column(table: str, name: str, kind: Any) -> None:
    """Always nullable, because processes of the first release write rows without it."""
    if name not in {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}:
        op.add_column(table, sa.Column(name, kind))


def _add_index(table: str, name: str, *columns: str) -> None:
    if name not in {index["name"] for index in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.create_index(name, table, list(columns))


def _add_table(name: str, *parts: Any, **options: Any) -> None:
    table = sa.Table(name, sa.MetaData(), *parts, mysql_engine="InnoDB", **options)
    table.create(op.get_bind(), checkfirst=True)
    for index in table.indexes:
        index.create(op.get_bind(), checkfirst=True)
