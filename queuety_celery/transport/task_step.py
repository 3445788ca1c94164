"""An existing Celery task as a handler. Its body runs inside the step, and its retries become attempts."""

import inspect
import sys
from collections.abc import Mapping
from datetime import datetime
from itertools import takewhile
from typing import Any, NoReturn

from celery import Celery, Task
from celery._state import _task_stack  # type: ignore[attr-defined]
from celery.app import trace
from celery.app.autoretry import add_autoretry_behaviour
from celery.exceptions import Retry

from ..errors import DefinitionError, PermanentError, RetryAfter
from ..handlers.annotations import parameters_of
from ..handlers.calling import AttemptFailed
from ..handlers.context import step_context
from ..handlers.registry import Handler, Registry
from ..values import checks, records
from . import task_routes

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _name_for(task: Any, result_key: str | None) -> str:
    if not isinstance(task, Task):
        raise checks.wrong("task_step's argument", "a Celery task, as @app.task makes it", task)
    suffix = "" if result_key is None else f":{checks.result_key('result_key', result_key)}"
    return f"task:{task.name}{suffix}"


def register(
    app: Celery, registry: Registry, task: Any, result_key: str | None, options: dict[str, Any]
) -> Handler:
    default_name = _name_for(task, result_key)
    name = options.pop("name", None) or default_name
    # Decorators return proxies, and a shared task's follows whichever app is current.
    task = task._get_current_object() if hasattr(task, "_get_current_object") else task
    if task.app is not app:
        task = app.tasks.get(task.name, task)
    given = {option: value for option, value in options.items() if value is not None}
    step = TaskStep(task, result_key, Handler.declare(_name_for, default_name, **given))
    if (known := registry.get(name)) and isinstance(known.target, TaskStep):
        if known.target.options != step.options:
            raise DefinitionError(
                f"task_step has been given other options for the step {name!r} already. Call it once and "
                "share what it returns, or give this one its own name=..."
            )
        return known
    of_task = {
        "max_attempts": _max_attempts(task),
        "timeout": task.soft_time_limit or task.time_limit or None,
        "queue": task_routes.queue_of(app, task),
    }
    registry.add(handler := Handler.declare(step, name, **{**of_task, **given}))
    return handler


def _max_attempts(task: Any) -> int | None:
    """None leaves it to the workflow, for a task that never chose a number."""
    retry_kwargs = getattr(task, "retry_kwargs", None) or {}
    owners = [task, *takewhile(lambda base: base is not Task, type(task).__mro__)]
    if "max_retries" not in retry_kwargs and not any("max_retries" in vars(owner) for owner in owners):
        return None
    retries = retry_kwargs.get("max_retries", task.max_retries)
    return sys.maxsize if retries is None else int(retries) + 1


def _without_retry_limit(task: Any) -> Any:
    """A copy, because the task itself must keep its limit outside workflows."""
    twin = object.__new__(type(task))
    vars(twin).update(vars(task), max_retries=sys.maxsize)
    if vars(twin).pop("_orig_run", None):
        twin.run = type(task).run.__get__(twin) if inspect.ismethod(task._orig_run) else task._orig_run
        add_autoretry_behaviour(twin)
    return twin


class _NoReplacing:
    """``Task.replace`` adds 1 to this field of the request before it runs or publishes anything."""

    def __add__(self, other: int) -> NoReturn:
        raise PermanentError(
            "A task that is a step cannot call replace(), since the workflow would lose track of the "
            "replacement. Make that task a step of its own."
        )


class TaskStep:
    def __init__(self, task: Any, result_key: str | None, options: Handler) -> None:
        """``options`` has those that were given, without the task's own."""
        self.task = task
        self.options = options
        self._result_key = result_key

    def __call__(self, state: Mapping[str, Any], *branch: Any) -> Any:
        """In a ``for_each``, the parameters ``item`` and ``index`` get the branch's."""
        value = self._run(self._arguments(state, dict(zip(("item", "index"), branch, strict=False))))
        if self._result_key is not None:
            return {self._result_key: value}
        return value if branch or isinstance(value, Mapping) or records.is_class(type(value)) else None

    def _arguments(self, state: Mapping[str, Any], branch: dict[str, Any]) -> dict[str, Any]:
        arguments = {}
        for name, parameter in parameters_of(self.task.run).items():
            if parameter.kind not in _BY_NAME:
                continue
            if name in branch or name in state:
                arguments[name] = branch[name] if name in branch else state[name]
            elif parameter.default is parameter.empty:
                raise PermanentError(
                    f"The task {self.task.name} needs its parameter {name!r}, which the state lacks. "
                    "Put it in the payload, or return it from an earlier step."
                )
        return arguments

    def _run(self, arguments: dict[str, Any]) -> Any:
        task, step = self.task, step_context()
        if self.options.max_attempts or (_max_attempts(task) is None and step.attempt > task.max_retries):
            task = _without_retry_limit(task)  # the step or its workflow decides
        _task_stack.push(task)  # or current_task.retry() would retry the step's own message
        # For an eager request, self.retry() raises Retry and publishes nothing.
        task.push_request(
            id=step.idempotency_key,
            task=task.name,
            args=(),
            kwargs=arguments,
            retries=step.attempt - 1,
            called_directly=False,
            is_eager=True,
            delivery_info={"is_eager": True},
            replaced_task_nesting=_NoReplacing(),
        )
        try:
            task.before_start(task.request.id, (), arguments)
            value = (task if trace.task_has_custom(task, "__call__") else task.run)(**arguments)
            if isinstance(value, Retry):
                raise value  # self.retry(throw=False)
            return value
        except Retry as retry:
            cause = retry.exc if isinstance(retry.exc, Exception) else retry
            raise AttemptFailed(cause, _seconds_until(retry.when)) from None
        except RetryAfter:
            raise
        except Exception as error:
            # Celery would not have run it again, and the task may rely on that.
            raise AttemptFailed(error, None) from None
        finally:
            task.pop_request()
            _task_stack.pop()


def _seconds_until(when: Any) -> float:
    seconds = (when - datetime.now(when.tzinfo)).total_seconds() if isinstance(when, datetime) else when
    return max(float(seconds or 0), 0)
