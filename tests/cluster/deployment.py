"""The chaos run's workers, on a database cluster and a broker that fails over."""

import itertools
from collections import Counter
from types import SimpleNamespace

from tests.chaos.cluster import WORKERS, Cluster
from tests.chaos.outside import OutsideInFiles
from tests.cluster.databases import HAProxy, ask
from tests.proof import money, workload
from tests.support.server import HOST

LEASE_SECONDS = 10
# All else is as the defaults have it, with a relay in each worker.
_SETTINGS = {
    "queuety_lease_seconds": LEASE_SECONDS,
    "queuety_republish_seconds": None,
    "queuety_poll_seconds": None,
}


def url_at(port):
    # Not root, whom read_only does not bind.
    return f"mysql+pymysql://application@{HOST}:{port}/site_0?ssl_disabled=true"


class Deployment(Cluster):
    def __init__(self, lab, stack, database, broker):
        self._lab, self.database, self.broker = lab, database, broker
        ask(
            database.port,
            "CREATE DATABASE site_0",
            "CREATE USER application",
            "GRANT ALL ON site_0.* TO application",
        )
        self.site = lab.site(
            url=url_at(database.port), broker=broker, settings={**_SETTINGS, **broker.settings}
        )
        self.site.fork_celery, self.queuety = True, self.site.queuety
        self.administrator = SimpleNamespace(url=url_at(database.port))
        self.outside = OutsideInFiles(self.site.directory)
        workload.register(self.queuety, self.outside)
        money.register(self.queuety, self.outside)
        workload.payments.create(self.site.engine)
        ask(database.port, "ALTER TABLE site_0.payments ADD id BIGINT AUTO_INCREMENT PRIMARY KEY")
        # One worker's network, which a fault can cut.
        self.cable = stack.enter_context(HAProxy.before(lab.directory / "cable", [database.port]))
        self.to_every_node = stack.enter_context(
            HAProxy.before(lab.directory / "spreading", [one.port for one in database.nodes])
        )
        self._uses_django = itertools.cycle([True, False])
        self.halts, self.retiring, self.relays = [], {}, []
        self.known_exits, self.unknown_exits = Counter(), []
        self.on_cable = None
        self.workers = [self.start_worker() for _ in range(WORKERS)]
        self.wait_until_ready()

    def note_exit(self, process):
        """It excuses no lost lease: a worker that Celery ends in a failover must finish its steps."""
        self.note_cause_of_exit(process)

    def start_worker(self, lacking=(), port=None):
        if port or (self.on_cable and self.on_cable.alive):
            return super().start_worker(lacking, queuety_url=url_at(port or self.database.port))
        self.on_cable = super().start_worker(lacking, queuety_url=url_at(self.cable.port))
        return self.on_cable
