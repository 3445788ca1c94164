"""Changed states, upgrades and skips amid generated faults. QUEUETY_STORMS adds storms."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from queuety_celery import InvalidTransition
from tests.proof.test_any_interleaving import Deployment


class MendingDeployment(Deployment):
    def __init__(self, weather, skips):
        super().__init__()
        self.chance, self.done = random.Random(weather), Counter()
        self.skips = set()
        self.mends = [self.update, self.upgrade, *[self.skip] * skips]

    def update(self, run):
        """With the value that it has, so that the run must still end in the fault-free state."""
        self.queuety.update_state(run, {"trail": self.queuety.workflow_status(run).state["trail"]})

    def upgrade(self, run):
        if (flow := self.flows.get(self.queuety.workflow_status(run).idempotency_key)) is None:
            raise InvalidTransition("It is a child.")
        self.queuety.upgrade_workflow(run, flow.version(str(self.done.total())).search_by("trail"))

    def skip(self, run):
        self.expected = dict.fromkeys(self.expected)
        self.skips.add((run, self.queuety.workflow_status(run).current_step_name))
        # Later handlers read the trail of a leg, and the results of a wait for agents.
        self.queuety.skip_step(run, {"trail": self.queuety.workflow_status(run).state["trail"], "noise": {}})

    def operate(self, which, operation, crash_at):
        for run in self.runs()[:6]:
            mend = self.chance.choice(self.mends)
            with self.world.process(crash_at), suppress(InvalidTransition):
                mend(run)
                self.done[mend.__name__] += 1
        super().operate(which, operation, crash_at)


@pytest.mark.parametrize("skips", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("storm", range(int(os.environ.get("QUEUETY_STORMS", "1"))))
@pytest.mark.slow
def test_mending_breaks_no_invariant(storm, skips):
    deployment = MendingDeployment(storm, skips)
    try:
        deployment.storm(f"mend {storm}", may_abandon=storm % 2)
        deployment.recover()
        evidence = deployment.world.evidence(deployment.expected)
        evidence.skips = deployment.skips
        found = evidence.violations()
    finally:
        deployment.world.close()

    assert (found, len(deployment.done)) == ([], len(deployment.mends))
