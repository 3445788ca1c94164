"""Runs' headers, and what encryption needs. It can be repeated after a crash."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGBLOB

revision = "0003"
down_revision = "0002"

BYTES = sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")


def upgrade() -> None:
    db = op.get_bind()
    # Nullable, because processes of the first release write rows without them.
    for table, name in (("queuety_runs", "headers"), ("queuety_workers", "key_names")):
        if name not in {column["name"] for column in sa.inspect(db).get_columns(table)}:
            op.add_column(table, sa.Column(name, BYTES))
    sa.Table(
        "queuety_hash_keys",
        sa.MetaData(),
        sa.Column("key_name", sa.String(8), primary_key=True, autoincrement=False),
        sa.Column("secret", BYTES, nullable=False),
        sa.Column("since", sa.BigInteger(), nullable=False),
        mysql_engine="InnoDB",
    ).create(db, checkfirst=True)
