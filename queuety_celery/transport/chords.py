"""Branches as the header of a Celery chord, whose body is the join.

Only the Redis result backend counts a chord's members as they return. The others poll without end or
cannot run chords at all, so there the last branch queues the join itself.

The chord learns its size from the branch that commits last, so its body cannot come early, and a member
reports only when its result was recorded, so a doubled message is never counted.
"""

from typing import Any
from uuid import UUID, uuid5

from celery import states

from .. import log_context
from ..engine.worker.endings import TaskResult
from ..store.tables.job_details import BranchDetails
from ..store.tables.records import Job
from ..values import headers
from .host import Host
from .messages import DATABASE_HEADER, JOB_TASK, labels
from .publisher import describe_failure
from .reminders import Reminders

log = log_context.get_logger(__name__)

_reminders = Reminders()


def _body_id(group: str) -> str:
    return str(uuid5(UUID(group), "body"))


def membership(host: Host, job: Job, database: str) -> dict[str, Any]:
    """The headers that make the job's message a chord member, if it is one."""
    details = job.details
    if not isinstance(details, BranchDetails) or details.chord is None or not host.counts_chords:
        return {}
    group, join_id, queue_name, priority = details.chord
    queue = host.queue(queue_name)
    options = {
        **labels(job.run_id, join_id, f"{details.label}.join"),
        "task_id": _body_id(group),
        "queue": queue.name,
        "priority": host.priority(queue, priority),
        "serializer": host.serializer,
        "headers": {DATABASE_HEADER: database},
    }
    body = {"task": JOB_TASK, "args": [job.run_id, join_id], "options": options, "immutable": True}
    return {"group_id": group, "group_index": details.branch, "chord": body}


def _addressed(host: Host, body: Any, producer: Any, stored_headers: str | None) -> dict[str, Any]:
    """Celery sends the body through the host's router, which fills in whatever is left open here.

    Given only the queue's name, it would also add that to the host's queues.
    """
    queue = host.queue(body["options"]["queue"])
    address = {"queue": queue, "exchange": "", "routing_key": queue.name, "producer": producer}
    if stored_headers is not None:
        of_run = headers.decode(stored_headers)
        address["headers"] = {**of_run, **body["options"].get("headers", {})}
        address["producer"] = host.run_headers.producer(producer, of_run)
    return {**body, "options": {**body["options"], **address}}


def conclude(task: Any, host: Host, body: Any, result: TaskResult) -> None:
    """``body`` was taken off the request, so that Celery counts this task only when told to here."""
    request, part = task.request, result.chord_part
    try:
        if body and part:
            if part.size:
                task.backend.set_chord_size(request.group, part.size)
            with host.app.producer_or_acquire() as producer:
                request.chord = _addressed(host, body, producer, part.headers)
                # A failure that the mode tolerates shows as FAILURE, but must not fail the chord.
                task.backend.on_chord_part_return(request, states.SUCCESS, None)
        elif (group := result.joined_chord) and host.counts_chords and request.id != _body_id(group):
            task.backend.client.delete(*(task.backend.get_key_for_group(group, f".{s}") for s in "jtsd"))
    except Exception as error:
        if _reminders.is_due():
            log.warning(
                "The result backend failed (%s). The join does not depend on it.", describe_failure(error)
            )
    finally:
        request.chord = None
