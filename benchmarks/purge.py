"""Purges a million finished runs while a worker is busy, and checks what is left. Takes another count."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

from benchmarks import history
from benchmarks.rig import Rig
from queuety_celery.store.tables import schema
from tests.support.lab import Lab
from tests.support.orphans import orphans

STEPS, RUNS_AT_ONCE = 10, 20


def load(rig, until):
    """How many runs completed before ``until()``, and their steps a second."""
    runs, seconds = 0, 0
    while not (runs and until()):
        seconds += rig.timed(rig.sequence(STEPS), STEPS, RUNS_AT_ONCE)
        runs += RUNS_AT_ONCE
    return runs, runs * STEPS / seconds


def load_for(rig, seconds):
    end = time.monotonic() + seconds
    return load(rig, lambda: time.monotonic() > end)


def sleepers(rig):
    """For each table, the count and a checksum of the sleeping runs' rows."""
    found = {}
    for table in (schema.runs, schema.jobs, schema.events, schema.blobs):
        key = "id" if table is schema.runs else "run_id"
        row = ", ".join(f"HEX({column.name})" for column in table.c)
        found[table.name] = rig.scalar(
            f"SELECT CONCAT(COUNT(*), ' ', SUM(CRC32(CONCAT_WS(',', {row})))) FROM {table.name} "
            f"WHERE {key} IN (SELECT id FROM queuety_runs WHERE name = 'campaign')"
        )
    return found


def timed_purge(rig, cutoff):
    began = time.perf_counter()
    batches = list(rig.queuety._purge_batches(cutoff))
    return batches, time.perf_counter() - began


def require(what, found, expected):
    if found != expected:
        raise AssertionError(f"{what}: {found}, not {expected}.")


def main(finished=1_000_000):
    sleeping = finished // 10
    with Lab() as lab, Rig(lab) as rig, ThreadPoolExecutor() as pool:
        history.fill(rig, finished, sleeping)
        asleep, cutoff = sleepers(rig), datetime.now(timezone.utc)
        runs_before, before = load_for(rig, 10)
        purging = pool.submit(timed_purge, rig, cutoff)
        runs_during, during = load(rig, purging.done)
        batches, seconds = purging.result()
        runs_after, after = load_for(rig, 10)
        print(
            f"Purged {sum(batches):,} runs in {seconds:.0f} s, "
            f"in {len(batches):,} batches of at most {max(batches):,}"
        )
        print(f"  the load's steps a second: {before:.0f} before, {during:.0f} during, {after:.0f} after")
        # history.fill keeps the two runs that it copies.
        left = sleeping + 1 + runs_before + runs_during + runs_after
        require("Runs purged", sum(batches), finished + 1)
        require("Runs left", rig.scalar("SELECT COUNT(*) FROM queuety_runs"), left)
        require("Orphans", orphans(rig.sql), {})
        require("The sleeping runs' rows", sleepers(rig), asleep)
        print(f"  no orphans; {sleeping + 1:,} sleeping runs unchanged")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
