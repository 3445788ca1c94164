"""A long load without faults, in waves. What the processes hold at rest after each wave must stay flat."""

import random
import sys
import time

import click
import psutil
import redis

from tests.chaos import census, recipes, tables
from tests.chaos.audit import audit, report
from tests.chaos.cluster import cluster_on, server_options
from tests.chaos.driver import Driver
from tests.proof import internals
from tests.support.server import HOST

WAVES, WARM_UP_WAVES = 10, 3
_KINDS = [kind for kind in recipes.EVERY_KIND if kind != "broken"]
_PATIENCE_SECONDS = 30
_MIB = 2**20
# Celery leaves a marker behind each chord for this long, so their number follows the rate of the load.
_CHORD_MARKER_SECONDS = 300
_NEVER_EXPIRES = -1
# Pools open their connections on first need, and allocators keep a little of what is freed.
ALLOWED_GROWTH = {
    "worker MiB": 2,
    # Each failed task leaves Celery's copy of its traceback, some 400 KiB, until Python's next full
    # collection. So a child's size saws up and down, and the blocks that it holds are the finer measure.
    "pool child MiB": 32,
    "pool child kiloblocks": 5,
    "relay MiB": 2,
    "database connections": 6,
    "Redis keys": 2,
    "Redis clients": 6,
    "Redis subscriptions": 0,
    "outbox rows": 0,
}


def sample(cluster, wave):
    """Memory is that of the largest process in each role."""

    def largest(processes):
        return max(psutil.Process(process.pid).memory_info().rss for process in processes) / _MIB

    children = [child for worker in cluster.workers for child in cluster.pool_of(worker)]
    blocks = max(census.take(cluster.site, children, wave))
    client = cluster.redis_client
    clients = client.client_list()
    return {
        "worker MiB": largest(cluster.workers),
        "pool child MiB": largest(children),
        "pool child kiloblocks": blocks / 1000,
        "relay MiB": largest(cluster.relays),
        "database connections": int(cluster.rows("SHOW GLOBAL STATUS LIKE 'Threads_connected'")[0][1]),
        "Redis keys": sum(_lasting_keys(cluster.redis, name) for name in client.info("keyspace")),
        "Redis clients": len(clients),
        "Redis subscriptions": sum(int(one["sub"]) + int(one["psub"]) for one in clients),
        "outbox rows": internals.connected(cluster.queuety, internals.jobs),
    }


def steps_completed(cluster):
    return cluster.rows(tables.STEPS_COMPLETED)[0][0]


def _lasting_keys(server, database_name):
    with redis.Redis(HOST, server.port, int(database_name.removeprefix("db"))) as client:
        lives = client.pipeline(transaction=False)
        for key in client.scan_iter(count=1000):
            lives.ttl(key)
        return sum(life == _NEVER_EXPIRES or life > _CHORD_MARKER_SECONDS for life in lives.execute())


def growth(samples):
    """A line for each measure that rose too far above its peak during warm-up."""
    for name, allowed in ALLOWED_GROWTH.items():
        values = [one[name] for one in samples]
        warm, later = max(values[:WARM_UP_WAVES]), max(values[WARM_UP_WAVES:])
        if later > warm + allowed:
            yield f"growth: {name} rose from {warm:.1f} to {later:.1f}, by more than {allowed}"


def soak(cluster, seed, steps, seconds, say):
    started, chance = time.monotonic(), random.Random(seed)
    # No cancels: the chord of an abandoned fan-out stays for the host's result_expires, as any result does.
    driver = Driver(cluster, chance, recipes.pool(chance, _KINDS), meddling=0)
    samples = []
    say("  ".join(["  steps", *ALLOWED_GROWTH]))
    for wave in range(1, WAVES + 1):
        # Every run has two steps or more, so this closes in on the wave's end without counting often.
        while (missing := steps * wave // WAVES - steps_completed(cluster)) > 0:
            up_to = driver.dispatched + missing // 4 + 1
            while driver.dispatched < up_to:
                if time.monotonic() - started > seconds:
                    return {}, [f"out of time: {steps_completed(cluster)} steps"]
                driver.turn(up_to)
            driver.settle(_PATIENCE_SECONDS)
        samples.append(sample(cluster, wave))
        cells = (f"{round(value, 1):>{len(name)}}" for name, value in samples[-1].items())
        say("  ".join([f"{steps_completed(cluster):7}", *cells]))
    load_seconds = time.monotonic() - started
    figures, found = audit(cluster, driver)
    return {**figures, "seconds of load": load_seconds}, [*growth(samples), *found]


@click.command(context_settings={"show_default": True})
@server_options
@click.option("--seed", default=1, help="Fixes the recipes and the operations.")
@click.option("--steps", type=click.IntRange(1000), default=100_000, help="Completed steps, at least.")
@click.option("--minutes", type=click.FloatRange(0), default=90, help="Fail if the load takes longer.")
def main(database, broker, seed, steps, minutes):
    """Run a long load. Exits with 1 if anything grows after warm-up, or on any violation."""
    with cluster_on(database, broker, fork_celery=False) as cluster:
        figures, found = soak(cluster, seed, steps, minutes * 60, click.echo)
        click.echo(report(cluster, {"servers": f"{database}, {broker}", **figures}, found))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
