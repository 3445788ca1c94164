from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from queuety_celery import DefinitionError, InvalidPayload, InvalidTransition, WorkflowNotFound
from tests.app import basic, order
from tests.support.fans import let_queue_drain
from tests.support.waiting import wait_for

WAITING = "waiting_for_signal"

openers = pytest.mark.parametrize(
    "opener", [sqlalchemy.Engine.connect, Session], ids=["connection", "session"]
)


@pytest.fixture
def flow(site):
    return site.queuety.workflow("signalled")


def test_a_signal_merges_into_the_state_and_wakes_the_run(site, flow):
    run = flow.then(order.reserve).wait_for_signal("paid", overwrite=True).then(basic.look).dispatch()
    site.wait_for_status(run, status=WAITING)
    assert site.effects.names(run) == ["reserve"]
    site.queuety.signal(run, "paid", {"amount": Decimal("9.90"), "stage": "paid"})

    assert site.finish(run).state == {"reservation": "R-1", "stage": "paid", "amount": Decimal("9.90")}
    assert site.effects.names(run) == ["reserve", "look"]


@pytest.mark.parametrize(
    ("sent", "stored"), [({"a": 1}, {"a": 1}), (None, {}), ([1], [1]), (0, 0), ("é", "é")]
)
def test_any_data_goes_under_the_result_key(site, flow, sent, stored):
    run = flow.wait_for_signal("paid", "payment").dispatch()
    site.queuety.signal(run, "paid", sent)

    assert site.finish(run).state == {"payment": stored}


def test_a_signal_cannot_steer_the_run_and_keeps_its_other_keys(site, flow):
    run = flow.wait_for_signal("a").wait_for_signal("b", "b").then(basic.increment).dispatch()
    with pytest.raises(InvalidPayload, match="_next_step"):
        site.queuety.signal(run, "a", {"_next_step": "0", "kept": 1})
    site.queuety.signal(run, "a", {"kept": 1})
    site.queuety.signal(run, "b", {"_secret": 1, "kept": 2})

    assert site.finish(run).state == {"kept": 1, "b": {"_secret": 1, "kept": 2}, "count": 1}


def test_data_that_cannot_be_merged_fails_the_run_until_it_is_sent_again(site, flow):
    run = flow.wait_for_signal("paid").dispatch()
    site.queuety.signal(run, "paid", [1])
    assert "must be a dict, not list" in site.finish(run).error
    site.queuety.retry_workflow(run)
    site.queuety.signal(run, "paid", {"amount": 1})

    assert site.finish(run).state == {"amount": 1}


@pytest.mark.all_databases
def test_early_signals_are_consumed_once_and_oldest_first(site, flow):
    flow = flow.wait_for_signal("start").wait_for_signal("bid", "first").wait_for_signal("bid", "second")
    run = flow.wait_for_signal("bid", "third").dispatch()
    site.queuety.signal(run, "bid", 1)
    site.queuety.signal(run, "bid", 2)
    site.queuety.signal(run, "start")
    assert site.wait_for_status(run, status=WAITING, current_step=3).state == {"first": 1, "second": 2}
    site.queuety.signal(run, "bid", 3)

    assert site.finish(run).state == {"first": 1, "second": 2, "third": 3}


@pytest.mark.all_databases
def test_a_signal_reaches_only_its_own_run_under_its_exact_name(site, flow):
    flow = flow.wait_for_signal("paid", "payment")
    run, other = flow.dispatch(), flow.dispatch()
    site.queuety.signal(other, "paid", "other")
    for name in ["Paid", "páid", "paid ", "paid"]:
        site.queuety.signal(run, name, name)

    assert site.finish(run).state == {"payment": "paid"}


def test_waiting_for_all_shows_what_has_come_and_what_remains(site, flow):
    flow = flow.wait_for_signals(["legal", "finance"], result_key="votes", correlation_key="case")
    run = flow.dispatch({"case": 7})
    site.queuety.signal(run, "finance", {"case": 7, "n": 1})
    site.queuety.signal(run, "finance", {"case": 7, "n": 2})
    status = site.status(run)

    assert (status.status, status.wait_type, status.wait_mode) == (WAITING, "signal", "all")
    assert status.waiting_for == ["legal", "finance"]
    assert status.wait_details == {
        "gate": "signals",
        "gate_id": f"{run}-1",
        "matched": ["finance"],
        "remaining": ["legal"],
        "result_key": "votes",
        "correlation_key": "case",
        "correlation_value": 7,
        "timeout_at": None,
    }
    site.queuety.signal(run, "legal", {"case": 7})
    status = site.finish(run)
    assert status.state["votes"] == {"legal": {"case": 7}, "finance": {"case": 7, "n": 1}}
    assert (status.wait_type, status.wait_mode, status.wait_details) == (None, None, None)
    assert status.waiting_for == []


def test_several_signals_merge_in_declared_order(site, flow):
    run = flow.wait_for_signals(["a", "b"], overwrite=True).dispatch()
    site.queuety.signal(run, "b", {"last": "b", "b": 1})
    site.queuety.signal(run, "a", {"last": "a", "a": 1})

    assert site.finish(run).state == {"last": "b", "a": 1, "b": 1}


