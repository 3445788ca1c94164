"""Rewinds, forks, replays and purges amid generated faults strand no run. QUEUETY_STORMS adds storms."""

import json
import os
import random
from contextlib import suppress

import pytest

from queuety_celery import InvalidPayload, InvalidTransition
from tests.proof.invariants import ends_or_waits_for_a_reason, leaves_no_rows_behind
from tests.proof.test_any_interleaving import Deployment

# The others count steps and effects, which these operations repeat on purpose.
STILL_HOLD = (ends_or_waits_for_a_reason, leaves_no_rows_behind)


class TravellingDeployment(Deployment):
    def __init__(self, weather):
        super().__init__()
        self.chance, self.travels = random.Random(weather), 0

    def operate(self, which, operation, crash_at):
        queuety, run = self.queuety, self.chance.choice(self.runs()[:6])
        step = self.chance.randrange(queuety.workflow_status(run).current_step or 1)
        travel = self.chance.choice(
            [
                *[lambda: queuety.rewind_workflow(run, step)] * 3,
                *[lambda: queuety.replay_workflow(json.dumps(queuety.export_workflow(run)))] * 2,
                lambda: queuety.fork_workflow(run),
                lambda: self.unfinished() and queuety.purge(0),
            ]
        )
        with self.world.process(crash_at), suppress(InvalidTransition, InvalidPayload):
            travel()
            self.travels += 1
        super().operate(which, operation, crash_at)


@pytest.mark.parametrize("storm", range(int(os.environ.get("QUEUETY_STORMS", "2"))))
@pytest.mark.slow
def test_no_run_is_stranded(storm):
    deployment = TravellingDeployment(storm)
    try:
        deployment.storm(f"travel {storm}", may_abandon=storm % 2)
        deployment.recover()
        found = deployment.world.evidence({}).violations(STILL_HOLD)
    finally:
        deployment.world.close()

    assert deployment.travels > 10
    assert found == []
