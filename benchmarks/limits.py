"""How closely limits are kept, what a backlog costs, and what a limit that is never full costs."""

import json
import time
from bisect import bisect_left
from contextlib import ExitStack, contextmanager
from statistics import median

from benchmarks.rig import Rig, ratios, spread
from benchmarks.workload import CALLS
from queuety_celery.transport.loop import RelayLoop
from queuety_celery.worker.delivery import Delivery
from queuety_celery.worker.executor import Executor
from tests.support.lab import Lab


@contextmanager
def three_workers(rig):
    with ExitStack() as stack:
        for _ in range(3):
            rig.start_worker()
            stack.callback(rig.worker.stop)
        yield


def fan_out(rig, limit, items, **payload):
    flow = rig.queuety.workflow(limit).for_each(
        "items", f"logged_{limit}", max_concurrency=len(items), reducer="report_items"
    )
    return flow.dispatch({"items": items, **payload})


def calls(rig):
    return [json.loads(call) for call in rig.reports.lrange(CALLS, 0, -1)]


def logged_calls(rig, limit, items, **payload):
    rig.reports.delete(CALLS)
    rig.timed(lambda: fan_out(rig, limit, items, **payload), sum(items))
    return calls(rig)


def most_within(moments, length):
    moments = sorted(moments)
    return max(bisect_left(moments, moment + length) - number for number, moment in enumerate(moments))


def rate(rig):
    _, claims, starts, _ = zip(*logged_calls(rig, "rate", [1] * 1000), strict=True)
    starts = sorted(starts)
    share = (len(starts) - 50) / (starts[-50] - starts[0]) / 50
    print(
        f"rate=50/s: {share:.2f} of the rate. The busiest second had {most_within(claims, 10**6)} claims "
        f"and {most_within(starts, 1)} starts of the handler."
    )


def busy_share(rig, limit):
    """Of four slots. The items are ten accounts."""
    _, _, starts, ends = zip(*logged_calls(rig, limit, [*range(10)] * 12, seconds=0.1), strict=True)
    return (sum(ends) - sum(starts)) / (max(ends) - min(starts)) / 4


def busy_shares(rig, database):
    for limit, label in (("four", "concurrency=4"), ("both", "the same, and 1 for each account")):
        _, *rounds = [busy_share(rig, limit) for _ in range(4)]  # the first warms the workers up
        print(f"{database}, {label}: slots busy {spread(rounds)}")


def fairness(rig):
    rig.reports.delete(CALLS)
    large = fan_out(rig, "fair", [1] * 10_000, tenant="large", seconds=0.1)
    small, came_free = rig.queuety.workflow("small").then("logged_fair"), []
    for _ in range(10):
        run = small.dispatch({"tenant": "small"})
        dispatched = time.time()
        rig.queuety.wait_until_finished(run)
        log = calls(rig)
        started = max(start for tenant, _, start, _ in log if tenant == "small")
        # Slots come free in pairs here, so the one that it got is counted by the starts before its own.
        came_free.append(1 + sum(dispatched < start < started for _, _, start, _ in log))
    rig.queuety.cancel_workflow(large)
    rig.queuety.wait_until_finished(large)
    print(
        f"Behind 10,000 items, another tenant's step was start number {sorted(came_free)} after its dispatch."
    )


class Backlog:
    """Ten jobs wait for each key. The benchmark plays the worker, so that it can time one job alone."""

    def __init__(self, rig, keys):
        self._rig, self._engine = rig, rig.queuety._engine
        self._executor = Executor(self._engine)
        self._released = []
        for first in range(0, keys, 100):
            run = fan_out(rig, "keyed", [*range(first, first + 100)] * 11)
            self._released += [(run, position) for position in range(100)]
        self._released = self._released[:: keys // 100]
        self.waiting = next(limit.waiting for limit in rig.queuety.list_limits() if limit.name == "keyed")

    def milliseconds_a_release(self):
        times = []
        for run, position in self._released:
            began = time.perf_counter()
            if self._executor.execute(Delivery(run, f"1.{position}", "task", "bench")).summary != "done":
                raise AssertionError("The job had not been released.")
            times.append(time.perf_counter() - began)
        self._released = [(run, position + 100) for run, position in self._released]
        return median(times) * 1000

    def rows_of_an_idle_pass(self):
        loop = RelayLoop(self._engine, self._rig.queuety._runtime().relay)
        loop.one_pass()

        def rows_read(action):
            before = self._rows_read()
            action()
            return self._rows_read() - before

        return rows_read(loop.one_pass) - rows_read(lambda: None)

    def _rows_read(self):
        with self._rig.sql.connect() as db:
            return sum(
                int(count) for _, count in db.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Handler_read%%'")
            )


def backlog(lab):
    with Rig(lab, start=False) as small, Rig(lab, start=False) as large:
        few, many = Backlog(small, 100), Backlog(large, 10_000)
        rounds = [(few.milliseconds_a_release(), many.milliseconds_a_release()) for _ in range(7)]
        of_few, of_many = zip(*rounds, strict=True)
        print(
            f"A job that releases the next: {spread(of_few)} ms with {few.waiting:,} waiting, "
            f"{spread(of_many)} ms with {many.waiting:,}; {spread(ratios(of_many, of_few))} times"
        )
        print("Rows read by an idle relay's pass:", few.rows_of_an_idle_pass(), many.rows_of_an_idle_pass())


def never_full(rig):
    suffixes = ("", "_wide", "_fast")
    rounds = [[rig.timed(rig.sequence(10, suffix), 10, runs=200) for suffix in suffixes] for _ in range(5)]
    plain, *limited = zip(*rounds, strict=True)
    for name, seconds in zip(("concurrency", "rate"), limited, strict=True):
        print(f"Under a {name} that is never reached: {spread(ratios(plain, seconds))} of the steps a second")


def main():
    with Lab() as lab:
        with Rig(lab, start=False) as rig:
            with rig.working():
                never_full(rig)
            with three_workers(rig):
                rate(rig)
                busy_shares(rig, "MariaDB")
                fairness(rig)
        with Rig(lab, "mysql", start=False) as rig, three_workers(rig):
            busy_shares(rig, "MySQL")
        backlog(lab)


if __name__ == "__main__":
    main()
