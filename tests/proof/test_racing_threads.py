"""Generated workflows and faults under real row locks. QUEUETY_SEED and QUEUETY_RACES widen the search."""

import os
import random
from contextlib import closing

import pytest

from tests.proof import workload
from tests.proof.reference import fault_free_state
from tests.proof.threaded_world import OPEN_RUNS, SLEEP_SECONDS, ThreadedWorld
from tests.support.waiting import wait_for

SEED = int(os.environ.get("QUEUETY_SEED", "1"))
RUNS = 40
DEADLINE_SECONDS = 0.5


def lock_waits(world):
    query = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_waits'"
    return int(world.database.run(lambda db: db.exec_driver_sql(query).one()[1]))


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize("race", range(int(os.environ.get("QUEUETY_RACES", "1"))))
@pytest.mark.slow_on_mysql
def test_no_race_between_workers_relays_and_operators_breaks_an_invariant(lab, database, race):
    seed = f"{SEED}.{database}.{race}"
    chance, expected = random.Random(seed), {}
    recipes = [workload.random_recipe(chance, DEADLINE_SECONDS) for _ in range(RUNS)]
    states = [fault_free_state(recipe.parts) for recipe in recipes]

    with closing(ThreadedWorld(lab.shared_server(database).create_database(), seed)) as world:

        def wait_for_fewer_runs_than(count):
            def are_fewer():
                return len([run for run in world.open_runs() if run.parent_id is None]) < count

            wait_for(are_fewer, timeout=120, what="runs to end", interval=0.05)

        waits_before = lock_waits(world)
        with world.running():
            for number, (recipe, state) in enumerate(zip(recipes, states, strict=True)):
                wait_for_fewer_runs_than(OPEN_RUNS)
                run = workload.build(world.queuety, recipe, sleep=SLEEP_SECONDS).dispatch(workload.PAYLOAD)
                expected[run] = state
                # Not all, because a cancel also ends a run that was stuck, and would hide it.
                if number % 3 == 0:
                    world.cancellable.add(run)
            world.faulty = False
            wait_for(lambda: not world.open_runs(), timeout=120, what="every run to end", interval=0.05)

        assert world.evidence(expected).violations() == []
        assert world.excesses == []
        assert lock_waits(world) > waits_before
        assert {"crash", "lease lost", "message doubled", "pause"} <= set(+world.happened)
