"""One event for each error that fails a run, in the trace of the run's dispatcher."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor

from ..handlers.context import StepContext
from . import REPORTED, Conceal

_HEADER = "sentry-trace"


def is_set_up() -> bool:
    return bool(sentry_sdk.get_client().is_active())


def headers(workflow_name: str) -> dict[str, str]:
    return {_HEADER: parent} if (parent := sentry_sdk.get_traceparent()) else {}


def middleware(conceal: Conceal, step: StepContext) -> Iterator[None]:
    """For the events that a handler sends by itself."""
    tags = {name: getattr(step, name) for name in ("workflow_id", "workflow_name", "step_name", "attempt")}
    with _scope_of_run(tags, step.headers) as scope:
        scope.add_error_processor(_unless_of_task)
        yield


def _unless_of_task(event: Any, error: Any) -> Any:
    """Sentry's Celery integration reports what a ``task_step`` raises, before the run has dealt with it."""
    mechanisms = (value.get("mechanism") or {} for value in event.get("exception", {}).get("values", ()))
    return None if any(one.get("type") == "celery" for one in mechanisms) else event


def report(error: BaseException | str, tags: Mapping[str, Any], run_headers: Mapping[str, Any]) -> None:
    with _scope_of_run(tags, run_headers):
        if isinstance(error, str):
            sentry_sdk.capture_message(error, level="error")
        else:
            vars(error).pop(REPORTED, None)  # a handler may raise one object again and again
            sentry_sdk.capture_exception(error)


@contextmanager
def _scope_of_run(tags: Mapping[str, Any], run_headers: Mapping[str, Any]) -> Iterator[Any]:
    with sentry_sdk.isolation_scope() as scope:
        scope.add_event_processor(_without_variables)
        for name, value in tags.items():
            if value is not None:
                scope.set_tag(name, str(value))
        if isinstance(parent := run_headers.get(_HEADER), str) and parent.count("-"):
            scope.add_event_processor(partial(_in_trace, *parent.split("-")[:2]))
        yield scope


def _in_trace(trace_id: str, span_id: str, event: Any, hint: Any) -> Any:
    event.setdefault("contexts", {})["trace"] = {"trace_id": trace_id, "span_id": span_id}
    return event


def _without_variables(event: Any, hint: Any) -> Any:
    """They hold the run's state."""
    for part in ("exception", "threads"):
        for value in event.get(part, {}).get("values", ()):
            for frame in (value.get("stacktrace") or {}).get("frames", ()):
                frame.pop("vars", None)
    return event


def _unless_reported(event: Any, hint: Any) -> Any:
    """Sentry's own integrations would send the task's error, with its variables, and the log's line too."""
    source = hint.get("log_record") or (hint.get("exc_info") or (None, None))[1]
    if getattr(source, REPORTED, False):
        return None
    return _without_variables(event, hint) if str(event.get("logger")).startswith("queuety_celery") else event


def _without_our_parameters(event: Any, hint: Any) -> Any:
    """Sentry keeps the parameters of each query as a breadcrumb, and those of ours are users' values."""
    for crumb in (event.get("breadcrumbs") or {}).get("values", ()):
        if "queuety_" in str(crumb.get("message")):
            (crumb.get("data") or {}).pop("db.params", None)
    return event


add_global_event_processor(_unless_reported)
add_global_event_processor(_without_our_parameters)
