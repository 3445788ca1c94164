import sys

import click

from tests.chaos.audit import report
from tests.chaos.cluster import cluster_on, server_options
from tests.chaos.storm import LEAST_RUNS, RECOVERY, RECOVERY_BOUND, storm


@click.command(context_settings={"show_default": True})
@server_options
@click.option("--seed", default=1, help="Fixes the recipes, the operations and the order of the faults.")
@click.option("--runs", type=click.IntRange(LEAST_RUNS), default=10_000, help="Top-level runs, at least.")
@click.option("--faults", type=click.IntRange(0), default=300, help="Two more end every run.")
@click.option("--minutes", type=click.FloatRange(0), default=60, help="Fail if the load takes longer.")
def main(database, broker, seed, runs, faults, minutes):
    """Run a mixed load through faults. Exits with 1 on any violation."""
    with cluster_on(database, broker) as cluster:
        try:
            figures, found = storm(cluster, seed, runs, faults, minutes * 60, say=click.echo)
        except BaseException:
            click.echo(f"The logs are in {cluster.keep_logs()}")
            raise
        if figures.get(RECOVERY, 0) > RECOVERY_BOUND:
            found.append(f"recovery: took {figures[RECOVERY]:.1f} s, more than {RECOVERY_BOUND} s")
        click.echo(report(cluster, {"servers": f"{database}, {broker}", **figures}, found))
    sys.exit(bool(found))


main()
