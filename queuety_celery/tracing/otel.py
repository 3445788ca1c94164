"""A span for each attempt, in the trace of the run's dispatcher."""

from collections.abc import Iterator, Mapping
from traceback import format_exception
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import propagate, trace

from ..errors import describe
from ..handlers.context import StepContext
from . import Conceal

_tracer = trace.get_tracer("queuety_celery")


def is_set_up() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def headers(workflow_name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    if trace.get_current_span().get_span_context().is_valid:
        propagate.inject(found)
    else:  # or each attempt would be a trace of its own
        with _tracer.start_as_current_span(workflow_name, kind=trace.SpanKind.PRODUCER):
            propagate.inject(found)
    return found


def middleware(conceal: Conceal, step: StepContext) -> Iterator[None]:
    texts = {name: value for name, value in step.headers.items() if isinstance(value, str)}
    of_run, of_task = propagate.extract(texts), trace.get_current_span()
    # Celery's instrumentation has begun a span for the task, from the same headers.
    if of_task.get_span_context().trace_id == trace.get_current_span(of_run).get_span_context().trace_id:
        of_run = trace.set_span_in_context(of_task, of_run)
    names = ("workflow_id", "workflow_name", "step_name", "attempt")
    attributes = {f"queuety.{name}": getattr(step, name) for name in names}
    token = otel_context.attach(of_run)
    try:
        kind = trace.SpanKind.CONSUMER
        quiet: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}
        with _tracer.start_as_current_span(step.task_name, kind=kind, attributes=attributes, **quiet) as span:
            try:
                yield
            except Exception as error:
                shown = conceal(error)
                # Older releases would take the traceback of the error that is being handled.
                span.record_exception(shown, {"exception.stacktrace": "".join(format_exception(shown))})
                span.set_status(trace.StatusCode.ERROR, describe(shown))
                raise
    finally:
        otel_context.detach(token)


def report(error: BaseException | str, tags: Mapping[str, Any], run_headers: Mapping[str, Any]) -> None:
    """The attempt's span has the error already."""
