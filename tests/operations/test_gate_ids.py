import pytest

from queuety_celery import NEXT, InvalidTransition


@pytest.fixture
def run(desk):
    return desk.settled(desk.flow().wait_for_approval(timeout=60, on_timeout=NEXT).wait_for_approval())


def gate_of(desk, run):
    return desk.status(run).wait_details["gate_id"]


@pytest.mark.parametrize("paused", [False, True])
def test_a_second_answer_is_refused_and_a_repeated_one_ignored(desk, run, paused):
    gate = gate_of(desk, run)
    if paused:
        desk.queuety.pause_workflow(run)
    for _ in range(2):
        desk.queuety.approve_workflow(run, gate=gate, signal_id="click")

    with pytest.raises(InvalidTransition, match="answered"):
        desk.queuety.reject_workflow(run, gate=gate)

    if paused:
        desk.queuety.resume_workflow(run)
    assert (desk.status(run).current_step, len(desk.queuety.workflow_signals(run))) == (1, 1)
    assert gate_of(desk, run) != gate


def test_a_refusal_says_what_became_of_the_gate(desk, run):
    first = gate_of(desk, run)
    desk.skip(61)
    second = gate_of(desk, run)
    with pytest.raises(InvalidTransition, match="does not take this answer"):
        desk.queuety.approve_workflow(run, signal_name="other", gate=second)
    desk.queuety.cancel_workflow(run)

    for gate, words in [
        (first, "step '0' timed out at"),
        (second, "the run is cancelled"),
        ("9-1", "no such gate"),
    ]:
        with pytest.raises(InvalidTransition, match=words):
            desk.queuety.approve_workflow(run, gate=gate)


def test_an_answer_never_reaches_a_later_visit_to_its_gate(desk):
    amend = desk.step("amend", {"amount": 10_000, "_next_step": "gate"})
    run = desk.settled(desk.flow().wait_for_approval(name="gate").on_signal("amend", amend), {"amount": 10})
    desk.queuety.signal(run, "amend")
    desk.queuety.approve_workflow(run, gate=gate_of(desk, run))

    assert desk.finish(run).status == "waiting_for_signal"
