"""A run's messages carry the headers of its dispatch, whatever the host's receivers add in the publisher."""

from collections.abc import Mapping
from contextvars import copy_context
from functools import cached_property
from typing import Any
from uuid import uuid4

from celery import Celery, signals
from celery.app.amqp import AMQP
from celery.app.task import Context

from ..errors import InvalidPayload
from .messages import JOB_TASK

_OURS = "queuety_"


class RunHeaders:
    def __init__(self, app: Celery) -> None:
        self._app = app

    @cached_property
    def _celerys(self) -> frozenset[str]:
        """The protocol's own. A subclass of ``AMQP`` may add the host's, as a receiver does."""
        message: Any = AMQP.as_task_v2(self._app.amqp, "", JOB_TASK)
        return frozenset(message.headers)

    def refuse_reserved(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name in self._celerys or hasattr(Context, name) or name.startswith((_OURS, "compression")):
                raise InvalidPayload(f"The header {name!r} is Celery's or ours. Give it another name.")

    def of_receivers(self) -> dict[str, Any]:
        """What a task would get here and now. The run's first message may be published elsewhere, later."""
        if not signals.before_task_publish.receivers:
            return {}
        amqp: Any = self._app.amqp
        headers, properties, body, _ = amqp.as_task_v2(str(uuid4()), JOB_TASK, (0, ""))
        queue = self._app.conf.task_default_queue
        about = {"sender": JOB_TASK, "body": body, "headers": headers, "exchange": "", "routing_key": queue}

        def ask() -> None:
            signals.before_task_publish.send(**about, declare=[], properties=properties, retry_policy={})
            signals.after_task_publish.send(**about)  # a receiver may have begun something that this ends

        copy_context().run(ask)
        return self.hosts_among(headers)

    def hosts_among(self, headers: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in headers.items() if not self._is_kept(name)}

    def _is_kept(self, name: str) -> bool:
        return name in self._celerys or name.startswith(_OURS)

    def producer(self, real: Any, stored: Mapping[str, Any]) -> Any:
        """Stands in for ``real``. Celery calls it after the receivers, and so it has the last word."""
        if not signals.before_task_publish.receivers and type(self._app.amqp) is AMQP:
            return real
        return _Producer(
            real, lambda headers: {**stored, **{n: v for n, v in headers.items() if self._is_kept(n)}}
        )


class _Producer:
    def __init__(self, real: Any, replace: Any) -> None:
        self._real = real
        self._replace = replace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def publish(self, body: Any, *, headers: Mapping[str, Any], **options: Any) -> Any:
        is_task = headers.get("task") == JOB_TASK  # and not the event that tells of it
        return self._real.publish(body, headers=self._replace(headers) if is_task else headers, **options)
