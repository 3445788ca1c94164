import os
import signal

import pytest

from queuety_celery.store.queries import workers
from queuety_celery.store.queries.workers import Worker
from queuety_celery.values.formats import FORMAT
from tests.app import basic
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("database_name", "pool"), [("sqlite", "prefork"), ("mysql", "gevent")])
@pytest.mark.slow_on_mysql
def test_a_worker_records_its_queues_from_its_start_to_its_clean_end(lab, database_name, pool):
    site = lab.site(database_name, settings={"queuety_embedded_relay": False})

    def alive():
        return site.queuety._engine.database.run(workers.alive)

    def queues():
        return [worker.queues for worker in alive()]

    process = site.start_worker(f"--pool={pool}", "--queues=celery,reports")
    assert wait_for(alive) == [Worker("worker0@test", ["celery", "reports"], FORMAT, pool, 2)]
    site.app.control.cancel_consumer("reports", reply=True, limit=1, timeout=30)
    site.app.control.add_consumer("mail")
    wait_for(lambda: queues() == [["celery", "mail"]])

    site.gates.hold("look")
    site.effects.wait_for(site.queuety.workflow("last").then(basic.look).dispatch(), "look")
    os.kill(process.pid, signal.SIGTERM)
    wait_for(lambda: queues() == [[]])
    site.gates.release_all()
    wait_for(lambda: not process.alive)
    assert site.count_rows("queuety_workers") == 0
    assert "Traceback" not in process.log()


def test_a_cold_shutdown_removes_the_row_too(private_site):
    process = private_site.start_worker()
    wait_for(lambda: private_site.count_rows("queuety_workers"))
    os.kill(process.pid, signal.SIGQUIT)
    wait_for(lambda: not process.alive)
    assert private_site.count_rows("queuety_workers") == 0
