"""The real SDKs, in real workers and in the scripts that dispatch and signal."""

import json
import sys
from collections import Counter

import pytest

from tests.support.waiting import wait_for

CARD = "4" * 16


def traced_run(lab, database, tracing, *, restart):
    site = lab.site(database, settings={"tracing": tracing})
    script = (sys.executable, "-m", "tests.support.traced")
    if restart:
        site.gates.hold("killed", attempt=1)
    worker = site.start_worker("--include=tests.support.traced")
    run, trace_id = site.run(*script, "dispatch").stdout.split()
    site.wait_for_status(int(run), status="waiting_for_signal")
    assert site.run(*script, "signal", run).stdout == ""
    if restart:
        site.effects.wait_for(int(run), "killed")
        worker.kill()
        worker = site.start_worker("--include=tests.support.traced")
    assert site.finish(int(run)).compensation == "completed"
    worker.stop()
    return site, int(run), trace_id


def logged(site, name):
    text = wait_for((site.directory / f"{name}.jsonl").read_text)
    assert CARD not in text
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("tracing", ["otel", "instrumented"])
@pytest.mark.slow
def test_a_run_is_one_trace_under_its_dispatchers_span(lab, database, tracing):
    site, _, trace_id = traced_run(lab, database, tracing, restart=tracing == "otel")
    spans = {span["context"]["span_id"]: span for span in logged(site, "spans")}
    attempts = [span for span in spans.values() if "queuety.attempt" in span["attributes"]]

    def root_of(span):
        return root_of(spans[span["parent_id"]]) if span["parent_id"] else span["name"]

    assert {(span["context"]["trace_id"], root_of(span)) for span in attempts} == {(trace_id, "checkout")}
    assert Counter((span["name"], span["status"]["status_code"]) for span in attempts) == Counter(
        [
            *((f"order.{name}", "UNSET") for name in ("first", "flaky", "killed", "first.compensate")),
            *((name, "ERROR") for name in ("order.flaky", "order.tolerated", "child.last")),
            ("child.inner", "UNSET"),
        ]
    )


@pytest.mark.slow
def test_the_error_that_fails_a_run_reaches_sentry_once(lab, database):
    site, run, trace_id = traced_run(lab, database, "sentry", restart=False)
    (event,) = logged(site, "events")
    (error,) = event["exception"]["values"]

    assert (error["type"], error["stacktrace"]["frames"][-1]["function"]) == ("PermanentError", "decline")
    assert event["contexts"]["trace"]["trace_id"] == trace_id
    tags = {"workflow_id": str(run + 1), "workflow_name": "child", "step_name": "last", "attempt": "1"}
    assert event["tags"].items() >= tags.items()


def test_an_app_that_uses_none_of_the_extras_imports_none(bench):
    program = (
        "import sys\n"
        "sys.modules['opentelemetry'] = None  # redis-py imports it if it can\n"
        "import celery, queuety_celery, queuety_celery.testing as testing\n"
        "queuety = queuety_celery.Queuety(celery.Celery())\n"
        "with testing.WorkflowKit(queuety) as kit:\n"
        "    step = queuety.handler(name='a')(lambda state: state)\n"
        "    kit.run(queuety.workflow('plain').then(step), {'a': 1})\n"
        "extras = {'queuety_celery.tracing.otel', 'sentry_sdk', 'pydantic', 'cryptography.fernet'}\n"
        "print(extras & set(sys.modules))"
    )
    assert bench.site.run(sys.executable, "-c", program).stdout == "set()\n"
