"""This library beside bare Celery, DBOS and Temporal: the same empty work, interleaved over rounds."""

import argparse
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec

import psutil

from benchmarks import chart
from benchmarks.rig import Rig, ratios, spread
from benchmarks.systems import Dbos, Floor, OnCelery, Temporal
from benchmarks.workload import SAGA_STEPS
from tests.support.lab import Lab
from tests.support.programs import MissingServer

STEPS, IDLE_STEPS, BRANCHES, SAGAS = 10, 50, 1000, 60
FAR = " +1 ms"
OURS, INLINE = "queuety_celery", "queuety_celery inline"
THROUGHPUT, CPU = f"Runs of {STEPS} empty steps, steps a second", "CPU for each of those steps, ms"
IDLE, ONE_STEP = "An idle run's step, ms", "Dispatch to the end of one step, ms"
FAN, SAGA = f"{BRANCHES:,} branches, s", "Sagas with 20 kB and 20 ms a step, steps a second"


def cpu_seconds(processes):
    total = time.process_time()
    for leader in (psutil.Process(process.pid) for process in processes):
        for process in (leader, *leader.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def measure(system):
    timed = system.rig.timed

    def alone(steps, times):
        def once():
            time.sleep(0.05)  # idle: the previous run's last commit is over
            return timed(system.sequence(steps), steps)

        return statistics.median(once() for _ in range(times)) / steps * 1000

    with system.running(loaded=False):
        timed(system.sequence(3), 3, runs=5)  # warms up
        found = {IDLE: alone(IDLE_STEPS, 3), ONE_STEP: alone(1, 15)}
        if system.has_saga:
            found[SAGA] = SAGAS * SAGA_STEPS / timed(system.saga(), SAGA_STEPS, SAGAS)
        time.sleep(0.2)
    with system.running(loaded=True) as processes:
        timed(system.sequence(2), 2, runs=40)
        cpu_before = cpu_seconds(processes)
        found[THROUGHPUT] = system.runs * STEPS / timed(system.sequence(STEPS), STEPS, system.runs)
        found[CPU] = (cpu_seconds(processes) - cpu_before) / (system.runs * STEPS) * 1000
        if system.has_fans:
            found[FAN] = timed(system.fan(BRANCHES), BRANCHES)
        time.sleep(0.5)  # lets the last runs end, so that none is recovered in the next round
    return found


def installed_systems(lab, stack, is_wanted):
    @cache
    def rig(database, distant, driver=None):
        if driver and not find_spec("MySQLdb"):
            raise MissingServer("mysqlclient is not installed: pip install mysqlclient")
        return stack.enter_context(Rig(lab, database, start=False, distant=distant, driver=driver))

    def near_or_far(distant):
        return {
            OURS: lambda name: OnCelery(name, rig("mariadb", distant), True),
            INLINE: lambda name: OnCelery(name, rig("mariadb", distant), True, inline=True),
            "DBOS inline": lambda name: Dbos(name, rig("mariadb", False), stack, "inline", distant),
        }

    makers = {
        "Floor": lambda name: Floor(name, rig("mariadb", False)),
        "Floor inline": lambda name: Floor(name, rig("mariadb", False), inline=True),
        "Bare Celery": lambda name: OnCelery(name, rig("mariadb", False), False),
        **near_or_far(False),
        f"{INLINE}, threads": lambda name: OnCelery(
            name, rig("mariadb", False), True, inline=True, pool="threads", concurrency=8
        ),
        f"{INLINE}, mysqlclient": lambda name: OnCelery(name, rig("mariadb", False, "mysqldb"), True, True),
        f"{OURS}, MySQL": lambda name: OnCelery(name, rig("mysql", False), True),
        f"{INLINE}, MySQL": lambda name: OnCelery(name, rig("mysql", False), True, inline=True),
        "DBOS queued": lambda name: Dbos(name, rig("mariadb", False), stack, "queued", False),
        **{name + FAR: make for name, make in near_or_far(True).items()},
        # Its database is inside its server, so nothing can be put before it.
        "Temporal dev server": lambda name: Temporal(rig("mariadb", False)),
    }
    for name in filter(is_wanted, makers):
        try:
            yield makers[name](name)
        except MissingServer as missing:
            print(f"Left out, because {missing}")


def report(results):
    for work, by_system in results.items():
        print(
            f"\n{work}: median (range); then as a multiple of bare Celery and of DBOS inline, round by round"
        )
        for name, values in by_system.items():
            others = ("Bare Celery", "DBOS inline" + FAR * name.endswith(FAR))
            beside = [spread(ratios(values, by_system[other])) for other in others if other in by_system]
            print(f"  {name:<36}", *(f"{figure:<30}" for figure in (spread(values), *beside)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression that picks systems by name")
    parser.add_argument("--chart", help="write an SVG chart to this file")
    options = parser.parse_args()
    results = defaultdict(lambda: defaultdict(list))
    with Lab() as lab, ExitStack() as stack:
        systems = list(installed_systems(lab, stack, re.compile(options.only).search))
        for number in range(options.rounds):
            for system in reversed(systems) if number % 2 else systems:
                for work, value in (found := measure(system)).items():
                    results[work][system.name].append(value)
                print(
                    f"Round {number + 1}, {system.name}:", *(f"{v:.2f}" for v in found.values()), flush=True
                )
    report(results)
    if options.chart:
        hidden = "MySQL|Floor|mysqlclient|ms$"
        shown = {
            work: {name: values for name, values in results[work].items() if not re.search(hidden, name)}
            for work in (THROUGHPUT, SAGA, FAN)
        }
        chart.draw(shown, options.chart)


if __name__ == "__main__":
    main()
