"""``on_signal`` during a back-off, and getting past a signal that its handler cannot take."""

import pytest

from queuety_celery import CANCEL, RetryAfter, step_context


def declined_once(desk, error):
    charged = []

    def charge(state):
        if step_context().attempt == 1:
            if state.get("signals_itself"):
                desk.queuety.signal(step_context().workflow_id, "card", {"card": "new"})
            raise error
        charged.append(state["card"])

    desk.queuety.handler(name="charge", backoff=[60])(charge)
    flow = desk.flow().then("charge").on_signal("card")
    return flow.on_signal("cancel", desk.step("stop", {"_next_step": CANCEL})), charged


def test_a_cancel_by_signal_comes_before_the_next_attempt(desk):
    flow, charged = declined_once(desk, ValueError("declined"))
    run = desk.settled(flow, {"card": "old"})

    desk.queuety.signal(run, "cancel")

    assert (desk.finish(run).status, charged) == ("cancelled", [])


@pytest.mark.parametrize("when", ["in the back-off", "in the attempt", "in a pause"])
def test_the_next_attempt_sees_the_new_state_and_keeps_its_back_off(desk, when):
    flow, charged = declined_once(desk, ValueError("declined"))
    run = desk.settled(flow, {"card": "old", "signals_itself": when == "in the attempt"})
    if when == "in a pause":
        desk.queuety.pause_workflow(run)
    if when != "in the attempt":
        desk.queuety.signal(run, "card", {"card": "new"})
    if when == "in a pause":
        desk.queuety.resume_workflow(run)

    desk.skip(30)
    assert (desk.status(run).state["card"], charged) == ("new", [])
    assert (desk.finish(run).status, charged) == ("completed", ["new"])


def test_a_step_in_doubt_repeats_its_call_unchanged(desk):
    flow, charged = declined_once(desk, TimeoutError())
    run = desk.settled(flow, {"card": "old"})

    desk.queuety.signal(run, "card", {"card": "new"})

    assert (desk.finish(run).state["card"], charged) == ("new", ["old"])


def test_skip_step_discards_a_signal_that_its_handler_cannot_take(desk):
    moved = desk.step("moved", lambda state, data: {"address": data["street"]})
    run = desk.settled(desk.flow().wait_for_approval().on_signal("moved", moved))
    desk.queuety.signal(run, "moved", {"stret": "Typo Road"})
    desk.queuety.signal(run, "moved", {"street": "New Street"})
    assert desk.finish(run).status == "failed"

    desk.queuety.skip_step(run, reason="Malformed")

    status = desk.finish(run)
    assert (status.status, status.state) == ("waiting_for_signal", {"address": "New Street"})
    assert [e.note for e in desk.queuety.workflow_timeline(run) if e.kind == "signal_discarded"] == [
        "moved: Malformed"
    ]


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(("payees", "paid"), [(["ann"], []), (["bob", "ann"], ["bob", "ann"])])
def test_a_signal_comes_before_a_branchs_next_attempt_unless_another_has_succeeded(
    desk, payees, paid, batch_size
):
    done = []

    @desk.queuety.handler(backoff=[60])
    def pay(state, payee, index):
        if payee == "ann" and step_context().attempt == 1:
            raise ValueError("declined")
        done.append(payee)

    flow = desk.flow().for_each("payees", pay, batch_size=batch_size)
    run = desk.settled(
        flow.on_signal("cancel", desk.step("stop", {"_next_step": CANCEL})), {"payees": payees}
    )
    desk.queuety.signal(run, "cancel")

    assert (desk.finish(run).status, done) == ("cancelled", paid)


def test_branches_that_were_held_back_go_on_once_a_running_one_has_succeeded(desk):
    @desk.queuety.handler(backoff=[60])
    def pay(state, payee, index):
        if payee == "ann" and step_context().attempt == 1:
            raise ValueError("declined")
        if payee == "bob" and step_context().attempt == 1:
            raise RetryAfter(1)
        if payee == "bob":
            desk.queuety.signal(step_context().workflow_id, "note", {"note": 1})

    run = desk.run(desk.flow().for_each("payees", pay).on_signal("note"), {"payees": ["ann", "bob"]})

    assert (run.status, run.state["note"]) == ("completed", 1)
