"""Separate processes act on one run at the same moment. Each race has one outcome, with its side effects."""

from functools import cache
from uuid import uuid4

import pytest

from queuety_celery import Queuety
from tests.app import basic, order, selling
from tests.support import racers as moves
from tests.support.fans import let_queue_drain
from tests.support.lab import Lab
from tests.support.racers import RACERS, REFUSED, Racers, close_in
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb", "mysql")

ROUNDS = 12
CANCEL, RETRY = Queuety.cancel_workflow, Queuety.retry_workflow


@pytest.fixture(scope="module")
def racers():
    with Racers() as racers:
        yield racers


@pytest.fixture(scope="module")
def shared_site(session_lab):
    """Not the session's, whose effect log is too long to read in every round."""
    with Lab(parent=session_lab) as lab:

        @cache
        def site_on(database):
            site = lab.site(database)
            site.start_worker()
            return site

        yield site_on


def charging(site):
    return site.queuety.workflow("charging").then(order.charge).compensate_with(order.refund)


def family(site):
    parent = site.queuety.workflow("parent").then(order.reserve).compensate_with(order.release)
    return parent.run_workflow("child", charging(site)).compensate_with(order.recall)


def start_until_charging(site, flow):
    """The run, and the run that is charging: itself or its child."""
    site.gates.hold("charge")
    seen = len(site.effects.all())
    run = flow.dispatch()
    return run, wait_for(lambda: [e for e in site.effects.all()[seen:] if e.name == "charge"])[0].workflow_id


def start_until_failed(site, flow):
    site.faults.inject("charge", permanent=True)
    run = flow.dispatch()
    assert site.finish(run).status == "failed"
    site.faults.mend()
    return run, site.effects.all()[-1].workflow_id


def finish_charge(site):
    return moves.open_gate, site.directory, "charge"


def effects(site, *runs):
    return [e.name for e in site.effects.all() if e.workflow_id in runs and e.phase == "finished"]


def endings(site, run):
    kinds = [event.kind for event in site.queuety.workflow_timeline(run)]
    return [kind for kind in kinds if kind in ("completed", "failed", "cancelled")]


def assert_family_undone(site, parent, child):
    """The charge is undone once: by the child, or by the parent if the child completed. True if the first."""
    assert (site.finish(parent).status, site.status(parent).compensation) == ("cancelled", "completed")
    ended = site.finish(child).status
    undo = {"cancelled": "refund", "completed": "recall"}[ended]
    assert effects(site, parent, child) == ["reserve", "charge", undo, "release"]
    assert endings(site, child) == [ended]
    return ended == "cancelled"


def test_two_cancels_against_completion(site, racers):
    def one_round(mine, theirs):
        run, _ = start_until_charging(site, charging(site).on_cancel(order.apologise))
        *answers, _ = racers.race(
            site, (CANCEL, run), (CANCEL, run), finish_charge(site), delays=(mine, mine, theirs)
        )
        outcome = (site.finish(run).status, answers.count(None), endings(site, run), effects(site, run))

        assert outcome in [
            ("completed", 0, ["completed"], ["charge"]),
            ("cancelled", 1, ["cancelled"], ["charge", "refund", "apologise"]),
        ]
        return None in answers

    close_in(one_round, ROUNDS)


@pytest.mark.slow_on_mysql
def test_cancelling_a_parent_while_its_child_completes(site, racers):
    def one_round(mine, theirs):
        parent, child = start_until_charging(site, family(site).wait_for_signal("never"))
        *answers, _ = racers.race(
            site, (CANCEL, parent), (CANCEL, parent), finish_charge(site), delays=(mine, mine, theirs)
        )

        assert set(answers) == {None, REFUSED}
        return assert_family_undone(site, parent, child)

    close_in(one_round, ROUNDS)


