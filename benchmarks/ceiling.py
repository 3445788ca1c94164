"""Many workers on one database, by the server's own counters: lock waits, idle statements and costs."""

import time
from contextlib import ExitStack
from itertools import pairwise

import psutil

from benchmarks.rig import Rig, spread
from tests.support.lab import Lab
from tests.support.waiting import wait_for

WORKERS, THREADS = 16, 4
RUNS, STEPS, ROUNDS = 600, 10, 3
IDLE_SECONDS = 24  # every worker beats in this time
_COUNTERS = {
    "waits for a row lock": ["Innodb_row_lock_waits"],
    "waits for a table lock": ["Table_locks_waited"],
    "flushes": ["Innodb_data_fsyncs"],
    "bytes of redo log": ["Innodb_os_log_written"],
    "bytes on the network": ["Bytes_received", "Bytes_sent"],
}


def add_workers(rig, stack, count, total):
    for _ in range(count):
        stack.callback(rig.launch_worker("--pool=threads", f"-c{THREADS}", f"-nw{time.monotonic_ns()}").kill)
    wait_for(lambda: rig.scalar("SELECT COUNT(*) FROM queuety_workers") == total, 180, interval=0.5)


def idle_statements(rig):
    """In a second, once the relays have shared out their turns."""
    time.sleep(8)
    before = rig.database_status("Questions")
    time.sleep(IDLE_SECONDS)
    return (rig.database_status("Questions") - before) / IDLE_SECONDS


def reading(rig):
    counts = {label: sum(map(rig.database_status, names)) for label, names in _COUNTERS.items()}
    return {**counts, "ms of CPU": 1000 * sum(psutil.Process(rig.database.process.pid).cpu_times()[:2])}


def costs(rig, inline):
    before = reading(rig)
    seconds = rig.timed(rig.sequence(STEPS, inline=inline), STEPS, RUNS)
    used = {label: count - before[label] for label, count in reading(rig).items()}
    return {"steps a second": RUNS * STEPS / seconds} | {
        label: count if label.startswith("waits") else count / (RUNS * STEPS) for label, count in used.items()
    }


def measure(lab, database):
    with Rig(lab, database, start=False) as rig, ExitStack() as stack:
        for before, count in pairwise((0, 1, 4, WORKERS)):
            add_workers(rig, stack, count - before, count)
            print(f"{database}: {idle_statements(rig):.1f} idle statements a second with {count} worker(s)")
        costs(rig, inline=False)  # which warms the workers up
        for inline in (False, True):
            rounds = [costs(rig, inline) for _ in range(ROUNDS)]
            print(
                f"  {'inline' if inline else 'one task a step'}; waits in {RUNS * STEPS:,} steps, the rest "
                "for one"
            )
            for label in rounds[0]:
                print(f"    {label}: {spread([one[label] for one in rounds])}")
        print(f"  connections at most: {rig.database_status('Max_used_connections')}")


def main():
    with Lab() as lab:
        for database in ("mariadb", "mysql"):
            measure(lab, database)


if __name__ == "__main__":
    main()
