"""A repeated idempotency key or signal id: with other data, and after a purge."""

import pickle
from contextlib import nullcontext
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from queuety_celery import IdempotencyConflict, InvalidTransition
from tests.support.workbench import Workbench

pytestmark = pytest.mark.all_databases


@pytest.fixture(params=["dispatch", "dispatch_many", "the caller's transaction"])
def dispatch(request, bench):
    flow = bench.flow(bench.handler("pay"))

    def start(payload, key="order-1", **options):
        if request.param == "dispatch_many":
            return flow.dispatch_many([payload], keys=[key], **options)[0]
        with nullcontext() if request.param == "dispatch" else bench.site.engine.begin() as db:
            return flow.idempotency_key(key, **options).dispatch(payload, connection=db)

    return start


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.slow_on_mysql
def test_a_key_takes_one_payload(bench, dispatch, is_purged):
    run = dispatch({"amount": 30, "to": "ann"})
    bench.drain()
    assert bench.queuety.purge(0 if is_purged else 3600) == is_purged

    with pytest.raises(IdempotencyConflict, match="any_payload=True") as refusal:
        dispatch({"amount": 3000, "to": "ann"})

    assert pickle.loads(pickle.dumps(refusal.value)).workflow_id == run
    assert dispatch({"to": "ann", "amount": 30}) == dispatch({"amount": 3000}, any_payload=True) == run
    bench.drain()
    assert (len(bench.calls), len(bench.queuety.list_workflows())) == (1, not is_purged)


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.slow_on_mysql
def test_deleting_a_run_frees_its_key(bench, dispatch, is_purged):
    run = dispatch({"amount": 30})
    bench.drain()
    bench.queuety.purge(0 if is_purged else 3600)

    bench.queuety.delete_workflow(run)

    assert dispatch({"amount": 3000}) != run


def test_a_purged_key_is_free_after_its_retention_and_takes_no_signal_before(lab, bench):
    flow = bench.flow(bench.handler("pay")).idempotency_key("order-1")
    run = flow.dispatch()
    bench.drain()
    bench.queuety.purge(0)
    with pytest.raises(InvalidTransition, match="was purged"):
        bench.queuety.signal_by_key("limited", "order-1", "paid", hold_for=60)

    hasty = Workbench(
        lab.site(url=bench.site.database_url, migrate=False, settings={"queuety_key_retention": 0})
    )
    hasty.queuety.purge(0)

    assert (bench.site.count_rows("queuety_purged_keys"), flow.dispatch() != run) == (0, True)


class Order(BaseModel):
    amount: int
    ref: UUID = Field(default_factory=uuid4)


def test_what_a_model_fills_in_is_not_compared(desk):
    flow = desk.flow("pay").idempotency_key("order-1")

    assert flow.dispatch(Order(amount=30)) == flow.dispatch(Order(amount=30)) == flow.dispatch({"amount": 30})


def test_one_call_with_one_key_for_two_payloads_starts_nothing(bench):
    with pytest.raises(IdempotencyConflict):
        bench.flow(bench.handler("pay")).dispatch_many([{"amount": 30}, {"amount": 3000}], keys=["a", "a"])

    assert bench.queuety.list_workflows() == []


def test_a_generator_may_fill_one_dict_again_and_again(desk):
    def payloads():
        payload = {}
        for payload["n"] in range(3):
            yield payload

    assert [desk.status(run).state["n"] for run in desk.flow("pay").dispatch_many(payloads())] == [0, 1, 2]


def test_a_signal_id_is_unique_for_each_name(bench):
    run = bench.flow().wait_for_signals(["paid", "shipped"]).dispatch()

    for name in ("paid", "paid", "shipped"):
        bench.queuety.signal(run, name, signal_id="order-1")

    assert (bench.status(run).status, len(bench.queuety.workflow_signals(run))) == ("completed", 2)
