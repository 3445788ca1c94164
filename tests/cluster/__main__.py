import itertools
import logging
import os
import random
import statistics
import sys
import time
from contextlib import ExitStack

import click

from tests.chaos.audit import audit, report
from tests.chaos.storm import Load, mixed_load
from tests.cluster.brokers import QuorumQueues, RedisUnderSentinel
from tests.cluster.databases import Galera, GroupReplication
from tests.cluster.deployment import Deployment
from tests.cluster.failovers import BOUNDS, FAILOVERS, OTHERS, Failovers
from tests.support.lab import Lab
from tests.support.waiting import wait_for

CLUSTERS = {"group": (GroupReplication, RedisUnderSentinel), "galera": (Galera, QuorumQueues)}
_PATIENCE_SECONDS = 60


def through_failovers(deployment, seed, runs, count, only):
    started, driver, faults = (
        time.monotonic(),
        mixed_load(deployment, seed, random.Random(seed)),
        Failovers(deployment),
    )
    kinds = list(itertools.islice(itertools.cycle(only or FAILOVERS), count))
    for place, kind in enumerate(() if only else OTHERS, 1):
        kinds.insert(count * place // 3, kind)
    with Load(driver).running() as load:
        load.allow(sys.maxsize)
        for kind in kinds:
            before = driver.dispatched
            wait_for(lambda before=before: load.require_health() or driver.dispatched > before + 20, 120)
            click.echo(f"{time.monotonic() - started:6.0f} s {driver.dispatched:7} runs  {kind}", nl=False)
            faults.strike(kind)
            click.echo(
                "".join(
                    f"  {by_kind[kind][-1]:.1f} s" for by_kind in faults.seconds.values() if kind in by_kind
                )
            )
        wait_for(lambda: load.require_health() or driver.dispatched >= runs, 3600, interval=0.5)
    driver.settle(_PATIENCE_SECONDS)
    figures, found = audit(deployment, driver)
    for name, by_kind in faults.seconds.items():
        every = list(itertools.chain(*by_kind.values()))
        figures[f"{name}: "] = f"median {statistics.median(every):.1f}, at most {max(every):.1f}"
        found += [
            f"slow: after {kind}, {max(some):.1f} {name}"
            for kind, some in by_kind.items()
            if max(some) > BOUNDS[name]
        ]
    minutes = (time.monotonic() - started) / 60
    return {"dispatched": driver.dispatched, **figures, "faults": faults.done, "minutes": minutes}, found


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(CLUSTERS)))
@click.option("--seed", default=1)
@click.option("--runs", default=3000, help="Top-level runs, at least.")
@click.option("--failovers", type=click.IntRange(1), default=25, help="One in five is the broker's.")
@click.option("--only", type=click.Choice(FAILOVERS), multiple=True, help="Leave out the other faults.")
def main(names, seed, runs, failovers, only):
    """Run the chaos workload on real clusters, through failovers. Exits with 1 on any violation."""
    # These outrank an app's own settings, and would point the faults at someone's real broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    logging.disable(logging.ERROR)  # the workload fails on purpose
    has_failed = False
    for name in names or CLUSTERS:
        with Lab() as lab, ExitStack() as stack:
            servers = (kind(lab.directory, stack) for kind in CLUSTERS[name])
            try:
                deployment = Deployment(lab, stack, *servers)
                figures, found = through_failovers(deployment, seed, runs, failovers, only)
            except BaseException:
                click.echo(f"The logs are in {lab.keep_logs()}")
                raise
            click.echo(report(deployment, {"cluster": name, **figures}, found))
            has_failed |= bool(found)
    sys.exit(has_failed)


main()
