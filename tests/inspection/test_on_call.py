"""What fails most, what is slowest, signals that nothing took, and steps that have no name."""

import json
import time
from datetime import datetime, timedelta, timezone

import pytest

from queuety_celery import PermanentError, QueuetyError, bulk
from queuety_celery.admin import Admin
from queuety_celery.cli.exits import Exit
from tests.support.cli import cli


@pytest.mark.all_databases
def test_failures_count_attempts_and_runs_also_where_a_retry_made_them_good(bench):
    errors = [KeyError(), ConnectionError(), ConnectionError(), None, ConnectionError(), None]

    def charge(state):
        if error := errors.pop(0):
            raise error

    flow = bench.flow(bench.handler("charge", does=charge, backoff=[0], max_attempts=5))
    for _ in range(2):
        run = flow.dispatch()
        bench.drain()

    found = bench.queuety.failures(timedelta(minutes=5))
    assert [(one.workflow, one.step, one.error, one.attempts, one.runs) for one in found] == [
        ("limited", "charge", "ConnectionError", 3, 2),
        ("limited", "charge", "KeyError", 1, 1),
    ]
    assert found[0].last_at == bench.events(run, "attempt_failed")[0].created_at
    assert bench.queuety.failures(found[0].last_at)[0].attempts == 1
    assert bench.queuety.failures(300, name="other") == []
    assert [(one.step, one.count) for one in bench.queuety.step_times(300)] == [("charge", 2)]
    overview = Admin(bench.queuety).inspector.overview("hour")
    assert (overview.failures, sum(one.completed for one in overview.chart)) == (found, 2)
    bench.queuety.purge(0)
    assert bench.queuety.failures(300) == []


def test_both_go_by_the_time_of_the_attempt_and_not_of_the_dispatch(desk):
    desk.fail(desk.step("late"))
    desk.settled(desk.flow("early").delay(days=2).then("late", "late"))
    live = desk.flow().delay(days=2).then(desk.step("nap", lambda state: time.sleep(0.02)), "nap")
    desk.settled(live.then(desk.step("quick"), "quick").wait_for_approval())
    desk.skip(days=2)

    assert [one.step for one in desk.queuety.failures(3600)] == ["late"]
    slow, quick = desk.queuety.step_times(3600)
    assert (slow.step, slow.count, quick.step) == ("nap", 1, "quick")
    assert slow.p95 == slow.p50 >= 0.02
    assert len(desk.queuety.step_times(timedelta(days=3))) == 3
    with pytest.raises(QueuetyError, match="since must be"):
        desk.queuety.failures(datetime.now(timezone.utc).replace(tzinfo=None))


def test_the_commands_take_a_length_of_time_or_a_moment(desk):
    desk.fail(desk.step("pay"), ConnectionError())
    desk.settled(desk.flow("pack", "pay"))

    assert "desk\tpay\tConnectionError\t1\t1\t" in cli(desk, "failures").stdout
    assert json.loads(cli(desk, "slowest", "--since=1440min", "--json").stdout)[0]["step"] == "pack"
    assert "No attempt has failed" in cli(desk, "failures", "--since=2999-01-01").stderr
    assert "is no length of time" in cli(desk, "slowest", "--since=lately", expect=2).stderr


@pytest.mark.all_databases
def test_a_second_payment_is_listed_logged_and_explained(bench, caplog):
    queuety = bench.queuety
    flow = queuety.workflow("order").wait_for_signal("paid").then(bench.handler("ship"))
    once, twice, live = (flow.dispatch() for _ in range(3))
    for run in (once, twice, twice):
        queuety.signal(run, "paid")
    queuety.signal(live, "other")
    bench.drain()

    assert [run.workflow_id for run in queuety.list_workflows(unconsumed_signals=True)] == [twice]
    assert [line for line in caplog.messages if "nothing took" in line] == [
        f"Workflow {twice} (order) has ended, and nothing took its signal 'paid'. Settle what that reports."
    ]
    assert "nothing took its signal “paid”" in queuety.explain_workflow(twice).message
    assert "nothing took" not in queuety.explain_workflow(once).message


