"""Batches beside a bare chord, and ``dispatch_many`` beside a loop of ``dispatch``."""

import argparse
import time

from benchmarks.fan_out import bare_chord, for_each
from benchmarks.rig import Rig, ratios, spread
from tests.support.lab import Lab

SIZE, BATCH_SIZE = 10_000, 100


def batches(rig, rounds):
    starts = [bare_chord(rig, SIZE), for_each(rig, SIZE, BATCH_SIZE)]
    with rig.working():
        rig.timed(for_each(rig, 400, BATCH_SIZE), 400)
        bare, ours = _in_turns([lambda start=start: _timed_to_rest(rig, start) for start in starts], rounds)
    _report(f"{SIZE:,} items, batch_size={BATCH_SIZE}", ours, "a bare chord", bare)


def _timed_to_rest(rig, start):
    seconds = rig.timed(start, SIZE)
    while rig.scalar("SELECT COUNT(*) FROM queuety_jobs"):  # the join is recorded after its report
        time.sleep(0.05)
    return seconds


def dispatching(rig, rounds):
    """With no worker, so that only storing and publishing are timed."""
    flow = rig.queuety.workflow("many").then("count").then("report")
    payloads = [{"total": number} for number in range(SIZE)]

    def timed(dispatch):
        began = time.perf_counter()
        ids = dispatch()
        seconds = time.perf_counter() - began
        if (
            len(set(ids)) != SIZE
            or rig.app.connection_for_write().default_channel.queue_purge("celery") != SIZE
        ):
            raise AssertionError("Some runs were not stored, or not published.")
        return seconds

    ways = [lambda: [flow.dispatch(payload) for payload in payloads], lambda: flow.dispatch_many(payloads)]
    loop, many = _in_turns([lambda way=way: timed(way) for way in ways], rounds)
    _report(f"dispatch_many of {SIZE:,}", many, "a loop", loop)


def _in_turns(measures, rounds):
    found = {measure: [] for measure in measures}
    for number in range(rounds):
        for measure in reversed(measures) if number % 2 else measures:
            found[measure].append(measure())
    return found.values()


def _report(work, ours, other, theirs):
    faster = spread(ratios(theirs, ours))
    print(f"  {work}: {spread(ours)} s; {other} {spread(theirs)} s; {faster} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--databases", default="mariadb,mysql")
    options = parser.parse_args()
    for database in options.databases.split(","):
        print(database, flush=True)
        with Lab() as lab, Rig(lab, database, start=False) as rig:
            batches(rig, options.rounds)
            dispatching(rig, options.rounds)


if __name__ == "__main__":
    main()
