"""What finding runs needs. It can be repeated after a crash."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    db = op.get_bind()
    present = {index["name"] for index in sa.inspect(db).get_indexes("queuety_runs")}
    if "queuety_runs_key_start" not in present:
        op.create_index(
            "queuety_runs_key_start",
            "queuety_runs",
            ["idempotency_key"],
            mysql_length=100,
            mariadb_length=100,
        )
    if "queuety_runs_created" not in present:
        op.create_index("queuety_runs_created", "queuety_runs", ["created_at"])
    search = sa.Table(
        "queuety_search",
        sa.MetaData(),
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("place", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("term", sa.LargeBinary().with_variant(sa.VARBINARY(16), "mysql", "mariadb")),
        sa.Index("queuety_search_term", "term", "run_id"),
        mysql_engine="InnoDB",
    )
    search.create(db, checkfirst=True)
    for index in search.indexes:
        index.create(db, checkfirst=True)
