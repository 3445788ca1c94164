"""Sets up the tracing that TRACING names, in a worker or a script, and logs what it would send."""

import json
import sys

from queuety_celery import PermanentError, step_context
from tests.support.inside import perform, site_directory
from tests.support.site_app import config, queuety

TRACING = config.settings["tracing"]


def log(name, document):
    with (site_directory() / f"{name}.jsonl").open("ab", buffering=0) as file:
        file.write(json.dumps(document).encode() + b"\n")


def set_up_otel():
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                log("spans", json.loads(span.to_json()))

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(Exporter()))
    if TRACING == "instrumented":
        CeleryInstrumentor().instrument()
    return lambda name: trace.get_tracer("host").start_as_current_span(name)


def set_up_sentry():
    import sentry_sdk
    from sentry_sdk.transport import Transport

    class Logged(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                log("events", event)

    sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Logged, traces_sample_rate=1)
    return lambda name: sentry_sdk.start_span(name=name)


request = set_up_sentry() if TRACING == "sentry" else set_up_otel()


@queuety.handler(name="work", backoff=[0])
def work(state, *rest):
    perform(step_context().step_name, {})
    if step_context().step_name == "flaky" and step_context().attempt == 1:
        raise ConnectionError("down")


@queuety.handler(name="decline")
def decline(state, *rest):
    card = state["card"]
    raise PermanentError(f"declined, with {len(card)} digits")


def dispatch():
    child = queuety.workflow("child").then("work", "inner")
    flow = (
        queuety.workflow("order")
        .inline(60)
        .then("work", "first")
        .compensate_with("work")
        .then("work", "flaky")
    )
    flow = flow.for_each("items", "decline", mode="all_settled", name="tolerated").delay(0.1)
    flow = (
        flow.wait_for_signal("go").then("work", "killed").run_workflow("child", child.then("decline", "last"))
    )
    with request("checkout") as span:
        trace_id = span.trace_id if TRACING == "sentry" else f"0x{span.get_span_context().trace_id:032x}"
        print(flow.compensate_on_failure().dispatch({"card": "4" * 16, "items": [1]}), trace_id)


def signal(run):
    with request("webhook"):
        queuety.signal(int(run), "go")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
