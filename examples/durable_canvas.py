"""One canvas, run plainly and then durably, with its worker killed in the middle of each run."""

import os
import signal
import time
from pathlib import Path

import common
from celery import chain, chord
from celery.exceptions import TimeoutError as CeleryTimeout

from queuety_celery import Queuety

app = common.make_app("durable_canvas")
FOLDER = Path(os.environ.get("EXAMPLE_FOLDER", ".queuety-example"))
(FOLDER / "results").mkdir(parents=True, exist_ok=True)
# Only the plain chord needs a result backend. The short lease lets the demo notice the dead worker soon.
app.conf.update(
    result_backend=f"file://{(FOLDER / 'results').resolve()}",
    queuety_lease_seconds=3,
    queuety_republish_seconds=3,
)
queuety = Queuety(app)

JOURNAL = FOLDER / "journal"
SHARDS = 4


def note(line):
    with JOURNAL.open("a") as journal:
        print(line, file=journal)


@app.task
def extract(region):
    note(f"extract {region}")
    return 100


@app.task
def load(rows, shard):
    note(f"load shard {shard} began")
    time.sleep(0.5)
    note(f"load shard {shard}")
    return rows


@app.task
def total(counts):
    note("total")
    return sum(counts)


@app.task
def report(rows):
    note("report")
    return f"{rows} rows loaded"


def nightly():
    return chain(extract.s("eu"), chord((load.s(shard) for shard in range(SHARDS)), total.s()), report.s())


def interrupted(start, seconds, log_path):
    """Start the canvas, kill its worker during a load, start another, and say what became of the canvas."""
    JOURNAL.write_text("")
    with common.worker("durable_canvas", log_path) as worker:
        result = start()
        while "began" not in JOURNAL.read_text():
            if worker.poll() is not None:
                raise SystemExit(f"The worker has stopped. Its log ends:\n{log_path.read_text()[-3000:]}")
            time.sleep(0.01)
        os.killpg(worker.pid, signal.SIGKILL)
    print("  The worker was killed during a load. Starting another.")
    with common.worker("durable_canvas", log_path):
        try:
            outcome = f"Result: {result.get(timeout=seconds)}"
        except CeleryTimeout:
            outcome = f"No result after {seconds} s. Its state is {result.state}."
    for line in JOURNAL.read_text().splitlines():
        if not line.endswith("began"):
            print(f"  done    {line}")
    print(f"  {outcome}")


def demonstrate(log_path):
    print("\nnightly.delay()")
    interrupted(lambda: nightly().delay(), 10, log_path)
    print("\nqueuety.durable(nightly).delay()")
    interrupted(lambda: queuety.durable(nightly()).delay(), 60, log_path)