@pytest.mark.slow_on_mysql
def test_cancelling_parent_and_child_while_the_child_completes(site, racers):
    def one_round(mine, theirs):
        parent, child = start_until_charging(site, family(site).wait_for_signal("never"))
        of_parent, of_child, _ = racers.race(
            site, (CANCEL, parent), (CANCEL, child), finish_charge(site), delays=(mine, mine, theirs)
        )
        child_was_cancelled = assert_family_undone(site, parent, child)

        assert of_parent is None
        assert child_was_cancelled or of_child == REFUSED
        return child_was_cancelled

    close_in(one_round, ROUNDS)


@pytest.mark.slow_on_mysql
def test_retrying_parent_and_child_at_once(site, racers):
    for _ in range(ROUNDS):
        parent, child = start_until_failed(site, family(site))
        *answers, _ = racers.race(site, (RETRY, parent), (RETRY, parent), (RETRY, child))

        assert set(answers) == {None, REFUSED}
        assert site.finish(parent).state == order.CHARGED
        assert effects(site, parent, child) == ["reserve", "charge"]
        assert endings(site, parent) == endings(site, child) == ["failed", "completed"]


def test_of_several_retries_one_wins(site, racers):
    for _ in range(ROUNDS):
        run, _ = start_until_failed(site, charging(site))
        answers = racers.race(site, *[(RETRY, run)] * RACERS)

        assert answers.count(None) == 1
        assert site.finish(run).status == "completed"
        assert site.effects.names(run) == ["charge", "charge"]


@pytest.mark.slow_on_mysql
def test_a_signal_delivered_three_times_against_its_time_out(site, racers):
    flow = site.queuety.workflow("invoice")
    flow = flow.wait_for_signal("paid", "in_time", timeout=0.06, on_timeout="late").then(basic.jump)
    flow = flow.wait_for_signal("paid", "late", name="late").then(basic.do_nothing)

    def one_round(mine, theirs):
        run = flow.dispatch({"target": None})
        racers.race(site, *[(moves.pay, run)] * RACERS, delays=[mine] * RACERS)
        state = site.finish(run).state
        kinds = [event.kind for event in site.queuety.workflow_timeline(run)]
        outcome = (state.get("in_time"), state.get("late"), kinds.count("step_timed_out"))

        assert (*outcome, site.effects.names(run)) in [
            ("in full", None, 0, ["jump"]),
            (None, "in full", 1, ["do_nothing"]),
        ]
        assert kinds.count("signal_received") == 1
        return "in_time" in state

    close_in(one_round, ROUNDS)


@pytest.mark.parametrize("dispatch", [moves.dispatch_once, moves.dispatch_in_transaction])
@pytest.mark.slow_on_mysql
def test_one_idempotency_key_starts_one_run(site, racers, dispatch):
    keys = [f"{dispatch.__name__}-{number}" for number in range(ROUNDS)]
    assert_one_run_each(site, {key: racers.race(site, *[(dispatch, key)] * RACERS) for key in keys})


def test_a_key_whose_first_caller_rolls_back_goes_to_the_next(site, racers):
    def answers(key):
        others = [(moves.dispatch_beside_transaction, key)] * 2
        return racers.race(site, (moves.dispatch_in_transaction, key, False), *others)[1:]

    assert_one_run_each(site, {key: answers(key) for key in map("undone-{}".format, range(ROUNDS))})


def assert_one_run_each(site, answers_by_key):
    for key, answers in answers_by_key.items():
        [stored] = site.queuety.list_workflows(idempotency_key=key)
        assert set(answers) == {stored.workflow_id}
        assert site.finish(stored.workflow_id).state == {"count": 1}
    let_queue_drain(site)
    assert all(site.effects.names(answers[0]) == ["increment"] for answers in answers_by_key.values())


@pytest.mark.slow
def test_whoever_returns_from_a_contested_migration_can_dispatch(lab, database, racers):
    for _ in range(2):
        site = lab.site(database, migrate=False)

        assert len(set(racers.race(site, *[(moves.migrate_and_dispatch,)] * RACERS))) == 1
        assert [site.count_rows(f"queuety_{table}") for table in ("version", "runs", "jobs")] == [1, 1, 1]


