"""The queue to which Celery would send a task."""

import re
from typing import Any

from celery import Celery
from celery.app import routes
from kombu.transport.virtual.exchange import TopicExchange

from ..errors import DefinitionError


def queue_of(app: Celery, task: Any) -> str | None:
    """None if nothing routes the task."""
    # A router and queues of our own, because the app's are built once, on first use.
    router: Any = routes.Router(routes.prepare(app.conf.task_routes), app=app)
    found = router.lookup_route(task.name, (), {}, {}, task) or {}
    route = {"queue": found} if isinstance(found, str) else found
    options = ("queue", "exchange", "routing_key")
    queue, exchange, key = (_name(getattr(task, option, None) or route.get(option)) for option in options)
    if queue or not (exchange or key):
        return queue
    amqp: Any = app.amqp
    queues = amqp.Queues(app.conf.task_queues)
    if not exchange:
        default = queues[app.conf.task_default_queue].exchange
        if default.type == "direct":
            return None  # Celery then ignores the key
        exchange = default.name
    bound = [name for name, one in queues.items() if _receives(one, exchange, key or "")]
    if len(bound) != 1:
        raise DefinitionError(
            f"The task {task.name} is routed to the exchange {exchange!r} with the key {key!r}, which leads "
            f"to {' and '.join(bound) or 'none'} of task_queues. A step goes to one queue, so name that "
            "in the route."
        )
    return str(bound[0])


def _name(value: Any) -> str | None:
    name: str | None = getattr(value, "name", value)
    return name


def _receives(queue: Any, exchange: str | None, key: str) -> bool:
    for binding in queue.bindings or [queue]:
        if _name(binding.exchange) == exchange:
            kind, pattern = getattr(binding.exchange, "type", "direct"), binding.routing_key or ""
            if kind == "fanout" or pattern == key:
                return True
            if kind == "topic" and re.match(TopicExchange(None).key_to_pattern(pattern), key):
                return True
    return False