def test_waiting_for_any_takes_the_oldest_and_leaves_the_rest(site, flow):
    flow = flow.wait_for_signal("start").wait_for_signals(["card", "cash"], "any", "first")
    run = flow.wait_for_signals(["card", "cash"], "any", "second").dispatch()
    for name, data in [("cash", 1), ("card", 2), ("start", None)]:
        site.queuety.signal(run, name, data)

    assert site.finish(run).state == {"first": {"cash": 1}, "second": {"card": 2}}


def test_match_payload_is_a_subset_and_other_signals_stay_for_later(site, flow):
    flow = flow.wait_for_signal("event", "matched", match_payload={"ok": True, "card": {"brand": "visa"}})
    run = flow.wait_for_signal("event", "next").dispatch()
    matching = {"ok": True, "card": {"brand": "visa", "last4": "4242"}, "id": 1}
    for data in [{"ok": True}, {**matching, "ok": 1}, {**matching, "card": "visa"}, "text", None, matching]:
        site.queuety.signal(run, "event", data)

    assert site.finish(run).state == {"matched": matching, "next": {"ok": True}}


@pytest.mark.all_databases
def test_a_correlated_signal_is_found_behind_many_others(site, flow):
    flow = flow.wait_for_signal("start").wait_for_signal("paid", "payment", correlation_key="order")
    run = flow.dispatch({"order": 24})
    for value in ["24", None, *range(26)]:
        site.queuety.signal(run, "paid", {"order": value})
    site.queuety.signal(run, "start")

    assert site.finish(run).state["payment"] == {"order": 24}


def test_a_correlation_key_that_the_state_lacks_fails_the_run(site, flow):
    status = site.finish(flow.wait_for_signal("paid", correlation_key="order_id").dispatch())

    assert status.status == "failed"
    assert "order_id" in status.error


@pytest.mark.all_databases
def test_a_repeated_signal_id_is_ignored_even_after_the_run_completes(site, flow):
    flow = flow.wait_for_signal("bid", "first").wait_for_signal("bid", "second")
    for run in [flow.dispatch(), flow.dispatch()]:
        for data, signal_id in [(1, "evt"), (2, "evt"), (3, "EVT"), (4, "evt")]:
            site.queuety.signal(run, "bid", data, signal_id=signal_id)

        assert site.finish(run).state == {"first": 1, "second": 3}


def test_a_paused_run_keeps_its_signal(site, flow):
    run = flow.wait_for_signal("paid", "payment").dispatch()
    site.queuety.pause_workflow(run)
    site.queuety.signal(run, "paid", 1)
    status = site.status(run)
    assert (status.status, status.state) == ("paused", {})
    site.queuety.resume_workflow(run)

    assert site.finish(run).state == {"payment": 1}


@openers
@pytest.mark.all_databases
def test_a_signal_in_the_callers_transaction_counts_from_its_commit(site, flow, opener):
    run = flow.wait_for_signal("paid", "payment").then(basic.increment).dispatch()
    with opener(site.engine) as transaction:
        site.queuety.signal(run, "paid", 1, connection=transaction)
        assert site.status(run).status == WAITING
        transaction.commit()

    assert site.finish(run).state == {"payment": 1, "count": 1}


@openers
@pytest.mark.all_databases
def test_a_signal_that_is_rolled_back_leaves_no_trace(site, flow, opener):
    run = flow.wait_for_signal("paid", "payment").dispatch()
    before = site.queuety.workflow_timeline(run)
    with opener(site.engine) as transaction:
        site.queuety.signal(run, "paid", 1, signal_id="evt", connection=transaction)
        transaction.rollback()
    assert site.queuety.workflow_timeline(run) == before
    site.queuety.signal(run, "paid", 2, signal_id="evt")

    assert site.finish(run).state == {"payment": 2}


@pytest.mark.all_databases
def test_one_transaction_can_dispatch_and_send_several_signals(site, flow):
    with site.engine.begin() as connection:
        run = flow.wait_for_signals(["a", "b"], result_key="got").dispatch(connection=connection)
        for name, data in [("a", 1), ("a", 2), ("b", 3)]:
            site.queuety.signal(run, name, data, signal_id=name, connection=connection)

    assert site.finish(run).state == {"got": {"a": 1, "b": 3}}


@pytest.mark.databases("mariadb", "mysql")
def test_a_callers_old_snapshot_hides_no_signal(site, flow):
    run = flow.wait_for_signals(["a", "b"], result_key="got").dispatch()
    with site.engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.exec_driver_sql("SELECT * FROM queuety_signals").all()
        site.queuety.signal(run, "a", 1)
        site.queuety.signal(run, "b", 2, connection=connection)
        connection.commit()

    assert site.finish(run).state == {"got": {"a": 1, "b": 2}}


@pytest.mark.all_databases
def test_a_refused_signal_leaves_nothing_in_the_callers_transaction(site, flow):
    run = flow.wait_for_signal("paid").dispatch()
    site.queuety.cancel_workflow(run)
    before = site.count_rows("queuety_signals")
    for _ in range(2):
        with site.engine.begin() as connection, pytest.raises(InvalidTransition):
            site.queuety.signal(run, "paid", signal_id="evt", connection=connection)

    assert site.count_rows("queuety_signals") == before


