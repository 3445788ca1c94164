"""Money under generated faults and operators. QUEUETY_SEED and QUEUETY_STORMS widen the search."""

import os
import random
from contextlib import closing

import pytest

from queuety_celery.engine import owed, strays
from queuety_celery.operations import purge
from queuety_celery.steps.run_workflow import RunWorkflow
from queuety_celery.store.tables.run import Visit
from tests.proof import internals
from tests.proof.cashier import Cashier
from tests.proof.world import TASK_CRASH_POINTS, World

SEED = int(os.environ.get("QUEUETY_SEED", "1"))


def storm(weather, orders):
    """The ledger's violations, and what the operators did."""
    chance, attended = random.Random(weather), set()
    with closing(World()) as world:
        cashier = Cashier(world.queuety, world, chance)

        def move(faults):
            """False once there is nothing left to do."""
            crash_at = chance.randrange(TASK_CRASH_POINTS) if chance.random() < faults else None
            if world.messages and (not world.in_flight or chance.random() < 0.7):
                world.deliver(world.messages.pop(chance.randrange(len(world.messages))), crash_at)
            elif world.in_flight and chance.random() < faults:
                world.kill(chance.choice(world.in_flight))
            elif world.in_flight:
                world.proceed(chance.choice(world.in_flight), crash_at)
            elif (
                idle := set(internals.connected(world.queuety, internals.runs_that_need_attention)) - attended
            ):
                attended.add(min(idle))
                with world.process():
                    cashier.attend(min(idle)[0])
            elif (seconds := world.seconds_to_next_timer()) is not None:
                world.jump(max(seconds, 0) + 1)
                world.relay_pass()
            else:
                return False
            return True

        for _ in range(orders):
            with world.process():
                cashier.dispatch()
            for _ in range(chance.randint(5, 30)):
                move(faults=0.04)
                if chance.random() < 0.05:
                    with world.process():
                        cashier.meddle()
        while move(faults=0):
            pass
        leaks = internals.connected(world.queuety, lambda db: list(internals.leaked_slots(db)))
        return [*cashier.violations(world.account), *leaks], +cashier.done


@pytest.mark.parametrize("number", range(int(os.environ.get("QUEUETY_STORMS", "1"))))
def test_no_run_says_that_nothing_is_owed_while_money_is(number):
    found, done = storm(f"{SEED}.{number}", orders=80)

    assert found == []
    assert {
        "cancel_workflow",
        "retry_compensation(held)",
        "dismiss_compensation",
        "update_state",
        "purged",
    } <= set(done)


FAULTS = {
    "a step in doubt is not held": (owed, "doubt_of", lambda view: None),
    "a completed child is not undone": (RunWorkflow, "undoes_child", False),
    "a late branch is dropped": (strays, "note_late", lambda *arguments: None),
    "a failed run is purged while it owes": (purge, "may_owe", lambda *arguments: False),
    "a mend reaches the refund": (
        Visit,
        "began_with",
        property(lambda visit: None, lambda visit, value: None),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_ledger_finds_a_fault_that_is_put_back(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])

    found = next(filter(None, (storm(f"fault {number}", orders=80)[0] for number in range(6))), [])

    assert found
    assert all(line.startswith("ledger: ") for line in found)
