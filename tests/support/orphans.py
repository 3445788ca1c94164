from sqlalchemy import func, select

from queuety_celery.store.tables import schema


def orphans(engine):
    """How many rows refer to a run that is gone, by column. Empty if none do."""
    columns = [
        column
        for table in schema.metadata.sorted_tables
        for column in table.c
        if column.name in ("run_id", "target_id")
    ]
    # What a run shares with its legs is under the negative of its id.
    columns = [func.abs(column) if column is schema.blobs.c.run_id else column for column in columns]
    with engine.connect() as db:
        counts = {
            str(column): db.scalar(select(func.count()).where(column.not_in(select(schema.runs.c.id))))
            for column in columns
        }
    return {column: count for column, count in counts.items() if count}


def rows_of(engine, first_id, last_id):
    """Every row of these runs, by table."""
    found = {}
    with engine.connect() as db:
        for table in schema.metadata.sorted_tables:
            key = table.c.id if table is schema.runs else table.c.get("run_id")
            if key is not None:
                query = select(table).where(key.between(first_id, last_id)).order_by(*table.primary_key)
                found[table.name] = db.execute(query).all()
    return found
