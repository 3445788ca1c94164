"""``self.request`` for a task that runs inside a step, and the other private parts of Celery that it takes.

``Task.retry`` and ``Task.replace`` publish messages, and offer no hook that leaves the host's task as it is.
Both read the request before they publish, so the request notices them and takes over.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from celery._state import _task_stack  # type: ignore[attr-defined]
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, Retry

from ...errors import DefinitionError


def _method_of_task(frame: FrameType) -> str | None:
    return frame.f_code.co_name if frame.f_globals.get("__name__") == Context.__module__ else None


class Request(Context):
    replacement: Any = None
    """The signature that the task gave to ``replace``."""
    _retrying: FrameType | None = None

    def __init__(self, fields: dict[str, Any]) -> None:
        # Celery copies these into a plain request if the task is called again. That too must not publish.
        vars(self).update(fields, is_eager=True, called_directly=False)

    @property
    def is_eager(self) -> bool:  # type: ignore[override]
        """True only for ``retry``, which then makes its signature and does not send it."""
        if is_retrying := _method_of_task(caller := sys._getframe(1)) == "retry":
            self._retrying = caller
        return is_retrying

    @property
    def chord(self) -> None:  # type: ignore[override]
        method = _method_of_task(caller := sys._getframe(1))
        if method == "replace":
            self.replacement = caller.f_locals["sig"]
            raise Ignore("Replaced by new task")
        if method == "add_to_chord":
            raise DefinitionError(
                "A durable task cannot call add_to_chord(), since a group's members are stored when it "
                "starts. Have the task replace itself with a group."
            )

    def sent_retry(self) -> Retry | None:
        """The one that Celery would have published, even if the task went on or caught it."""
        return self._retrying.f_locals.get("ret") if self._retrying else None


@contextmanager
def current(task: Any, request: Request) -> Iterator[None]:
    if trace.task_has_custom(task, "__call__"):
        # As in every worker. In the test kit, Task.__call__ would otherwise put a plain request over ours.
        vars(trace)["_install_stack_protection"]()
    _task_stack.push(task)  # or current_task.retry() would retry the job's own message
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _task_stack.pop()


def own_receivers(signal: Any, task: Any) -> list[Any]:
    """Those that were connected with this task as their sender. The rest hear of the job's task."""
    if not signal.receivers:
        return []
    general = signal._live_receivers(None)
    return [receiver for receiver in signal._live_receivers(task) if receiver not in general]
