"""What the host's Celery configuration means for our messages. It is only ever read."""

from typing import Any, cast

from celery import Celery
from celery.app.backends import by_url
from celery.backends.redis import RedisBackend
from kombu import Queue
from kombu.serialization import prepare_accept_content

from ..errors import SetupError
from ..handlers.job_options import NO_PRIORITY
from .run_headers import RunHeaders

_LOWEST_FIRST = ("low", "normal", "high", "urgent")
_REDIS_PRIORITIES = dict(zip(_LOWEST_FIRST, (9, 6, 3, 0), strict=True))
# RabbitMQ 4.3 gives a message with no priority this one in a quorum queue. 4.0 to 4.2 favour those above it.
_QUORUM_DEFAULT, _QUORUM_TOP = 4, 31


class Host:
    def __init__(self, app: Celery) -> None:
        self.app = app
        self.run_headers = RunHeaders(app)
        self._queues: dict[str, Queue] = {}
        with app.connection_for_write() as unopened:
            self.driver: str = unopened.transport.driver_type
        # A worker refuses a type that it does not accept, and widening that is not ours to do.
        accepted: Any = app.conf.accept_content
        takes_json = accepted is None or "application/json" in (prepare_accept_content(accepted) or ())
        self.serializer: str = "json" if takes_json else app.conf.task_serializer
        found: Any = by_url(app.backend_cls or app.conf.result_backend, app.loader)
        self.has_redis_backend = issubclass(found[0], RedisBackend)
        self.counts_chords = self.has_redis_backend and _reads_its_results(app.conf)
        declared: Any = app.amqp.queues
        types = [(queue.queue_arguments or {}).get("x-queue-type") for queue in declared.values()]
        types.append(app.conf.get("task_create_missing_queue_type"))
        self.has_quorum_queues = self.driver == "amqp" and "quorum" in types

    def refuse_eager(self) -> None:
        if self.app.conf.task_always_eager:
            raise SetupError(
                "task_always_eager is on, and a durable workflow cannot run in its caller. In tests, use "
                "queuety_celery.testing.WorkflowKit, or its fixture queuety_kit. Elsewhere, turn it off."
            )

    def queue(self, name: str) -> Queue:
        name = name or self.app.conf.task_default_queue
        if name not in self._queues:
            # Indexing the app's queues would add the name to them, and a worker might start consuming it.
            queues: Any = self.app.amqp.queues
            declared = queues.aliases.get(name) or queues.get(name)
            self._queues[name] = declared or _as_a_worker_declares(name, queues)
        return self._queues[name]

    def priority(self, queue: Any, priority: str) -> int | None:
        """Redis serves the lowest number first, and RabbitMQ the highest."""
        if priority.isdecimal() or priority == NO_PRIORITY:  # a task's
            return None if priority == NO_PRIORITY else int(priority)
        priority = priority if priority in _LOWEST_FIRST else "normal"
        if self.driver == "redis":
            return _REDIS_PRIORITIES[priority]
        if self.driver != "amqp":
            return None
        arguments = queue.queue_arguments or {}
        rank = _LOWEST_FIRST.index(priority)
        top = queue.max_priority or arguments.get("x-max-priority") or self.app.conf.task_queue_max_priority
        default = self.app.conf.task_default_priority  # "normal" never ranks below the host's tasks
        if top and arguments.get("x-queue-type") != "quorum":
            third = int(top) / 3
            middle = min(max(third, int(default or 0)), int(top))
            return round((0, middle, (middle + int(top)) / 2, int(top))[rank])
        # Also for a queue of no stated type: a virtual host can make it a quorum queue.
        normal = _QUORUM_DEFAULT if default is None else int(default)
        return min((0, normal, normal + 2, normal + 5)[rank], _QUORUM_TOP)


def _reads_its_results(conf: Any) -> bool:
    """A chord decodes its members' results. Under ``auth``, they are by default JSON, which is refused."""
    accepted = conf.accept_content if conf.result_accept_content is None else conf.result_accept_content
    if accepted is None:
        return True
    written = prepare_accept_content([conf.result_serializer]) or ()
    return set(written) <= set(prepare_accept_content(accepted) or ())


def _as_a_worker_declares(name: str, queues: Any) -> Queue:
    """RabbitMQ stops a worker that finds its queue declared with other arguments."""
    queue: Any = queues.new_missing(name)
    if queues.max_priority is not None:
        queue.queue_arguments = {"x-max-priority": queues.max_priority, **(queue.queue_arguments or {})}
    return cast(Queue, queue)
