"""What must not get dearer with size: full tables, long loops and large state. And an idle worker's cost."""

import random
import statistics
import time
from base64 import b64encode

import psutil

from benchmarks import history
from benchmarks.rig import Rig, ratios, spread
from queuety_celery.store.tables import schema
from tests.support.lab import Lab

ROUNDS = 5


def milliseconds(call, times=50):
    def once():
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1000

    return statistics.median(once() for _ in range(times))


def full_tables(lab):
    with Rig(lab, start=False) as empty, Rig(lab) as full:
        history.fill(full, finished=1_000_000, sleeping=100_000)
        empty.start_worker()
        rounds = [
            [3000 / rig.timed(rig.sequence(10), 10, 300) for rig in (empty, full)] for _ in range(ROUNDS + 1)
        ]
        before, after = zip(*rounds[1:], strict=True)
        print(
            f"Full tables: {spread(after, 0)} steps a second; {spread(ratios(after, before))} of empty ones"
        )
        queuety, ids = full.queuety, range(1, 1_100_000)
        reads = {
            "status": lambda: queuety.workflow_status(random.choice(ids)),
            "list": queuety.list_workflows,
            "list by status": lambda: queuety.list_workflows(status="running", before=random.choice(ids)),
            "list by name and status": lambda: queuety.list_workflows(name="sequence", status="failed"),
            "list by key": lambda: queuety.list_workflows(idempotency_key="order 1234"),
        }
        print("  " + "; ".join(f"{name} {milliseconds(read):.1f} ms" for name, read in reads.items()))


def long_loops(rig):
    flow = rig.queuety.workflow("loop").then("count", "count")

    def per_pass(passes):
        loop = flow.repeat_until("count", "total", passes).then("report")
        return rig.timed(lambda: loop.dispatch({"total": 0}), passes + 1) / passes * 1000

    # The machine's speed drifts, so short loops come before and after each long one.
    rounds = [(per_pass(1000), per_pass(10_000), per_pass(1000)) for _ in range(3)]
    long, short = [b for _, b, _ in rounds], [(a + c) / 2 for a, _, c in rounds]
    print(f"A pass of 10,000: {spread(long)} ms; {spread(ratios(long, short))} times a pass of 1,000")


def large_payload(rig):
    def stored():
        columns = {"runs": "state", "events": "details", "blobs": "content", "snapshots": "state"}
        sums = (f"SELECT COALESCE(SUM(LENGTH({c})), 0) FROM queuety_{table}" for table, c in columns.items())
        return sum(int(rig.scalar(query)) for query in sums)

    before = stored()
    seconds = rig.timed(rig.sequence(50, document=b64encode(random.randbytes(750_000)).decode()), 50)
    print(f"50 steps carrying 1 MB: {(stored() - before) / 1e6:.2f} MB stored, {seconds * 20:.1f} ms a step")


def kilobytes_by_table(rig):
    """The pages that the tables and their indexes take, with the room that is free in them."""
    for name in schema.metadata.tables:
        rig.scalar(f"ANALYZE TABLE {name}")
    sizes = (
        "SELECT table_name, index_name = 'PRIMARY', SUM(stat_value) * @@innodb_page_size "
        "FROM mysql.innodb_index_stats WHERE database_name = DATABASE() AND stat_name = 'size' "
        "AND stat_value > 1 GROUP BY 1, 2"
    )
    with rig.sql.connect() as db:
        rows = db.exec_driver_sql(sizes).all()
    return {name + ("" if is_rows else " indexes"): int(size) / 1000 for name, is_rows, size in rows}


def table_bytes(lab, runs=5000):
    def report(when):
        parts = {name: size / runs for name, size in kilobytes_by_table(rig).items()}
        print(f"A finished run of five steps takes {sum(parts.values()):.1f} kB {when}")
        print("  " + "; ".join(f"{name} {size:.2f}" for name, size in parts.items()))

    with Rig(lab) as rig:
        rig.timed(rig.sequence(5, inline=True), 5, runs)
        report("as it is written")
        with rig.sql.connect() as db:
            db.exec_driver_sql("OPTIMIZE TABLE queuety_events").all()
        report("after OPTIMIZE TABLE queuety_events")


def idle_worker(lab, seconds=20):
    def weigh(rig, start, **options):
        with rig.working(**options):
            rig.timed(start, 10, runs=20)
            leader = psutil.Process(rig.worker.pid)
            processes = [leader, *leader.children()]
            before = sum(sum(process.cpu_times()[:2]) for process in processes)
            time.sleep(seconds)
            cpu = sum(sum(process.cpu_times()[:2]) for process in processes) - before
            memory = [process.memory_full_info() for process in processes]
            return cpu / seconds * 100, sum(m.pss for m in memory) / 1e6, memory[0].rss / 1e6

    with Rig(lab, start=False) as rig:
        bare = weigh(rig, rig.bare_chain(10), module="benchmarks.bare_worker")
        ours = weigh(rig, rig.sequence(10))
    print(f"Idle worker: {ours[0]:.1f}% of a core (bare: {bare[0]:.1f}%)")
    print(
        f"  above bare: {ours[1] - bare[1]:.0f} MB PSS in all; {ours[2] - bare[2]:.0f} MB RSS in the parent"
    )


def main():
    with Lab() as lab:
        idle_worker(lab)
        table_bytes(lab)
        with Rig(lab) as rig:
            large_payload(rig)
            long_loops(rig)
        full_tables(lab)


if __name__ == "__main__":
    main()
