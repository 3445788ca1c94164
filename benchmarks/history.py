"""Fills a MariaDB database with copies of a real finished run and a real sleeping one, inside the server."""

from queuety_celery.store.tables import schema
from tests.support.waiting import wait_for

RUNS_PER_INSERT = 50_000


def fill(rig, finished, sleeping):
    """The database must be empty, with a worker running."""
    queuety = rig.queuety
    done = queuety.workflow("sequence").then("count").dispatch({"total": 0})
    asleep = queuety.workflow("campaign").delay(days=30).then("count").dispatch({"total": 0})
    wait_for(lambda: queuety.workflow_status(done).status == "completed")
    _copy(rig, done, asleep + 1, finished)
    _copy(rig, asleep, asleep + 1 + finished, sleeping)


def _copy(rig, source, first_id, count):
    tables = [schema.runs, *(table for table in schema.metadata.sorted_tables if "run_id" in table.c)]
    for start in range(first_id, first_id + count, RUNS_PER_INSERT):
        numbers = f"seq_{start}_to_{min(start + RUNS_PER_INSERT, first_id + count) - 1}"
        with rig.sql.begin() as db:
            for table in tables:
                key = "id" if table is schema.runs else "run_id"
                fresh = {key: "seq", "key_digest": "UNHEX(MD5(seq))"}
                if table is schema.runs:  # a key of its own, and a second after the one before
                    fresh["idempotency_key"] = "CONCAT('order-', seq)"
                    fresh["created_at"] = "created_at - (2000000 - CAST(seq AS SIGNED)) * 1000000"
                    fresh["finished_at"] = (
                        f"finished_at - ({first_id + count} - CAST(seq AS SIGNED)) * 1000000"
                    )
                names = [column.name for column in table.c]
                db.exec_driver_sql(
                    f"INSERT INTO {table.name} ({', '.join(names)}) "
                    f"SELECT {', '.join(fresh.get(name, name) for name in names)} FROM {numbers} "
                    f"STRAIGHT_JOIN (SELECT * FROM {table.name} WHERE {key} = {source} LIMIT 100) AS original"
                )
