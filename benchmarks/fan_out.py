"""Fan-outs and delays: growth with size, memory, and a timer's lateness."""

import resource
import time
from pathlib import Path

import psutil
from celery import chord

from benchmarks.rig import Rig, ratios, spread
from tests.support.lab import Lab


def bare_chord(rig, size, suffix=""):
    def start():
        header = [rig.app.signature(f"item{suffix}", (1,)) for _ in range(size)]
        chord(header, app=rig.app)(rig.app.signature("report_items"))

    return start


def for_each(rig, size, batch_size=1):
    flow = rig.queuety.workflow("fan").for_each(
        "items", "item", reducer="report_items", batch_size=batch_size
    )
    return lambda: flow.dispatch({"items": [1] * size})


def traffic(rig):
    """Bytes to and from the database, and to and from Redis."""
    stats = rig.reports.info("stats")
    database = rig.database_status("Bytes_received") + rig.database_status("Bytes_sent")
    return database, stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


def growth(rig):
    def cost(size):
        before = traffic(rig)
        seconds = rig.timed(for_each(rig, size), size)
        return seconds, *(after - start for after, start in zip(traffic(rig), before, strict=True))

    rounds = [ratios(cost(10_000), cost(1000)) for _ in range(3)]
    for name, values in zip(
        ("time", "database bytes", "broker bytes"), zip(*rounds, strict=True), strict=True
    ):
        print(f"From 1,000 to 10,000 items, {name}: {spread(values, 1)}-fold")


def peak_megabytes(pid):
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) / 1024


def three_bad_items_in_50_000(rig, size=50_000, window=50):
    bad = {size // 4, size // 2, size - 1}
    rig.reports.sadd("bad", *bad)
    flow = rig.queuety.workflow("import").for_each("items", "checked_item", max_concurrency=window)
    began, most_out, neighbours = time.perf_counter(), 0, []
    run_id = flow.dispatch({"items": list(range(size))})
    while (run := rig.queuety.list_workflows(name="import")[0]).status != "completed":
        most_out = max(most_out, rig.scalar(f"SELECT COUNT(*) FROM queuety_jobs WHERE run_id = {run_id}"))
        neighbours.append(rig.timed(rig.sequence(1), 1))
        if run.status == "failed":
            rig.reports.srem("bad", *(index for index in bad if f"item {index} is" in run.error))
            rig.queuety.retry_workflow(run_id)
        time.sleep(1)
    seconds = time.perf_counter() - began
    rerun = {int(index) for index, starts in rig.reports.hgetall("starts").items() if int(starts) > 1}
    results = rig.queuety.workflow_status(run_id).state["0_results"]
    if rerun != bad or most_out > window or [r["output"] for r in results["results"]] != list(range(size)):
        raise AssertionError(f"Reran {sorted(rerun)[:10]}, with up to {most_out} in flight.")
    worker = psutil.Process(rig.worker.pid)
    peaks = [peak_megabytes(process.pid) for process in (worker, *worker.children())]
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(f"{size:,} items, 3 bad: {seconds:.0f} s, at most {most_out} in flight, only the bad ones rerun")
    print(f"  another workflow's step meanwhile: {spread(neighbours)} s; largest process {max(peaks):.0f} MB")


def lateness(rig, runs=50):
    flow = rig.queuety.workflow("nap").then("stamp").delay(2).then("report_elapsed")
    for _ in range(runs):
        flow.dispatch()
        time.sleep(0.1)
    print(f"A 2 s delay is late by {spread([(rig.next_report() - 2) * 1000 for _ in range(runs)], 0)} ms")


def on_rabbitmq(lab):
    with Rig(lab, settings={"broker_url": lab.server("rabbitmq").create_database()}) as rig:
        rounds = [[rig.timed(make(rig, 1000), 1000) for make in (for_each, bare_chord)] for _ in range(6)]
        ours, bare = zip(*rounds[1:], strict=True)
        print(f"1,000 branches on RabbitMQ: {spread(ours)} s, {spread(ratios(ours, bare))} of a bare chord")


def main():
    with Lab() as lab:
        on_rabbitmq(lab)
    with Lab() as lab, Rig(lab) as rig:
        for measure in (lateness, growth, three_bad_items_in_50_000):
            measure(rig)


if __name__ == "__main__":
    main()
