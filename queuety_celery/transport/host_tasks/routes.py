"""The options with which Celery would send a task, and the queue that they lead to."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Celery
from celery.app import routes
from kombu.transport.virtual.exchange import TopicExchange

from ...errors import DefinitionError

Arguments = tuple[Sequence[Any], dict[str, Any]]

_OF_TASK = ("queue", "exchange", "routing_key", "priority", "expires", "time_limit", "soft_time_limit")


class Routes:
    """A router of our own, because the app's is built once, on first use, and adds to the app's queues."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._setting: Any = None
        self._router: Any = None

    def _current(self) -> Any:
        if (setting := self._app.conf.task_routes) is not self._setting:
            self._router = routes.Router(routes.prepare(setting), app=self._app) if setting else None
            self._setting = setting
        return self._router

    @property
    def read_arguments(self) -> bool:
        router = self._current()
        return bool(router) and not all(isinstance(one, routes.MapRoute) for one in router.routes)

    def options(
        self, name: str, task: Any, given: Mapping[str, Any], arguments: Callable[[], Arguments] | None
    ) -> dict[str, Any]:
        """The given ones, over the task's, over its route's. Without ``arguments`` no function is asked."""
        own = {option: value for option in _OF_TASK if (value := getattr(task, option, None)) is not None}
        own.update(given)
        if (router := self._current()) is None or (arguments is None and self.read_arguments):
            return own
        args, kwargs = arguments() if arguments and self.read_arguments else ((), {})
        route = router.lookup_route(given.get("route_name", name), args, kwargs, dict(own), task) or {}
        return {**({"queue": route} if isinstance(route, str) else route), **own}


def queue_in(app: Celery, task_name: str, options: Mapping[str, Any]) -> str | None:
    """None if the options name no place."""
    queue, exchange, key = (_name(options.get(option)) for option in ("queue", "exchange", "routing_key"))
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
            f"The task {task_name} is routed to the exchange {exchange!r} with the key {key!r}, which leads "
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
