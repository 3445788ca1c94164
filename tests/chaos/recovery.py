"""How long after the last fault everything is moving again."""

import time
from collections import Counter
from functools import partial

from tests.proof import internals


def measure(cluster, give_up_after):
    """Seconds until every job that is due now has ended or been claimed anew, and those jobs by status.

    Publishing a job again, or taking back its lease, does not count: a worker must have had it.
    """
    started = time.monotonic()
    due = internals.connected(cluster.queuety, partial(internals.jobs_for_workers, only_due=True))
    waiting = {key: attempt for key, (_, attempt) in due.items()}
    while waiting and time.monotonic() - started < give_up_after:
        time.sleep(0.05)
        jobs = internals.connected(cluster.queuety, internals.jobs_for_workers)
        waiting = {
            key: attempt for key, attempt in waiting.items() if key in jobs and jobs[key][1] <= attempt
        }
    return time.monotonic() - started, Counter(status for status, _ in due.values())
