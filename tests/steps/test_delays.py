import time
from datetime import date, datetime, timedelta, timezone
from functools import partial

import pytest

from queuety_celery import DefinitionError
from tests.app import basic, order
from tests.support.waiting import wait_for

KATHMANDU = timezone(timedelta(hours=5, minutes=45))


def sleeper(queuety, *length, **options):
    return queuety.workflow("sleeper").delay(*length, name="nap", **options).then(basic.look)


def alarm(queuety):
    return sleeper(queuety, until_key="wake_at")


def in_seconds(seconds):
    return datetime.now(KATHMANDU) + timedelta(seconds=seconds)


def assert_woke_once(site, run, not_before):
    assert site.finish(run).status == "completed"
    [woken] = site.effects.of(run, "look")
    assert woken.time >= not_before


def test_a_delay_sums_its_arguments_and_counts_from_the_step_before(site):
    flow = site.queuety.workflow("sum").then(basic.do_nothing)
    run = flow.delay(timedelta(seconds=0.1), 0.1 / 60, 0.1 / 3600, 0.1 / 86400).then(basic.look).dispatch()

    assert_woke_once(site, run, site.effects.wait_for(run, "do_nothing").time + 0.4)


def test_until_key_takes_an_aware_datetime_or_a_string_with_an_offset(site):
    moment = in_seconds(0.4)
    in_utc = moment.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")
    runs = [alarm(site.queuety).dispatch({"wake_at": at}) for at in (moment, moment.isoformat(), in_utc)]

    for run in runs:
        assert_woke_once(site, run, moment.timestamp())


def test_a_moment_in_the_past_and_a_delay_of_nothing_go_straight_on(site):
    run = alarm(site.queuety).delay(0).dispatch({"wake_at": "1960-01-01T00:00:00+00:00"})

    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["look"]


def test_a_sleeping_run_shows_as_running_and_cancelling_it_compensates_at_once(site):
    flow = site.queuety.workflow("hold").then(order.reserve).compensate_with(order.release)
    run = flow.delay(days=400, name="nap").compensate_with(order.refund).then(order.ship).dispatch()
    assert site.wait_for_status(run, current_step_name="nap").status == "running"
    site.queuety.cancel_workflow(run)

    assert site.finish(run).status == "cancelled"
    assert site.effects.names(run) == ["reserve", "release"]


def test_a_completed_delay_is_compensated_like_any_step(site):
    site.faults.inject("ship", permanent=True)
    flow = site.queuety.workflow("undone").delay(0.05).compensate_with(order.refund).then(order.ship)
    run = flow.compensate_on_failure().dispatch()

    assert site.finish(run).compensation == "completed"
    assert site.effects.names(run) == ["ship", "refund"]


def test_retrying_the_step_after_a_delay_does_not_sleep_again(site):
    site.faults.inject("look", permanent=True)
    run = site.finish(sleeper(site.queuety, 0.05).dispatch()).workflow_id
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).budget["transitions"] == 2
    assert site.effects.names(run) == ["look", "look"]


def test_pausing_and_resuming_during_a_delay_duplicates_nothing(site):
    site.gates.hold("look")
    earliest = time.time() + 0.5
    run = sleeper(site.queuety, 0.5).dispatch()
    for _ in range(3):
        site.queuety.pause_workflow(run)
        site.queuety.resume_workflow(run)
    site.gates.release("look")

    assert_woke_once(site, run, earliest)


@pytest.mark.databases("mysql")
def test_a_delay_that_ends_during_a_pause_or_after_a_cancel_starts_nothing(private_site):
    site = private_site
    paused, cancelled, untouched = (sleeper(site.queuety, 0.1).dispatch() for _ in range(3))
    site.queuety.pause_workflow(paused)
    site.queuety.cancel_workflow(cancelled)
    site.start_worker("--concurrency=1")
    site.finish(untouched)

    site.wait_until_idle(paused, cancelled)
    assert not site.effects.of(paused)
    assert site.status(paused).status == "paused"
    site.queuety.resume_workflow(paused)
    assert site.finish(paused).status == "completed"
    assert site.effects.names(paused) == ["look"]
    assert site.effects.names(cancelled) == []


