import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app import basic

pytestmark = pytest.mark.all_databases


def test_a_repeated_key_returns_the_first_run_and_starts_nothing(site):
    flow = site.queuety.workflow("once").then(basic.increment).idempotency_key("order-1")
    first = site.finish(flow.dispatch({"count": 10})).workflow_id

    assert flow.dispatch({"count": 10}) == first
    assert (site.status(first).state, site.status(first).idempotency_key) == ({"count": 11}, "order-1")
    assert len(site.queuety.list_workflows(name="once")) == 1


def test_keys_are_exact(site):
    flow = site.queuety.workflow("exact").then(basic.do_nothing)
    keys = ["key", "KEY", "kéy", "ke\u0301y", "key ", " key", "\U0001f511", "\U0001f512"]
    runs = {key: flow.idempotency_key(key).dispatch() for key in keys}

    assert len(set(runs.values())) == len(keys)
    for key, run in runs.items():
        assert [found.workflow_id for found in site.queuety.list_workflows(idempotency_key=key)] == [run]


def test_keys_are_scoped_to_the_exact_workflow_name(site):
    flows = [site.queuety.workflow(name).then(basic.do_nothing) for name in ("scope", "Scope", "other")]

    assert len({flow.idempotency_key("shared").dispatch() for flow in flows}) == 3


def test_racing_dispatches_share_one_run(site):
    flow = site.queuety.workflow("raced key").then(basic.increment)
    start = threading.Barrier(6)

    def dispatch(key):
        start.wait()
        return flow.idempotency_key(key).dispatch()

    with ThreadPoolExecutor(6) as pool:
        for number in range(5):
            [run] = set(pool.map(dispatch, [f"race-{number}"] * 6))
            assert site.finish(run).state == {"count": 1}
    assert len(site.queuety.list_workflows(name="raced key")) == 5
