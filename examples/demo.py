"""Runs an example on a real Celery worker: ``python examples/demo.py [EXAMPLE]``.

It needs no server. Set DATABASE_URL and BROKER_URL to use real ones.
"""

import argparse
import importlib
import signal
import sys
import threading
import time
from contextlib import suppress

import common

from queuety_celery import QueuetyError

EXAMPLES = [
    "provisioning",
    "durable_canvas",
    "bulk_import",
    "drip_campaign",
    "polling_loop",
    "order_saga",
    "marketplace_order",
    "multi_tenant_sync",
    "research_pipeline",
    "subscription",
]
PATIENCE_SECONDS = 60
LINES = {
    "step_completed": "  done    {event.step_name}",
    "attempt_failed": "  failed  {event.step_name}: {event.error}",
    "leg_failed": "  failed  {event.step_name}[{event.branch}]: {event.error}",
    "signal_handled": "  took    {event.note}",
    "compensation_completed": "  undone  {event.step_name}",
}


def main():
    parser = argparse.ArgumentParser(description="Run an example on a real Celery worker.")
    parser.add_argument("example", nargs="?", choices=EXAMPLES, default=EXAMPLES[0])
    name = parser.parse_args().example
    with common.sandbox() as folder:
        # Importing the example makes its app, which has to happen inside the sandbox.
        example = importlib.import_module(name)
        queuety = example.queuety

        log_path = folder / "worker.log"
        with common.own_queue(example.app):
            queuety.migrate()
            print(f"Starting `celery -A {name} worker`.")
            if hasattr(example, "demonstrate"):  # it starts and stops its own workers
                example.demonstrate(log_path)
            else:
                play_runs(name, example, log_path)
    print("\nThe worker is stopped, and its queue and temporary files are removed.")


def play_runs(name, example, log_path):
    with common.worker(name, log_path) as worker:
        for title, workflow, payload, *outsiders in example.DEMO_RUNS:
            print(f"\n{title}")
            workflow_id = workflow.dispatch(payload)
            threads = [start_outsider(play, workflow_id) for play in outsiders]
            run = follow(example.queuety, workflow_id, worker, log_path)
            for thread in threads:
                thread.join()
            show(example.queuety, run)


def start_outsider(play, workflow_id):
    """Play a webhook's sender or a reviewer, in a thread so that ``follow`` still notices a dead worker."""
    thread = threading.Thread(target=play, args=(workflow_id,), daemon=True)
    thread.start()
    return thread


def follow(queuety, workflow_id, worker, log_path):
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    try:
        while worker.poll() is None and time.monotonic() < give_up_at:
            with suppress(TimeoutError):
                return queuety.wait_until_finished(workflow_id, timeout=0.5)
    except KeyboardInterrupt:
        # Leave no unfinished run in a database that outlives the demo.
        with suppress(QueuetyError, TimeoutError):
            queuety.cancel_workflow(workflow_id)
        with suppress(QueuetyError, TimeoutError):
            queuety.wait_until_finished(workflow_id, timeout=5)
        raise
    log = log_path.read_text(errors="replace")[-3000:]
    sys.exit(f"The worker did not finish run {workflow_id}. Its log ends:\n{log}")


def show(queuety, run):
    for event in queuety.workflow_timeline(run.workflow_id):
        if event.kind in LINES:
            print(LINES[event.kind].format(event=event))
    for child in reversed(queuety.list_workflows()):
        if child.parent_workflow_id == run.workflow_id and child.status == "cancelled":
            print(f"  Run {child.workflow_id} ({child.name}): undone with its parent")
    print(f"  Run {run.workflow_id}: status {run.status}, compensation {run.compensation or 'not needed'}")
    if run.error:
        print(f"  Error: {run.error}")
    print(f"  State: {run.state}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        main()
    except QueuetyError as error:
        sys.exit(f"The demo cannot run. {error}")
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