def test_a_held_signal_that_expires_stays_listed_until_it_is_purged(desk):
    queuety = desk.queuety
    queuety.signal_by_key("desk", "order-1", "paid", {"amount": 5}, hold_for=60)
    desk.skip(61)
    run = desk.settled(desk.flow().wait_for_signal("paid").idempotency_key("order-1"))
    queuety.signal_by_key("desk", "order-1", "other")

    assert desk.status(run).status == "waiting_for_signal"
    assert '{"amount": 5}' in cli(desk, "list", "--unconsumed-signals").stderr
    queuety.purge(3600)
    assert len(Admin(queuety).inspector.expired_signals(5)) == 1
    queuety.purge(0)
    assert Admin(queuety).inspector.expired_signals(5) == []


def test_a_step_without_a_name_goes_by_its_handler_in_errors_and_logs(desk, caplog):
    desk.fail(desk.step("shop.charge"), PermanentError("declined"))
    run = desk.settled(desk.flow().then(desk.step("shop.reserve")).then("shop.charge"))

    assert "failed at step “charge”" in desk.queuety.explain_workflow(run).message
    assert "desk.charge: attempt 1 failed" in caplog.text
    assert "failed at step 'charge'" in caplog.text
    assert desk.status(run).current_step_name == "1"
    assert desk.queuety.workflow_state_at(run, "reserve") == {}


def test_runs_are_paused_upgraded_and_resumed_by_a_filter(desk):
    old = desk.flow().wait_for_signal("go", name="go")
    runs = [desk.settled(old) for _ in range(3)]
    new = desk.queuety.register_workflow(desk.flow("added", after=old))
    runs.append(desk.settled(new))

    def said(*words):
        return cli(desk, *words, "--name=desk", "--yes").stdout

    assert said("pause") == "Paused 4 of 4 runs.\n"
    assert "“added” is added" in cli(desk, "upgrade", "--name=desk", "--reason=a fix", "--dry-run").stderr
    assert said("upgrade", "--reason=a fix") == "Upgraded 3 of 3 runs.\n"
    assert said("resume") == "Resumed 4 of 4 runs.\n"
    for run in runs:
        desk.queuety.signal(run, "go")
        assert desk.finish(run).state["added"]


@pytest.mark.parametrize("command", ["cancel", "pause"])
def test_a_filter_on_a_queue_stops_the_jobs_that_are_in_the_broker(bench, command):
    runs = bench.flow(bench.handler("pay")).on_queue("payments").dispatch_many([{}] * 3)
    assert bench.released_runs() == runs
    report = bulk.Report(matched=runs)
    operation = next(one for one in bulk.OPERATIONS if one.name == command)
    list(bulk.apply(bench.queuety, operation, bulk.Filter(queue="payments"), report))
    bench.drain()
    assert (report.changed, bench.calls) == (runs, [])


@pytest.mark.parametrize("command", ["resume", "cancel"])
def test_a_filter_never_moves_a_run_whose_copy_may_be_running_elsewhere(desk, command):
    run = desk.settled(desk.flow().wait_for_signal("go"))
    desk.queuety.pause_workflow(run)
    desk.queuety.export_workflow(run)
    assert "was exported" in cli(desk, command, "--name=desk", "--yes", expect=Exit.REFUSED).stderr
    assert desk.status(run).status == "paused"


def test_what_was_paused_for_an_error_is_resumed_for_it(desk):
    desk.queuety.handler(name="divide", backoff=[60])(lambda state: 1 / 0)
    desk.settled(desk.queuety.workflow("flow").then("divide"))
    for command in ("pause", "resume"):
        assert " 1 of 1" in cli(desk, command, "--error=by zero", "--yes").stdout
