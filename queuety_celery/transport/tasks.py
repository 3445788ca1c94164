"""The Celery tasks that we add to the host's app."""

import time
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.exceptions import Retry, TaskPredicate
from celery.utils.serialization import get_pickleable_exception

from .. import log_context, tracing
from ..errors import DatabaseUnavailable, QueuetyError, describe
from ..privacy import Concealed, Privacy
from ..process import PerProcess
from ..settings import Settings
from ..values.headers import SEALED
from ..worker.delivery import Delivery, TaskResult
from . import chords, pool_process, probes, sealed_headers, shared_queues, stopping, task_base
from .messages import JOB_TASK, PROBE_TASK, SPARE_SECONDS
from .runtime import GetRuntime

# Whatever is not pinned here comes from the host's configuration. Leases recover a lost worker,
# so a late acknowledgement would only add redeliveries of long steps.
_PINNED: dict[str, Any] = {
    "__module__": f"{__package__}.spawned",
    "shared": False,
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "track_started": False,
    "acks_late": False,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
    "autoretry_for": (),
    "rate_limit": 0,
    "typing": False,
}
_FOREIGN = "passed on: it belongs to another database"


def register(app: Celery, get_runtime: GetRuntime) -> None:
    runtime = PerProcess(lambda: pool_process.prepare(get_runtime())).get

    @app.task(name=JOB_TASK, bind=True, __call__=task_base.skip_base, **_PINNED)
    def job(task: "Task[Any, Any]", run_id: int, job_id: str) -> str:
        if isinstance(job_id, task_base.Body):
            return job_id.run()
        if type(run_id) is not int or not isinstance(job_id, str) or not job_id.isascii():
            raise QueuetyError(f"{JOB_TASK} is sent only by the relay, with a run's id and a job's id.")
        request = task.request
        if shared_queues.turn_away(runtime(), request):
            request.chord = None
            return _FOREIGN
        delivery = Delivery(run_id, job_id, str(request.id), str(request.hostname))
        delivery.call = partial(task_base.call_in_base, task, run_id, job_id)
        delivery.ends_the_process = stopping.ends_the_process
        delivery.may_go_on = partial(_may_go_on, task, time.monotonic())
        delivery.is_stopping = _is_stopping
        if request.get(SEALED):
            delivery.unreadable = sealed_headers.why_unopened(runtime().database, request)
        with log_context.working_on(run_id) as log_fields:
            setattr(request, log_context.ATTRIBUTE, log_fields)
            relay, run_job = runtime().relay, partial(runtime().executor.execute, delivery)
            result = chords.execute(task, run_id, run_job, relay.host, runtime().database, relay.send)
        return _end(result, runtime().settings)

    @app.task(name=PROBE_TASK, bind=True, __call__=task_base.skip_base, **_PINNED)
    def probe(task: "Task[Any, Any]", queue: str, priority: str, sent_at: int, overdue_at: int = 0) -> str:
        if shared_queues.turn_away(runtime(), task.request):
            return _FOREIGN
        report = partial(probes.arrived, runtime().database, queue, priority, sent_at, overdue_at or sent_at)
        try:
            return f"{report()} to publish again"
        except DatabaseUnavailable as error:
            runtime().executor.after_outage(report, error)
            return "postponed: the database is away"


def _may_go_on(task: "Task[Any, Any]", started: float) -> bool:
    """The next handler must have its whole timeout within the task's time limit."""
    is_late = task.soft_time_limit and time.monotonic() - started > SPARE_SECONDS / 2
    return not (is_late or _is_stopping())


def _is_stopping() -> bool:
    return stopping.is_stopping() or pool_process.is_told_to_stop()


def _end(result: TaskResult, settings: Settings) -> str:
    """Celery sends the task's error over the broker as an event, which is why its text may be hidden."""
    error = result.error
    if error is None:
        return result.summary
    if not isinstance(error, Concealed):
        error = Privacy(settings).exception(error)
    # Celery takes these as orders: to ignore the task, to requeue it, or to stop the worker.
    if isinstance(error, TaskPredicate | MemoryError) or not isinstance(error, Exception):
        error = QueuetyError(describe(error))
    if result.retry:
        # Raised directly, this publishes nothing. The next attempt is already in the outbox.
        raise Retry(exc=get_pickleable_exception(error)) from error
    vars(error)[tracing.REPORTED] = True  # if it has failed the run
    raise error