def start_payouts(site, sellers, **options):
    """The run, once each of its legs is in its last step."""
    payout = site.queuety.workflow("payout").then(selling.transfer).compensate_with(selling.claw_back)
    flow = charging(site).for_each("sellers", payout, "paid", **options).wait_for_signal("never")
    for seller in sellers:
        site.gates.hold(seller)
    seen = len(site.effects.all())
    run = flow.dispatch({"sellers": sellers})

    def legs():
        return {e.name: e.workflow_id for e in site.effects.all()[seen:] if e.name in sellers}

    wait_for(lambda: len(legs()) == len(sellers))
    return run, legs()


@pytest.mark.slow_on_mysql
def test_a_cancel_against_a_legs_last_commit(site, racers):
    def one_round(mine, theirs):
        run, legs = start_payouts(site, ["ann"])
        racers.race(
            site,
            (CANCEL, run),
            (CANCEL, run),
            (moves.open_gate, site.directory, "ann"),
            delays=(mine, mine, theirs),
        )

        assert site.finish(run).compensation == "completed"
        assert effects(site, run, legs["ann"]) == ["charge", "ann", "claw_back", "refund"]
        return endings(site, legs["ann"]) == ["cancelled"]

    close_in(one_round, ROUNDS)


@pytest.mark.slow_on_mysql
def test_first_success_with_two_winners_at_once(site, racers):
    def one_round(mine, theirs):
        run, legs = start_payouts(site, ["ann", "bob"], mode="first_success")
        opens = [(moves.open_gate, site.directory, seller) for seller in legs]
        racers.race(site, *opens, (Queuety.workflow_timeline, run), delays=(mine, theirs, 0))
        [winner] = [
            result["item"] for result in site.wait_for_status(run, current_step=2).state["paid"]["results"]
        ]
        site.wait_until_idle(run)

        assert {seller: effects(site, leg) for seller, leg in legs.items()} == {
            seller: [seller] if seller == winner else [seller, "claw_back"] for seller in legs
        }
        return winner == "ann"

    close_in(one_round, ROUNDS)


def test_a_held_signal_against_the_dispatch(site, racers):
    def one_round(mine, theirs):
        key = str(uuid4())
        hold = (moves.hold_payment, key)
        *answers, run = racers.race(
            site, hold, hold, (moves.dispatch_listener, key), delays=(mine, mine, theirs)
        )
        was_given = site.finish(run).state == {"paid": True}

        # No sender is told that its signal is held or delivered, unless the run had it.
        assert set(answers) <= ({None, run} if was_given else {REFUSED})
        assert len(site.queuety.workflow_signals(run)) == was_given
        return was_given

    close_in(one_round, ROUNDS)


def test_a_signal_against_the_runs_completion(site, racers):
    def one_round(mine, theirs):
        run, _ = start_until_charging(site, charging(site).on_signal("note", selling.take_note))
        send = (Queuety.signal, run, "note")
        *answers, _ = racers.race(site, send, send, finish_charge(site), delays=(mine, mine, theirs))

        assert site.finish(run).status == "completed"
        assert effects(site, run) == ["charge", *["take_note"] * answers.count(None)]
        return None in answers

    close_in(one_round, ROUNDS)


def test_two_answers_to_one_gate(site, racers):
    def one_round(mine, theirs):
        run = site.queuety.workflow("gates").wait_for_decision().wait_for_decision().dispatch()
        gate = site.status(run).wait_details["gate_id"]
        approve, reject = (
            (moves.answer_gate, f"{answer}_workflow", run, gate) for answer in ("approve", "reject")
        )
        *approvals, rejection = racers.race(site, approve, approve, reject, delays=(mine, mine, theirs))
        status = site.status(run)

        assert [*approvals, rejection].count(REFUSED) == 2
        assert (status.current_step, status.state["decision"]["outcome"]) == (
            1,
            "approved" if rejection else "rejected",
        )
        return rejection == REFUSED

    close_in(one_round, ROUNDS)
