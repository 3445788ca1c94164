"""What branches, signals and other runs may put into the state, and keys that start with an underscore."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from queuety_celery import CANCEL, InvalidPayload
from tests.support.tills import charging


def two_charges(desk, second="B", **options):
    steps = [desk.step("card", {"charge_id": "A"}), desk.step("voucher", {"charge_id": second})]
    return desk.flow("reserve", undoable=True).parallel(steps, "pay", **options)


def test_two_branches_that_give_one_key_two_values_fail_the_run_and_undo_nothing(desk):
    run = desk.run(two_charges(desk).compensate_on_failure())

    assert (run.status, run.compensation, desk.keys("undo_reserve")) == ("failed", None, [])
    assert run.error.startswith(
        "InvalidState: in step 'pay', branch 0 and branch 1 give 'charge_id' different"
    )
    desk.queuety.upgrade_workflow(run.workflow_id, two_charges(desk, overwrite=True))
    desk.queuety.retry_workflow(run.workflow_id)
    assert (desk.finish(run.workflow_id).state["charge_id"], len(desk.keys("card"))) == ("B", 1)


def test_the_refund_of_branches_that_clash_is_held_even_with_partial(desk):
    run = desk.run(two_charges(desk).compensate_with(desk.step("refund"), partial=True)).workflow_id

    assert desk.cancel(run).error.startswith("InDoubt: step 'pay' has branches that gave one key different")


def test_equal_values_do_not_clash(desk):
    assert desk.run(two_charges(desk, second="A")).status == "completed"


def test_a_signal_does_not_replace_the_orders_amount_and_is_kept_for_a_retry(desk):
    run = desk.settled(charging(desk).wait_for_signal("paid").compensate_on_failure(), {"amount": 30})
    desk.queuety.signal(run, "paid", {"amount": 3000})

    status = desk.finish(run)
    assert (status.status, status.compensation, status.state["amount"]) == ("failed", None, 30)
    assert "the signal 'paid' would replace state['amount']" in status.error
    assert [signal.consumed for signal in desk.queuety.workflow_signals(run)] == [False]
    desk.queuety.update_state(run, {}, remove=["amount"])
    desk.queuety.retry_workflow(run)
    assert desk.finish(run).state["amount"] == 3000


class Order(BaseModel):
    amount: int
    status: str = "new"


@dataclass
class PlainOrder:
    amount: int
    status: str = "new"


@pytest.mark.parametrize("payload", [{"amount": 30, "status": None}, Order(amount=30), PlainOrder(30)])
def test_a_wait_replaces_none_a_typed_default_and_what_a_wait_wrote(desk, payload):
    flow = desk.flow().wait_for_signal("news").then(desk.step("echo", dict), "echo").wait_for_signal("news")
    run = desk.settled(flow.wait_for_signal("news"), payload)
    desk.queuety.signal(run, "news", {"amount": 30, "status": "paid"})
    desk.queuety.signal(run, "news", {"status": "packed"})
    assert desk.finish(run).state["status"] == "packed"
    desk.queuety.rewind_workflow(run, "echo")
    desk.queuety.signal(run, "news", {"status": "sent"})
    assert desk.finish(run).state["status"] == "sent"

    desk.queuety.signal(run, "news", {"amount": 31})

    assert "state['amount']" in desk.finish(run).error


def test_two_signals_or_two_awaited_runs_do_not_clash_in_silence(desk):
    signalled = desk.settled(desk.flow().wait_for_signals(["a", "b"]))
    desk.queuety.signal(signalled, "a", {"amount": 1})
    desk.queuety.signal(signalled, "b", {"amount": 2})
    others = [desk.settled(desk.flow("step"), {"amount": amount}) for amount in (30, 3000)]

    assert "the signal 'a' and the signal 'b' give 'amount'" in desk.finish(signalled).error
    assert "give 'amount' different values" in desk.run(desk.flow().wait_for_workflows(others)).error
    assert "state['amount']" in desk.run(desk.flow().wait_for_workflow(others[1]), {"amount": 30}).error
    assert desk.run(desk.flow().wait_for_workflows(others, overwrite=True)).state["amount"] == 3000


def test_a_wait_does_not_bring_back_an_address_that_a_later_signal_changed(desk):
    run = desk.flow("pack").wait_for_signal("checkout").then(desk.step("ship")).on_signal("moved").dispatch()
    desk.queuety.signal(run, "checkout", {"address": "old"})
    desk.queuety.signal(run, "moved", {"address": "new"})

    status = desk.finish(run)

    assert (status.status, status.state["address"], desk.keys("ship")) == ("failed", "new", [])


@pytest.mark.parametrize("kind", ["parallel", "for_each"])
def test_a_branch_cannot_choose_the_next_step(desk, kind):
    check, flow = desk.step("check", {"_next_step": CANCEL}), desk.flow("reserve", undoable=True)
    flow = flow.parallel([check]) if kind == "parallel" else flow.for_each("items", check, mode="all_settled")

    run = desk.run(flow.then(desk.step("pay")).compensate_on_failure(), {"items": [1]})

    assert run.error.startswith("DefinitionError: a branch of step 'check' returned _next_step")
    assert desk.names(run.workflow_id) == ["reserve", "check"]


def test_underscore_keys_are_data_everywhere_but_in_a_steps_own_dict(desk):
    step = desk.step("touch", lambda state: {"_id": state["_id"] + 1, "_scratch": 1})
    flow = (
        desk.flow()
        .then(step)
        .wait_for_signal("go", correlation_key="_id")
        .start_workflows("items", desk.flow("a"))
    )
    run = desk.settled(flow, {"_id": 1, "items": [{"_rev": 3}]})
    desk.queuety.update_state(run, {"_note": "x"})
    desk.queuety.signal(run, "go", {"_id": 2, "_links": []})

    state = desk.finish(run).state

    assert {key: state[key] for key in state if key[0] == "_"} == {"_id": 2, "_note": "x", "_links": []}
    assert desk.status(state["started_workflow_ids"][0]).state["_rev"] == 3


def test_next_step_is_refused_where_it_would_steer_nothing(desk):
    flow, jump = desk.flow().wait_for_signal("go"), {"_next_step": CANCEL}
    run, queuety = desk.settled(flow), desk.queuety
    for call in (
        lambda: flow.dispatch(jump),
        lambda: queuety.signal(run, "go", jump),
        lambda: queuety.update_state(run, jump),
    ):
        with pytest.raises(InvalidPayload, match="_next_step"):
            call()
    started = desk.run(desk.flow().start_workflows("items", flow), {"items": [jump]})
    assert started.error.startswith("InvalidPayload")


@pytest.mark.parametrize("order", [("checkout", "moved"), ("moved", "checkout")])
def test_of_two_signals_for_one_key_the_later_wins(desk, order):
    flow = desk.flow().delay(5).wait_for_signal("checkout", "address")
    run = flow.on_signal("moved", result_key="address").dispatch()
    for name in order:
        desk.queuety.signal(run, name, f"from {name}")

    assert desk.finish(run).state == {"address": f"from {order[-1]}"}


def test_true_clashes_with_one_at_any_depth(desk):
    branches = [desk.step("a", {"x": [{"ok": 1}]}), desk.step("b", {"x": [{"ok": True}]})]

    assert desk.run(desk.flow().parallel(branches)).error.startswith("InvalidState")


def test_an_item_cannot_choose_the_next_step(desk):
    run = desk.run(desk.flow().for_each("items", desk.step("a")), {"items": [{"_next_step": "x"}]})

    assert run.error.startswith("InvalidPayload: an item of state['items']")
