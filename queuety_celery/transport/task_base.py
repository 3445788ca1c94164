"""The host's ``Task`` base class wraps a job's handler, and nothing else.

It may commit the host's transaction after the task's body. Were the step recorded inside it, a process that
died in between would leave a finished step without its rows.
"""

from collections.abc import Callable
from typing import Any

from ..errors import QueuetyError
from ..handlers.calling import AttemptFailed
from ..handlers.registry import Handler


class Body(str):
    """The job's id as the base class hands it on to ``run``, from whichever thread, with the handler."""

    handler: Callable[[], Any]
    started = False
    value: Any = None
    error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def run(self) -> str:
        if self.started:
            # Writes on step_context().connection would be made twice, and the base may have undone its own.
            self.error = self.error or QueuetyError(
                "The app's Task base class called the task's body again. A handler runs once in an attempt."
            )
        else:
            self.started = True
            try:
                self.value = self.handler()
            except BaseException as error:
                self.error = error
        if self.error is not None:
            raise self.error.error if isinstance(self.error, AttemptFailed) else self.error
        return "done"


def skip_base(task: Any, *arguments: Any, **options: Any) -> Any:
    """The ``__call__`` of the job's task."""
    return task.run(*arguments, **options)


def call_in_base(task: Any, run_id: int, job_id: str, handler: Handler, call: Callable[[], Any]) -> Any:
    """The base class can fail an attempt. It cannot hide or replace what the handler returned or raised."""
    if handler.choose_options and isinstance(getattr(handler.target, "task", None), type(task).__bases__):
        return call()  # which goes through the same class, and that may not expect to be entered twice
    body = Body(job_id)
    body.handler = call
    task.request._protected = 0  # or Task.__call__ hides the request from a second handler of this task
    try:
        super(type(task), task).__call__(run_id, body)
    except Exception:
        if body.error is None:
            raise
    if body.error is not None:
        raise body.error
    if not body.started:
        raise QueuetyError(
            "The app's Task base class returned without calling the task's body, so the handler did not run. "
            f"Its __call__ must let {task.name} through."
        )
    return body.value
