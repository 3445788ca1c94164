"""The faults of a cluster. Each is over, and the cluster whole again, before the next begins."""

import time
from collections import Counter, defaultdict
from contextlib import suppress

from queuety_celery import DatabaseUnavailable
from tests.chaos import recovery
from tests.cluster.deployment import LEASE_SECONDS
from tests.support.waiting import wait_for

MOVING_AGAIN, ALL_MOVED = "seconds until work moved again", "seconds until every job had moved"
BOUNDS = {MOVING_AGAIN: 5, ALL_MOVED: 15}
FAILOVERS = ("kill_primary", "switch_over", "kill_broker", "freeze_primary", "promote_with_a_backlog")
OTHERS = ("cut_a_worker_off", "write_to_every_node")


class Failovers:
    def __init__(self, deployment):
        self._deployment, self._database = deployment, deployment.database
        self.done = Counter()
        self.seconds = {name: defaultdict(list) for name in BOUNDS}

    def strike(self, kind):
        self._kind = kind
        getattr(self, f"_{kind}")()
        self._database.wait_until_whole()
        self._deployment.broker.wait_until_whole()
        self._deployment.supervise()
        self.done[kind] += 1

    def _measure(self, since):
        """``since`` is when the new primary first took a write."""
        outside = self._deployment.outside
        start = outside.end_of_calls()
        entered = wait_for(lambda: [call for call in outside.calls(start) if call.stage == "entered"], 120)
        self.seconds[MOVING_AGAIN][self._kind].append(entered[0].entered_at - since)
        wait_for(self._wait_for_every_job, 120)
        self.seconds[ALL_MOVED][self._kind].append(time.time() - since)

    def _wait_for_every_job(self):
        with suppress(DatabaseUnavailable):  # this process may find the new primary later than a worker
            return recovery.measure(self._deployment, 120)
        return None

    def _kill_primary(self):
        (old := self._database.primary()).kill()
        self._measure(self._database.wait_for_writes(old))

    def _freeze_primary(self):
        (old := self._database.primary()).freeze()
        self._measure(self._database.wait_for_writes(old))
        old.thaw()

    def _switch_over(self):
        self._database.switch_over(old := self._database.primary())
        since = self._database.wait_for_writes(old)
        wait_for(lambda: self._database.primary() not in (old, None), 60)
        self._measure(since)

    def _promote_with_a_backlog(self):
        let_go = self._database.hold_back_appliers(old := self._database.primary())
        time.sleep(1.5)  # for commits that the others receive, and cannot apply
        old.kill()
        time.sleep(9)  # past the election, so that workers reach the new primary while it is behind
        let_go()
        self._measure(self._database.wait_for_writes(old))

    def _kill_broker(self):
        broker = self._deployment.broker
        (old := broker.primary()).process.kill()
        broker.wait_for_writes(old)
        since = time.time()
        self._deployment.supervise()
        self._measure(since)

    def _cut_a_worker_off(self):
        deployment = self._deployment
        with deployment.halting(deployment.on_cable):
            deployment.cable.freeze()
            time.sleep(LEASE_SECONDS + 3)
            deployment.cable.thaw()

    def _write_to_every_node(self):
        """A worker comes whose proxy spreads its connections. It must say so, and use only the right node."""
        deployment = self._deployment
        worker = deployment.start_worker(port=deployment.to_every_node.port)
        worker.wait_until(lambda: any(words in worker.log() for words in ("another node", "takes no writes")))
        time.sleep(5)
        with deployment.halting(worker):
            worker.kill()