@pytest.mark.parametrize(
    ("payload", "explanation"),
    [
        ({"wake_at": datetime.fromisoformat("2030-01-01T09:00")}, "naive"),
        ({"wake_at": "2030-01-01T09:00"}, "naive"),
        ({"wake_at": "tomorrow"}, "ISO 8601"),
        ({"wake_at": date(2030, 1, 1)}, "aware datetime"),
        ({"wake_at": None}, "aware datetime"),
        ({}, "the moment to wait for"),
    ],
)
@pytest.mark.databases("sqlite")
def test_an_unusable_moment_fails_the_run_naming_the_step_and_the_key(site, payload, explanation):
    status = site.finish(alarm(site.queuety).dispatch(payload))

    assert status.status == "failed"
    for part in ("nap", "wake_at", explanation):
        assert part in status.error
    assert site.effects.names(status.workflow_id) == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"seconds": -1},
        {"days": -0.5},
        {"seconds": timedelta(seconds=-1)},
        {"seconds": float("nan")},
        {"seconds": float("inf")},
        {"seconds": "5"},
        {"seconds": 5, "until_key": "wake_at"},
    ],
    ids=str,
)
def test_a_wrong_delay_is_refused_at_the_call(offline_queuety, arguments):
    with pytest.raises(DefinitionError, match="delay"):
        offline_queuety.workflow("wrong").delay(**arguments)


def test_a_delay_reaches_the_worker_as_a_task_with_an_eta(site):
    moment = in_seconds(50)
    with site.record_events() as recorder:
        run = alarm(site.queuety).dispatch({"wake_at": moment})
        [task] = wait_for(lambda: [t for t in recorder.tasks() if f"workflow_id={run}," in (t.args or "")])
    site.queuety.cancel_workflow(run)

    assert "nap" in task.name
    assert datetime.fromisoformat(task.eta) >= moment


@pytest.mark.databases("sqlite")
def test_delays_beyond_the_horizon_hold_no_message(private_site):
    site = private_site
    for _ in range(5):
        sleeper(site.queuety, hours=1).dispatch()
    site.start_relay()
    # Only the relay's loop publishes these, so the second shows that a whole pass is over.
    for queue in ("near", "next"):
        with site.engine.begin() as connection:
            sleeper(site.queuety, 50).on_queue(queue).dispatch(connection=connection)
        wait_for(partial(site.queue_length, queue))

    assert site.queue_length() == 0


@pytest.mark.databases("mariadb")
def test_countdowns_leave_a_worker_with_an_eta_limit_room_for_other_work(lab, database):
    site = lab.site(database, settings={"worker_eta_task_limit": 4, "queuety_countdown_horizon_seconds": 900})
    for _ in range(8):
        sleeper(site.queuety, 600).dispatch()
    with site.record_events() as recorder:

        def countdowns():
            return [task for task in recorder.tasks() if task.eta and "nap" in task.name]

        site.start_worker("--concurrency=1", "--task-events")
        wait_for(countdowns)
        earliest = time.time() + 0.3
        flow = site.queuety.workflow("short").delay(0.3).then(basic.look)

        assert_woke_once(site, flow.dispatch(), earliest)
        assert len(countdowns()) < 4


@pytest.mark.databases("mysql")
def test_a_delay_of_ten_visibility_timeouts_wakes_once_among_three_workers(lab, database):
    site = lab.site(database, settings={"broker_transport_options": {"visibility_timeout": 0.3}})
    workers = [site.start_worker("--pool=solo", wait=False) for _ in range(3)]
    for worker in workers:
        worker.wait_until((site.directory / f"{worker.pid}.ready").exists)
    earliest = time.time() + 3
    run = sleeper(site.queuety, 3).dispatch()
    with site.app.connection_for_read() as connection:

        def redeliver_until_woken():
            # Workers make this same sweep for expired messages, but only every 100 s.
            connection.default_channel.qos.restore_visible(interval=1)
            return site.effects.of(run)

        wait_for(redeliver_until_woken, interval=0.1)

    def every_copy_is_answered():
        queued, logs = site.queue_length(), "".join(worker.log() for worker in workers)
        return not queued and logs.count("] received") == logs.count("] succeeded")

    assert_woke_once(site, run, earliest)
    wait_for(every_copy_is_answered)
    assert site.effects.names(run) == ["look"]


@pytest.mark.databases("mariadb")
def test_delays_survive_a_wiped_broker_inside_and_beyond_the_horizon(lab, database):
    site = lab.site(database, settings={"queuety_countdown_horizon_seconds": 1})
    site.start_relay()
    started = time.time()
    runs = {seconds: sleeper(site.queuety, seconds).dispatch() for seconds in (0.9, 3)}
    wait_for(site.queue_length)
    site.broker.flushdb()
    site.start_worker("--concurrency=1")

    for seconds, run in runs.items():
        assert_woke_once(site, run, started + seconds)


@pytest.mark.parametrize("moment", ["9999-12-31T23:59:59-05:00", "0001-01-01T00:00:00+05:00"])
def test_a_delay_at_the_edge_of_the_calendar_has_a_status(desk, moment):
    run = desk.flow().delay(until_key="due").dispatch({"due": moment})

    assert desk.status(run).wait_details["until"].year == int(moment[:4])
    assert desk.queuety.explain_workflow(run).cause in ("sleeping", "queued")
