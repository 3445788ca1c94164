"""Branches as the header of a Celery chord, whose body is the join. The engine knows nothing of this.

Only the Redis result backend counts a chord's members as they return. The others poll without end or cannot
run chords at all, so there a join is published like any other job.

A member reports only once its result is recorded, so a doubled message is never counted. The member whose
commit queues the join gives the chord its size, so the body cannot come early. If the chord's count does not
agree with the run's, that member publishes the join itself.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from celery import states

from .. import log_context
from ..store.db.database import Database
from ..store.tables.job import BranchJob, Job, JoinJob, join_id
from ..values import headers
from ..values.clock import Clock
from ..worker.delivery import TaskResult
from .host import Host
from .messages import DATABASE_HEADER, JOB_TASK, labels
from .publisher import describe_failure
from .reminders import Reminders

log = log_context.get_logger(__name__)

# The members that committed before the last one report within a moment, unless they have died.
_WAIT_SECONDS, _LOOK_SECONDS = 1, 0.002

_reminders = Reminders()


def _group_of(job: Job, database: str) -> str:
    return str(uuid5(NAMESPACE_URL, f"queuety:{database}/{job.run_id}/{job.visit}"))


def membership(host: Host, job: Job, database: str) -> dict[str, Any]:
    """The headers that make a branch's message a chord member."""
    if not (isinstance(job, BranchJob) and job.is_in_chord and host.counts_chords):
        return {}
    body = {"task": JOB_TASK, "args": [job.run_id, join_id(job.visit)], "options": {}, "immutable": True}
    return {"group_id": _group_of(job, database), "group_index": job.position, "chord": body}


@dataclass
class _Member:
    run_id: int
    join: tuple[JoinJob, Clock] | None = None


_member: ContextVar[_Member | None] = ContextVar("queuety_chord_member", default=None)


def keep_for_body(outgoing: list[Job], clock: Clock) -> list[Job]:
    """The jobs to publish. In a member's task, its run's join is kept back to go out as the chord's body."""
    if (member := _member.get()) is None:
        return outgoing
    for job in outgoing:
        if isinstance(job, JoinJob) and job.follows and job.run_id == member.run_id:
            member.join = job, clock
            return [other for other in outgoing if other is not job]
    return outgoing


def execute(
    task: Any,
    run_id: int,
    run_job: Callable[[], TaskResult],
    host: Host,
    database: Database,
    publish: Callable[[list[Job], Clock], None],
) -> TaskResult:
    """Run the task's job, and then do its part in the chord, if it is in one."""
    request = task.request
    # Off the request, so that Celery counts this task only when it is told to here.
    body, request.chord = request.chord, None
    member = _Member(run_id) if body else None
    token, is_joined = _member.set(member), False
    try:
        result = run_job()
        with _tolerating_backend():
            if member and member.join:
                is_joined = _report_last(task, host, member.join[0], database.identity)
            elif member and result.is_final:
                _report(task, body)
            elif isinstance(result.job, JoinJob) and host.counts_chords and not request.parent_id:
                group = _group_of(result.job, database.identity)
                keys = [task.backend.get_key_for_group(group, f".{suffix}") for suffix in "jtsd"]
                task.backend.client.delete(*keys)
        return result
    finally:
        _member.reset(token)
        if member and member.join and not is_joined:
            publish([member.join[0]], member.join[1])


@contextmanager
def _tolerating_backend() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _reminders.is_due():
            reason = describe_failure(error)
            log.warning("The result backend failed (%s). The join does not depend on it.", reason)


def _report(task: Any, body: Any) -> None:
    task.request.chord = body
    try:
        # A failure that the mode tolerates shows as FAILURE, but must not fail the chord.
        task.backend.on_chord_part_return(task.request, states.SUCCESS, None)
    finally:
        task.request.chord = None


def _report_last(task: Any, host: Host, join: JoinJob, database: str) -> bool:
    """Complete the chord, once the other members have reported. False if its body did not go out."""
    backend, group, give_up_at = task.backend, task.request.group, time.monotonic() + _WAIT_SECONDS
    key = backend.get_key_for_group(group, ".j")
    count = backend.client.llen if backend.client.type(key) == b"list" else backend.client.zcard
    while (reported := count(key)) < join.follows - 1 and time.monotonic() < give_up_at:
        time.sleep(_LOOK_SECONDS)
    if reported != join.follows - 1:
        return False
    backend.set_chord_size(group, join.follows)
    with host.app.producer_or_acquire() as real:
        producer = _WatchedProducer(real)
        _report(task, _body(host, join, producer, database))
    if producer.has_published:
        log.info(
            "Workflow %s, %s: sent by its chord.", join.run_id, join.label, extra=log_context.about_job(join)
        )
    return producer.has_published


def _body(host: Host, join: JoinJob, producer: Any, database: str) -> dict[str, Any]:
    """Celery sends the body through the host's router, which fills in whatever is left open here.

    Given only the queue's name, it would also add that to the host's queues.
    """
    queue, of_run = host.queue(join.queue), headers.decode(join.headers)
    options = {
        **labels(join.run_id, join.id, join.label),
        "task_id": join.next_task_id,
        "queue": queue,
        "exchange": "",
        "routing_key": queue.name,
        "priority": host.priority(queue, join.priority),
        "serializer": host.serializer,
        "headers": {**of_run, DATABASE_HEADER: database},
        "producer": producer if join.headers is None else host.run_headers.producer(producer, of_run),
    }
    return {"task": JOB_TASK, "args": [join.run_id, join.id], "options": options, "immutable": True}


class _WatchedProducer:
    """Celery logs an error in publishing a chord's body, and does not raise it."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self.has_published = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def publish(self, *arguments: Any, **options: Any) -> Any:
        result = self._real.publish(*arguments, **options)
        self.has_published = True
        return result
