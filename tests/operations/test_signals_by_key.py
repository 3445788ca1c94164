from uuid import uuid4

import pytest

from queuety_celery import END, InvalidTransition, WorkflowNotFound
from queuety_celery.admin import Admin
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases


@pytest.fixture
def key():
    return f"order {uuid4()}"


@pytest.fixture
def flow(site, key):
    return site.queuety.workflow("order").wait_for_signal("paid", "paid").idempotency_key(key)


def test_a_run_is_found_and_signalled_by_its_key(site, flow, key):
    queuety = site.queuety
    assert queuety.find_workflow("order", key) is None
    with pytest.raises(WorkflowNotFound, match="hold_for"):
        queuety.signal_by_key("order", key, "paid")
    run = flow.dispatch()

    assert [
        queuety.find_workflow(*by) for by in [("order", key), ("order", key.upper()), ("other", key)]
    ] == [run, None, None]
    assert [queuety.signal_by_key("order", key, "paid", 30, signal_id="a") for _ in range(2)] == [run] * 2
    assert site.finish(run).state == {"paid": 30}
    with pytest.raises(InvalidTransition):
        queuety.signal_by_key("order", key, "paid", hold_for=60)


def test_held_signals_reach_the_run_in_order_before_its_first_step(site, key):
    for number, signal_id in [(1, "a"), (2, None), (3, "a")]:
        assert (
            site.queuety.signal_by_key("order", key, "n", {"n": number}, signal_id=signal_id, hold_for=60)
            is None
        )

    run = site.queuety.workflow("order").on_signal("n").choose("n", {2: END}).idempotency_key(key).dispatch()

    assert site.status(run).status == "completed"


def test_a_held_signal_expires(site, flow, key):
    site.queuety.signal_by_key("order", key, "expiring", hold_for=0.1)
    wait_for(lambda: "expiring" in [one.name for one in Admin(site.queuety).inspector.expired_signals(50)])

    assert site.queuety.workflow_signals(flow.dispatch()) == []


def test_a_rollback_takes_a_held_signal_back(site, flow, key):
    with site.engine.connect() as db:
        site.queuety.signal_by_key("order", key, "paid", 1, hold_for=60, connection=db)
    with site.engine.begin() as db:
        site.queuety.signal_by_key("order", key, "paid", 2, hold_for=60, connection=db)

    assert site.finish(flow.dispatch()).state == {"paid": 2}


@pytest.mark.databases("mariadb", "mysql")
def test_a_dispatch_whose_snapshot_is_older_than_the_signal_still_gets_it(site, flow, key):
    with site.engine.begin() as db:
        db.exec_driver_sql("SELECT COUNT(*) FROM queuety_held_signals")
        site.queuety.signal_by_key("order", key, "paid", 30, hold_for=60)
        run = flow.dispatch(connection=db)
        # It holds no gap, so others go on.
        site.queuety.signal_by_key("order", f"{key}2", "paid", hold_for=1)

    assert site.finish(run).state == {"paid": 30}
