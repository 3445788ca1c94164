"""Which process a step's CPU is spent in, beside bare Celery and the floor."""

from collections import defaultdict
from statistics import median

import psutil

from benchmarks.fan_out import bare_chord, for_each
from benchmarks.rig import Rig
from tests.support.lab import Lab

STEPS, RUNS, BRANCHES, ROUNDS = 10, 300, 1000, 5


def milliseconds_of_cpu(rig, broker):
    worker = psutil.Process(rig.worker.pid)
    groups = {
        "dispatcher": [psutil.Process()],
        "worker's parent": [worker],
        "pool": worker.children(),
        "database": [psutil.Process(rig.database.process.pid)],
        "brokers": [
            process
            for leader in {psutil.Process(server.process.pid) for server in (rig.redis, broker or rig.redis)}
            for process in (leader, *leader.children(recursive=True))
        ],
    }
    return {name: 1000 * sum(sum(one.cpu_times()[:2]) for one in some) for name, some in groups.items()}


def profile(title, rig, works, size, runs, broker=None):
    """Each work is ``runs`` runs of ``size`` steps or branches."""
    found = defaultdict(lambda: defaultdict(list))
    for _ in range(1 + ROUNDS):  # the first warms up
        for name, start in works.items():
            before = milliseconds_of_cpu(rig, broker)
            rig.timed(start, size, runs)
            used = {group: now - before[group] for group, now in milliseconds_of_cpu(rig, broker).items()}
            for group, milliseconds in {**used, "all": sum(used.values())}.items():
                found[name][group].append(milliseconds / (size * runs))
    print(f"{title}: ms of CPU for each")
    for name, groups in found.items():
        print(f"  {name:<24}", *(f"{group} {median(rounds[1:]):.2f}  " for group, rounds in groups.items()))


def inline_steps(rig):
    return {
        "bare Celery": rig.bare_chain(STEPS),
        "the floor, inline": rig.inline_floor(STEPS),
        "ours, inline": rig.sequence(STEPS, inline=True),
    }


def main():
    with Lab() as lab:
        with Rig(lab) as rig:
            tasks = {
                "the floor": rig.bare_chain(STEPS, "_floor"),
                "ours": rig.sequence(STEPS),
                "under a concurrency": rig.sequence(STEPS, "_wide"),
                "under a rate": rig.sequence(STEPS, "_fast"),
            }
            profile("Steps on MariaDB", rig, inline_steps(rig) | tasks, STEPS, RUNS)
        with Rig(lab, "mysql") as rig:
            profile("Steps on MySQL", rig, inline_steps(rig), STEPS, RUNS)
        rabbitmq = lab.server("rabbitmq")
        with Rig(lab, settings={"broker_url": rabbitmq.create_database()}) as rig:
            fans = {
                "bare Celery": bare_chord(rig, BRANCHES),
                "the floor": bare_chord(rig, BRANCHES, "_floor"),
                "ours": for_each(rig, BRANCHES),
            }
            profile("Branches on RabbitMQ", rig, fans, BRANCHES, 1, rabbitmq)


if __name__ == "__main__":
    main()
