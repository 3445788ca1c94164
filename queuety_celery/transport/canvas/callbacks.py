"""The handlers that start a task's links and call its errbacks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.exceptions import ChordError, TaskRevokedError
from celery.utils.functional import arity_greater

from ...handlers.context import running_step
from ...steps.canvas import AFTER_LINKS, CALLS, RESULT, TASK_PREFIX, UNLINKED
from ...values.state import NEXT_STEP
from ..host_tasks.calling import call_logging_errors
from . import errors
from .canvases import Canvases
from .tasks import stored_arguments


def start_links(canvases: Canvases, state: Mapping[str, Any]) -> dict[str, str] | None:
    step = running_step()
    call = state[CALLS][step.step_name]
    for number, link in enumerate(() if state.get(UNLINKED) == call["of"] else call["link"]):
        canvases.start_callback(link, state[RESULT], f"{step.idempotency_key}/{number}")
    return {NEXT_STEP: state[AFTER_LINKS]} if AFTER_LINKS in state else None


def call_errbacks(canvases: Canvases, state: Mapping[str, Any]) -> None:
    """Those that take the request, error and traceback are called here. The others get the task's id."""
    step = running_step()
    failure = step.failure
    assert failure is not None
    call = state[CALLS].get(failure.step, {})
    error, details = errors.rebuild(failure, canvases.values), errors.details(failure)
    task_id, traceback = details.get("task_id", step.idempotency_key), details.get("traceback")
    if call.get("is_header") and call["task"]:
        cause, error = error, ChordError(f"Dependency {task_id} raised {error!r}")
        error.__cause__, task_id, traceback = cause, step.idempotency_key, None
    elif isinstance(error, TaskRevokedError) and not call.get("is_header"):
        return
    args, kwargs = canvases.values.load(stored_arguments(call, state), strict=False)
    request = Context(
        id=task_id, task=call.get("task"), args=args, kwargs=kwargs, root_id=str(step.facts.root_id)
    )
    for number, errback in enumerate(call.get("link_error", ())):
        if direct := _direct_call(canvases, errback, (request, error, traceback)):
            call_logging_errors(f"The errback {errback[0]['name']}", direct)
            continue
        # Such an errback looks the failure up by its id.
        shown = step.privacy.exception(error)
        canvases.app.backend.store_result(
            task_id, shown, "FAILURE", traceback=traceback if shown is error else None
        )
        canvases.start_callback(errback, task_id, f"{step.idempotency_key}/{number}")


def _direct_call(canvases: Canvases, errback: Any, arguments: tuple[Any, ...]) -> "partial[Any] | None":
    """Celery decides by the number of parameters that are left. It never calls a bound task directly."""
    document, payload = errback
    first, *rest = document["steps"]
    task: Any = None if rest else canvases.app.tasks.get(first.get("handler", "").removeprefix(TASK_PREFIX))
    if task is None or isinstance(task.__header__, partial):
        return None
    call = payload.get(CALLS, {}).get(first["name"], {})
    args, kwargs = canvases.values.load(stored_arguments(call, {}))
    is_immutable = call.get("immutable")
    try:
        takes_error = arity_greater(
            task.__header__ if is_immutable else partial(task.__header__, *args, **kwargs), 1
        )
    except (TypeError, ValueError):
        takes_error = arity_greater(task.__header__, 1)
    return partial(task, *(() if is_immutable else arguments), *args, **kwargs) if takes_error else None
