"""What pacing the load and aiming the faults need to know of the tables. No verdict rests on these."""

WRITTEN_BY_EVERY_RESULT = "queuety_events"
WRITTEN_BY_EVERY_CLAIM = "queuety_jobs"

JOBS_QUEUED = "SELECT COUNT(*) FROM queuety_jobs WHERE status IN ('pending', 'sent')"
STEPS_COMPLETED = "SELECT COUNT(*) FROM queuety_events WHERE kind = 'step_completed'"
RUNS_THAT_NEED_ATTENTION = (
    "SELECT id, revision, status, step_name FROM queuety_runs WHERE (status IN ('waiting_for_signal', "
    "'paused') OR status = 'failed' AND compensation IS NULL) "
    "AND SUBSTR(name, 1, 5) = 'proof' ORDER BY id DESC"
)
OPEN_RUNS = (
    "SELECT id FROM queuety_runs WHERE status NOT IN ('completed', 'failed', 'cancelled') "
    "UNION SELECT id FROM queuety_runs WHERE compensation = 'running' UNION SELECT run_id FROM queuety_jobs"
)
_IS_RECENT = "run_id > (SELECT MAX(id) FROM queuety_runs) - 500"
NEWEST_RUN_STORED_IN_PARTS = f"SELECT MAX(run_id) FROM queuety_blobs WHERE {_IS_RECENT} AND part > 0"


def newest_run_that_missed_a_handler(since):
    missed = f"kind = 'handler_missing' AND created_at > {int(since * 1e6)}"
    return f"SELECT MAX(run_id) FROM queuety_events WHERE {_IS_RECENT} AND {missed}"
