"""What goes to the broker: ids only, labelled so that Flower can show and find it."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from ..store.tables.job import Job
from ..values import headers as stored_headers
from ..values.clock import Clock

JOB_TASK = "queuety.job"
PROBE_TASK = "queuety.probe"
DATABASE_HEADER = "queuety_database"

LEAST_TIME_LIMIT = 3600
"""Of our task, in an app that has a global one."""
SPARE_SECONDS = 60
"""By how much a task's time limit outlasts the longest timeout."""
_LONG_LIMIT = LEAST_TIME_LIMIT - SPARE_SECONDS


@dataclass(frozen=True)
class Message:
    task: str
    args: tuple[Any, ...]
    task_id: str
    queue: str
    priority: str | int
    """Our name for it, or the broker's number."""
    eta: datetime | None = None
    headers: dict[str, Any] = field(default_factory=dict)
    own_headers: dict[str, Any] = field(default_factory=dict)
    """Those that Celery does not know. A worker that does not know them either ignores them."""
    run_headers: dict[str, Any] | None = None
    """They take the place of those that the host's receivers add."""


def labels(run_id: int, job_id: str, label: str) -> dict[str, Any]:
    # The name is also a Prometheus label in Flower, so ids go in the searchable arguments instead.
    return {"shadow": label, "argsrepr": f"(workflow_id={run_id}, job={job_id!r})", "kwargsrepr": "{}"}


def for_job(job: Job, clock: Clock, database: str, **headers: Any) -> Message:
    # The wait is measured on the database's clock and added to this machine's, as a countdown is.
    # Counted from the reading, it errs late.
    wait = job.due_at - clock.reading if job.due_at > clock.now() else 0
    name = job.options.name if job.options else job.label
    if job.options and (limit := job.options.time_limit or job.options.soft_time_limit or 0) > _LONG_LIMIT:
        headers.update(soft_time_limit=limit + SPARE_SECONDS, time_limit=limit + 2 * SPARE_SECONDS)
    return Message(
        JOB_TASK,
        (job.run_id, job.id),
        job.next_task_id,
        job.queue,
        job.priority,
        eta=datetime.now(timezone.utc) + timedelta(microseconds=wait) if wait > 0 else None,
        headers={**labels(job.run_id, job.id, name), "retries": job.attempt, **headers},
        own_headers={DATABASE_HEADER: database},
        run_headers=None if job.headers is None else stored_headers.decode(job.headers),
    )
