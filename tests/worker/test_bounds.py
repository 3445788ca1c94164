"""No pool, buffer or retry grows without a bound."""

import itertools
import json

import pytest
import sqlalchemy

from queuety_celery.maintenance.expired_leases import LeaseRecovery
from queuety_celery.worker import backlog
from queuety_celery.worker.delivery import Delivery
from tests.app import basic, unruly
from tests.app.order import SHIPPED, order_saga
from tests.support.refusals import failed_attempts
from tests.support.waiting import wait_for


def connections_of(site):
    name = sqlalchemy.make_url(site.database_url).database
    with site.engine.connect() as db:
        query = f"SELECT COUNT(*) - 1 FROM information_schema.processlist WHERE db = '{name}'"
        return db.exec_driver_sql(query).scalar_one()


@pytest.mark.slow
def test_500_greenlets_share_one_pool_and_lose_nothing(lab):
    site = lab.site("mariadb", settings={"queuety_lease_seconds": 5, "queuety_republish_seconds": 30})
    name = sqlalchemy.make_url(site.database_url).database
    with site.engine.begin() as db:
        db.exec_driver_sql(f"CREATE USER {name}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 11")
        db.exec_driver_sql(f"GRANT ALL ON {name}.* TO {name}@'127.0.0.1'")
    flow = site.queuety.workflow("crowd")
    runs = [flow.for_each("items", unruly.nap).dispatch({"items": [0] * 50}) for _ in range(8)]
    runs += [
        flow.for_each("items", unruly.nap_in_transaction).dispatch({"items": [0] * 50}) for _ in range(2)
    ]

    # One to spare, because the server counts a connection for a moment after it was closed.
    url = site.database_url.replace("root@", f"{name}@")
    worker = site.start_worker("--pool=gevent", "--concurrency=500", settings={"queuety_url": url})

    assert {site.finish(run, timeout=120).status.value for run in runs} == {"completed"}
    assert failed_attempts(site, *runs) == []
    assert "max_user_connections" not in worker.log()


def test_an_idle_pool_process_keeps_two_connections_at_most(lab):
    site = lab.site("mariadb", settings={"queuety_embedded_relay": False})
    site.start_worker("--concurrency=1")
    flow = site.queuety.workflow("busy").for_each("items", unruly.nap_in_transaction)
    site.finish(flow.for_each("items", unruly.nap).dispatch({"items": [0] * 3}))
    site.queuety._engine.database.close()

    wait_for(lambda: connections_of(site) <= 2 + 1, what="all to close but these and the heartbeat's")


@pytest.mark.slow
def test_a_pool_process_that_is_replaced_commits_its_result_first(lab):
    server = lab.server("mariadb")
    site = lab.site(server)
    worker = site.start_worker("--concurrency=1", "--max-tasks-per-child=1")
    site.gates.hold("charge")
    run = order_saga(site.queuety).max_attempts(1).dispatch()
    site.effects.wait_for(run, "charge")
    server.stop()
    site.gates.release("charge")
    wait_for(lambda: "This process exits when the database has taken its 1 result" in worker.log())
    server.start()

    assert site.finish(run, timeout=60).state == SHIPPED
    assert site.effects.names(run) == ["reserve", "charge", "ship"]


def test_messages_that_come_during_an_outage_are_not_kept_without_limit(lab):
    server = lab.server("mariadb")
    site = lab.site(server)
    flow = site.queuety.workflow("queued").then(basic.increment)
    runs = [flow.dispatch() for _ in range(3)]
    site.purge_queue()
    executor = site.queuety._runtime().executor
    server.stop()

    for number in range(100_000):
        run = runs[number % 3] if number > 1000 else 10**6 + number
        assert executor.execute(Delivery(run, "1", "task", "here")).summary == "postponed"
    assert len(executor._backlog.get()._waiting) < 2 * backlog.MOST_MESSAGES

    server.start()
    site.start_worker()
    assert [site.finish(run).state for run in runs] == [{"count": 1}] * 3


@pytest.mark.slow
def test_a_handler_that_always_deadlocks_pauses_and_then_fails(site):
    ended = site.finish(site.queuety.workflow("knot").then(unruly.always_deadlock).dispatch(), timeout=60)

    starts = [effect.time for effect in site.effects.of(ended.workflow_id)]
    assert (ended.status, len(starts)) == ("failed", 9)
    assert "Deadlock found" in ended.error
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) >= 0.05


def test_a_join_that_meets_a_bug_fails_with_its_traceback_and_undoes_nothing(desk, monkeypatch):
    flow = desk.flow("a", undoable=True).parallel([desk.step("b")]).compensate_on_failure()
    with monkeypatch.context() as patch:
        patch.setattr("queuety_celery.steps.parallel.Parallel.finish", lambda *_: json.loads(None))
        ended = desk.run(flow)

    assert (ended.status, ended.compensation) == ("failed", None)
    assert ended.error.startswith("TypeError")
    assert any(
        "json" in (event.traceback or "") for event in desk.queuety.workflow_timeline(ended.workflow_id)
    )
    desk.queuety.retry_workflow(ended.workflow_id)
    assert desk.finish(ended.workflow_id).status == "completed"
    assert desk.names(ended.workflow_id) == ["a", "b"]


def test_a_join_that_loses_its_worker_each_time_pauses_and_then_fails(desk, monkeypatch):
    class Killed(BaseException):
        pass

    def die(*_):
        raise Killed

    monkeypatch.setattr("queuety_celery.steps.parallel.Parallel.finish", die)
    run = desk.queuety.workflow("heavy").parallel([desk.step("b")]).dispatch()
    started = desk.now
    for _ in range(5):
        with pytest.raises(Killed):
            desk.finish(run)
        LeaseRecovery(desk.queuety._engine, second_look_seconds=0).run(desk._now() + 1000)

    ended = desk.finish(run)
    assert "last of 5 tries" in ended.error
    assert (desk.now - started).total_seconds() >= 1 + 2 + 3 + 4