def test_a_time_out_fails_the_run_and_a_retry_takes_a_signal_sent_since(site, flow):
    run = flow.wait_for_signal("paid", "payment", name="pay", timeout=0.2).dispatch()
    status = site.finish(run)
    assert status.status == "failed"
    assert "'pay' timed out" in status.error
    assert status.finished_at - status.created_at >= timedelta(seconds=0.2)
    site.queuety.signal(run, "paid", 1)
    site.queuety.retry_workflow(run)

    assert site.finish(run).state == {"payment": 1}


@pytest.mark.parametrize(("partial", "undone"), [(False, []), (True, ["refund"])])
def test_on_timeout_jumps_and_only_a_partial_wait_is_compensated(site, flow, partial, undone):
    flow = flow.wait_for_signal("paid", timeout=0.05, on_timeout="remind")
    flow = flow.compensate_with(order.refund, partial=partial).then(order.ship)
    run = flow.then(basic.look, "remind").wait_for_signal("never").dispatch()
    site.wait_for_status(run, status=WAITING, current_step=3)
    site.queuety.cancel_workflow(run)

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["look", *undone]


def test_a_signal_that_is_present_beats_a_time_out_that_is_due(private_site):
    site = private_site
    run = site.queuety.workflow("late").wait_for_signal("paid", "payment", timeout=0.001).dispatch()
    site.queuety.pause_workflow(run)
    site.queuety.signal(run, "paid", 1)
    site.queuety.resume_workflow(run)

    assert site.status(run).state == {"payment": 1}


@pytest.mark.databases("mariadb")
def test_waiting_runs_hold_no_worker_and_no_message(private_site):
    site = private_site
    site.start_worker("--concurrency=1")
    flow = site.queuety.workflow("parked").then(basic.increment)
    flows = [flow.wait_for_signal("go", timeout=timeout) for timeout in (None, timedelta(days=30))]
    runs = [flow.dispatch() for flow in flows * 3]
    statuses = [site.wait_for_status(run, status=WAITING) for run in runs]
    let_queue_drain(site)

    wait_for(lambda: (site.queue_length(), site.broker.hlen("unacked")) == (0, 0), what="an empty broker")
    assert statuses[1].wait_details["timeout_at"] > datetime.now(timezone.utc) + timedelta(days=29)
    for run in runs:
        site.queuety.signal(run, "go")
    assert {site.finish(run).status for run in runs} == {"completed"}
    assert site.count_rows("queuety_jobs") == 0


def test_a_signal_to_a_run_that_failed_and_was_undone_is_refused(site, flow):
    run = flow.wait_for_signal("paid", timeout=0).compensate_on_failure().dispatch()
    assert site.finish(run).status == "failed"

    with pytest.raises(InvalidTransition, match="will never wait again"):
        site.queuety.signal(run, "paid")


def test_a_signal_to_an_unknown_or_finished_run_is_refused(site, flow):
    completed, cancelled = (flow.wait_for_signal("paid").dispatch() for _ in range(2))
    site.queuety.signal(completed, "paid")
    site.queuety.cancel_workflow(cancelled)

    with pytest.raises(WorkflowNotFound, match="987654321"):
        site.queuety.signal(987654321, "paid")
    for run, status in [(completed, "completed"), (cancelled, "cancelled")] * 2:
        with pytest.raises(InvalidTransition, match=f"signal workflow {run}: it is {status}"):
            site.queuety.signal(run, "paid", signal_id="new")


def test_a_signal_that_cannot_be_stored_is_refused_and_the_run_waits_on(site, flow):
    run = flow.wait_for_signal("paid").dispatch()
    with pytest.raises(InvalidPayload, match=r"signal.* 9,\d{3},\d{3} bytes.*8"):
        site.queuety.signal(run, "paid", {"scan": "x" * 9_000_000})
    with pytest.raises(InvalidPayload, match="amount"):
        site.queuety.signal(run, "paid", {"amount": float("nan")})
    with pytest.raises(InvalidPayload, match="name"):
        site.queuety.signal(run, "")

    assert site.status(run).status == WAITING


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda flow: flow.wait_for_signals([]), "one or more"),
        (lambda flow: flow.wait_for_signals("paid"), "a list"),
        (lambda flow: flow.wait_for_signals(["a", "b"], "quorum"), "'all' or 'any'"),
        (lambda flow: flow.wait_for_decision("same", "same"), "different"),
        (lambda flow: flow.wait_for_signal("a", on_timeout="0"), "no timeout"),
        (lambda flow: flow.wait_for_signal("a", timeout=1, on_timeout="nowhere").dispatch(), "nowhere"),
        (lambda flow: flow.wait_for_signal("a", match_payload=["x"]), "match_payload"),
    ],
)
def test_a_wrong_wait_is_a_definition_error(offline_queuety, define, message):
    with pytest.raises(DefinitionError, match=message):
        define(offline_queuety.workflow("wrong"))
