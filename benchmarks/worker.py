"""What the benchmarks' workers load with ``-A``."""

import json
import os

from benchmarks.workload import build

settings = json.loads(os.environ["BENCHMARK_SETTINGS"])
app, queuety, _ = build(settings)

if settings.get("traced"):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    class Nowhere(SpanExporter):
        def export(self, spans): ...

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(Nowhere()))
