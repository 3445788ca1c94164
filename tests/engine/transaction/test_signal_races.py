import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import InvalidTransition
from tests.support.fans import let_queue_drain

RACES = int(os.environ.get("QUEUETY_SIGNAL_RACES", "200"))
MOST_ROUNDS = 5
TIMEOUT = 0.02


@pytest.mark.databases("mariadb")
def test_a_signal_the_start_of_its_wait_and_the_time_out_race_to_one_outcome(site):
    queuety = site.queuety
    flow = queuety.workflow("race").wait_for_signal("start")
    flow = flow.wait_for_signal("paid", "in_time", name="pay", timeout=TIMEOUT, on_timeout="late")
    # The last wait shows whether the signal was left over.
    flow = flow.wait_for_signal("paid", "late", name="late")

    def race(number):
        run = flow.dispatch()
        starting = starters.submit(queuety.signal, run, "start")
        # Half of the signals aim at the start of the wait, and half at its time-out.
        if number % 2:
            starting.result()
            time.sleep(random.uniform(0, 10 * TIMEOUT))
        queuety.signal(run, "paid", number)
        starting.result()
        return run

    def outcome(number, run):
        status = site.status(run)
        kinds = [event.kind for event in queuety.workflow_timeline(run) if event.step_name == "pay"]
        endings = [kind for kind in kinds if kind in ("step_completed", "step_timed_out")]
        if endings == ["step_timed_out"]:
            assert (status.status, status.state) == ("completed", {"late": number})
            return "timed out"
        assert endings == ["step_completed"]
        assert (status.status, status.state) == ("waiting_for_signal", {"in_time": number})
        return "woken" if "waiting" in kinds else "early"

    outcomes = Counter()
    with ThreadPoolExecutor(4) as starters, ThreadPoolExecutor(6) as racers:
        # On a busy machine, one of the outcomes can be rare.
        while len(outcomes) < 3 and outcomes.total() < MOST_ROUNDS * RACES:
            runs = list(racers.map(race, range(RACES)))
            let_queue_drain(site)
            site.wait_until_idle(*runs)
            outcomes.update(map(outcome, range(RACES), runs))

    assert set(outcomes) == {"early", "woken", "timed out"}, outcomes


@pytest.mark.all_databases
def test_concurrent_deliveries_of_one_signal_id_count_once(site):
    run = site.queuety.workflow("webhook").wait_for_signal("paid").wait_for_signal("paid").dispatch()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: site.queuety.signal(run, "paid", signal_id="evt"), range(16)))
    status = site.status(run)

    assert (status.status, status.current_step) == ("waiting_for_signal", 1)


@pytest.mark.all_databases
def test_concurrent_signals_are_each_consumed_once(site):
    flow = site.queuety.workflow("bids")
    for number in range(16):
        flow = flow.wait_for_signal("bid", f"bid{number}")
    run = flow.dispatch()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: site.queuety.signal(run, "bid", number), range(16)))

    assert sorted(site.finish(run).state.values()) == list(range(16))


@pytest.mark.all_databases
def test_of_an_approval_and_a_rejection_at_once_one_decides_and_the_other_is_refused(site):
    def answer(run, outcome):
        try:
            site.queuety.signal(run, outcome)
        except InvalidTransition:
            return None
        return outcome

    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            run = site.queuety.workflow("contested").wait_for_decision().dispatch()
            taken = list(filter(None, pool.map(answer, [run, run], ["approved", "rejected"])))

            assert taken == [site.finish(run).state["decision"]["outcome"]]
