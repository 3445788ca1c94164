"""Schedules, an endless run, and the time until a caller has its answer. On MariaDB and Redis."""

import asyncio
import statistics
import time
from datetime import datetime, timedelta, timezone
from itertools import pairwise

from benchmarks.rig import Rig, spread
from queuety_celery.transport.loop import RelayLoop
from tests.support.lab import Lab

HANDLER_READS = (
    "SELECT SUM(variable_value) FROM information_schema.global_status WHERE variable_name LIKE "
    "'HANDLER_READ%%'"
)
COPY = """
INSERT INTO queuety_schedules
(key_digest, given_key, rule, progress, launch, headers, definition_hash, is_waiting, check_at)
SELECT UNHEX(SHA2(seq, 256)), seq, rule, progress, launch, headers, definition_hash, is_waiting, check_at
FROM queuety_schedules, seq_2_to_{count}
"""


def copy_the_schedule(rig, count):
    with rig.sql.begin() as db:
        db.exec_driver_sql(COPY.format(count=count))


def idle_relay(lab):
    with Rig(lab, start=False) as rig:
        loop = RelayLoop(rig.queuety._engine, rig.queuety._runtime().relay)

        def rows_read():
            loop.one_pass()
            first, second = rig.scalar(HANDLER_READS), rig.scalar(HANDLER_READS)
            loop.one_pass()
            return int(rig.scalar(HANDLER_READS) - second - (second - first))

        rig.queuety.set_schedule("1", rig.queuety.workflow("later").then("nothing"), every=86400)
        one = rows_read()
        copy_the_schedule(rig, 100_000)
        print(f"An idle pass reads {one} rows with one schedule, and {rows_read()} with 100,000")


def crowded_minute(lab, count=10_000):
    with Rig(lab) as rig:
        due = datetime.now(timezone.utc) + timedelta(seconds=10)
        rig.queuety.set_schedule(
            "1", rig.queuety.workflow("tick").then("nothing"), every=due - datetime.now(timezone.utc)
        )
        with rig.sql.begin() as db:  # so that its second tick is a day later
            db.exec_driver_sql(
                "UPDATE queuety_schedules SET rule = REGEXP_REPLACE(rule, '\"every\": ?[0-9.]+', "
                "'\"every\":86400')"
            )
            db.exec_driver_sql(
                "UPDATE queuety_schedules SET progress = JSON_SET(CONVERT(progress USING utf8), "
                "'$.anchor', check_at)"
            )
        copy_the_schedule(rig, count)
        first = rig.scalar("SELECT MIN(check_at) FROM queuety_schedules")
        time.sleep(max(first / 1e6 - time.time(), 0))
        others, ticks = [], "FROM queuety_runs WHERE name = 'tick'"
        while rig.scalar(f"SELECT COUNT(*) {ticks} AND status = 'completed'") < count:
            others.append(rig.timed(rig.sequence(2), 2))
        started, ended = (
            (rig.scalar(f"SELECT MAX({column}) {ticks}") - first) / 1e6
            for column in ("created_at", "finished_at")
        )
        print(
            f"{count:,} schedules due at once: {rig.scalar(f'SELECT COUNT(*) {ticks}'):,} runs, the last "
            "started after "
            f"{started:.1f} s and ended after {ended:.1f} s. {len(others)} other runs took "
            f"{spread(others)} s."
        )


def punctuality(rig, ticks=40):
    rig.queuety.set_schedule("often", rig.queuety.workflow("tick").then("report_tick"), every=0.7)
    late = [rig.next_report() * 1000 for _ in range(ticks)]
    rig.queuety.delete_schedule("often")
    print(f"From a tick's time to its handler: {spread(late, 0)} ms")


def answers(rig, times=50, callers=1000):
    queuety = rig.queuety
    account = queuety.workflow("account").wait_for_signal("end").on_signal("ask", "reply")
    run, slow = (
        account.dispatch(),
        queuety.workflow("slow").delay(0.5).then("stamp", "stamp").wait_for_signal("end"),
    )

    def since(state):
        """The handler's stamp is from just before its commit."""
        return (time.time() - state["stamp"]) * 1000

    async def one_by_one():
        replies = [since(await queuety.aio.request(run, "ask")) for _ in range(times)]
        return replies, [
            since((await queuety.aio.wait_until_step(slow.dispatch(), "stamp")).state)
            for _ in range(times // 2)
        ]

    plain = (
        [since(queuety.request(run, "ask")) for _ in range(times)],
        [since(queuety.wait_until_step(slow.dispatch(), "stamp").state) for _ in range(times // 2)],
    )
    for how, (replies, steps) in (("plain", plain), ("asyncio", asyncio.run(one_by_one()))):
        print(
            f"From the handler to its {how} caller: request {spread(replies, 0)} ms; wait_until_step "
            f"{spread(steps, 0)} ms"
        )

    async def ask(run):
        return since(await queuety.aio.request(run, "ask", timeout=120))

    async def all_at_once(runs):
        return await asyncio.gather(*map(ask, runs))

    runs, began = account.dispatch_many([{}] * callers), time.perf_counter()
    waits = asyncio.run(all_at_once(runs))
    held = queuety._engine.database.pools
    connections = held.transactions.pool._open
    print(
        f"{callers:,} asyncio requests at once: {time.perf_counter() - began:.1f} s in all, on "
        f"{connections} connections; "
        f"each answer came {statistics.median(waits):.0f} ms after its handler, and at most "
        f"{max(waits):.0f} ms"
    )


def endless(lab, rounds=10_000):
    with Rig(lab, settings={"queuety_retention": 2}) as rig:
        flow = rig.queuety.workflow("endless").then("count_round").compensate_with("nothing").restart()
        began, moments, rows = time.time(), [], []
        flow.dispatch({"total": 0, "rounds": rounds})
        tables = ("events", "snapshots", "rounds", "jobs")
        for _ in range(rounds // 1000):
            moments.append(rig.next_report())
            rows.append(sum(rig.scalar(f"SELECT COUNT(*) FROM queuety_{table}") for table in tables))
        each = [f"{later - earlier:.1f}" for earlier, later in pairwise([began, *moments])]
        print(f"Milliseconds a round, for each thousand of {rounds:,}: {', '.join(each)}. Rows then: {rows}")


def main():
    with Lab() as lab:
        idle_relay(lab)
        crowded_minute(lab)
        endless(lab)
        with Rig(lab) as rig:
            answers(rig)
            punctuality(rig)


if __name__ == "__main__":
    main()
