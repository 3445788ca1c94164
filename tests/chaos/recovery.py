"""How long after the last fault everything is moving again."""

import time
from collections import Counter

import sqlalchemy

from queuety_celery.store.db.columns import Now
from queuety_celery.store.tables import schema

_c = schema.outbox.c
_JOBS = sqlalchemy.select(_c.run_id, _c.id, _c.status, _c.attempt).where(
    _c.status.not_in(["parked", "limited"])
)


def measure(cluster, give_up_after):
    """Seconds until every job that is due now has ended or been claimed anew, and those jobs by status.

    Publishing a job again, or taking back its lease, does not count: a worker must have had it.
    """
    started = time.monotonic()
    due = cluster.rows(_JOBS.where(_c.due_at <= Now()))
    waiting = {(job.run_id, job.id): job.attempt for job in due}
    while waiting and time.monotonic() - started < give_up_after:
        time.sleep(0.05)
        attempts = {(job.run_id, job.id): job.attempt for job in cluster.rows(_JOBS)}
        waiting = {
            key: attempt for key, attempt in waiting.items() if attempts.get(key, attempt + 1) <= attempt
        }
    return time.monotonic() - started, Counter(job.status for job in due)
