"""One task of a canvas as it is stored: its arguments, and the options that a durable run can honour."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from celery import Celery, Task
from celery.app.trace import task_has_custom
from kombu.common import Broadcast
from kombu.exceptions import EncodeError

from ...errors import DefinitionError, InvalidPayload
from ...values import checks, headers
from ..host_tasks import options as job_options
from ..host_tasks.routes import Routes
from .flattening import TaskNode
from .values import Values

_KEPT = {
    *("queue", "exchange", "routing_key", "route_name", "priority", "countdown", "eta", "expires"),
    *("time_limit", "soft_time_limit", "shadow", "serializer", "ignore_result", "task_id", "headers"),
}
_COMPILED = {"link", "link_error", "compensate", "stamped_headers"}
_WITHOUT_MEANING = {
    # How a message travels is the relay's affair.
    *("retry", "retry_policy", "delivery_mode", "compression", "add_to_parent", "argsrepr", "kwargsrepr"),
    # Celery leaves these on a signature that it has frozen or sent.
    *("reply_to", "root_id", "parent_id", "group_id", "group_index", "chord", "replaced_task_nesting"),
    "use_link",
}


class Calls:
    """Checks and encodes the tasks of one canvas."""

    def __init__(self, app: Celery, routes: Routes, values: Values) -> None:
        self._app, self._routes, self._values = app, routes, values
        self._plain_queues: dict[str, str] = {}
        """Of the tasks that have been seen without options."""
        self.first_queue: str | None = None

    def of(self, node: TaskNode) -> dict[str, Any]:
        name, given = checks.name("A task's name", node.name), node.given
        task: Any = self._app.tasks.get(name)
        args, kwargs = given.args, given.kwargs
        if given.is_first and task is not None:
            if task.typing and hasattr(task, "__header__"):
                task.__header__(*args, **kwargs)  # a TypeError, as from delay()
            if dump_models := getattr(task, "_dump_pydantic_arguments", None):
                args, kwargs = dump_models(args, kwargs)
        call: dict[str, Any] = {"options": self._options(name, given.options)}
        if args or kwargs:
            serializer = given.options.get("serializer") or getattr(task, "serializer", None)
            try:
                call["args"], call["kwargs"] = self._values.store([list(args), dict(kwargs)], serializer)
            except EncodeError as error:
                raise InvalidPayload(f"The arguments of the task {name} cannot be stored: {error}.") from None
        call["immutable"] = given.is_immutable and not given.is_first
        self._check_route(node, task, call["options"])
        return {key: value for key, value in call.items() if value}

    def _options(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        if not given:
            return {}
        stamps = {stamp: given.get(stamp) for stamp in given.get("stamped_headers") or ()}
        if unknown := given.keys() - _KEPT - _COMPILED - _WITHOUT_MEANING - stamps.keys():
            raise DefinitionError(
                f"A durable canvas cannot honour the option {min(unknown)!r}, which the task {name} has. "
                "Leave it out."
            )
        kept = {option: _plain(value) for option, value in given.items() if option in _KEPT}
        if "headers" in kept:
            headers.check(kept["headers"])
        return {**kept, "stamps": self._values.store(stamps, "json")} if stamps else kept

    def _check_route(self, node: TaskNode, task: Any, options: Mapping[str, Any]) -> None:
        """The options are chosen when the task's turn comes. What is already wrong is refused now."""
        name, given = node.name, node.given
        if (queue := None if options else self._plain_queues.get(name)) is None:
            arguments = (lambda: (given.args, dict(given.kwargs))) if given.is_first else None
            chosen = self._routes.options(name, task, options, arguments)
            queue = job_options.for_job(self._app, name, chosen, 0).queue or ""
            _refuse_unfit(self._app, name, task, queue, chosen.get("queue"))
            if not options:
                self._plain_queues[name] = queue
        if self.first_queue is None:
            self.first_queue = queue


def _plain(value: Any) -> Any:
    if isinstance(value, Broadcast):
        return getattr(value, "alias", None)
    if isinstance(value, datetime | timedelta):
        return value.isoformat() if isinstance(value, datetime) else value.total_seconds()
    return getattr(value, "name", value)  # of a queue or an exchange


def _refuse_unfit(app: Celery, name: str, task: Any, queue: str, routed_to: Any) -> None:
    queues: Any = app.amqp.queues
    declared = queues.aliases.get(queue) or queues.get(queue)
    if isinstance(declared, Broadcast) or isinstance(routed_to, Broadcast):
        raise DefinitionError(f"The task {name} goes to a broadcast queue, and a durable task runs once.")
    if queue and declared is None and not queues.create_missing:
        raise DefinitionError(f"The task {name} goes to the queue {queue!r}, which task_queues lacks.")
    if task is None:
        return
    custom = [part for part in ("Strategy", "Request") if getattr(task, part) != getattr(Task, part)]
    if custom or task_has_custom(task, "apply_async"):
        raise DefinitionError(
            f"The task {name} has its own {min(custom, default='apply_async')}, which a durable canvas would "
            "not use. Give it a base class without that, or call it from another task."
        )
