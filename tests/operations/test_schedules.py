"""Schedules on the kit's clock, and what other systems' users have reported of theirs."""

import dataclasses
import logging
import uuid
from datetime import datetime, timedelta, timezone
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest

from queuety_celery import (
    DefinitionError,
    InvalidPayload,
    InvalidTransition,
    Limit,
    QueuetyError,
    ScheduleNotFound,
)
from queuety_celery.dashboard import create_app
from queuety_celery.values.clock import from_datetime, micros
from queuety_celery.values.timetable import Timetable
from tests.support.cli import cli, cli_json
from tests.support.dashboards import form_of, text_of

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
BERLIN = ZoneInfo("Europe/Berlin")


def ticks(desk, name="work"):
    return [call.state["scheduled_for"] for call in desk.calls if call.name == name]


def the_schedule(desk):
    (found,) = desk.queuety.list_schedules()
    return found


def outage(desk, length):
    """Time passes with no worker."""
    desk._skipped += micros(length.total_seconds())


def slow(desk):
    return desk.flow("work").wait_for_signal("go")


def test_each_tick_starts_one_run_with_its_time_in_the_zone(desk):
    desk.queuety.schedule(
        "nightly", desk.flow("work"), cron="0 2 * * *", tz="Europe/Berlin", payload={"n": 1}
    )
    first = the_schedule(desk).next_at
    desk.skip(first - desk.now + 2 * DAY + HOUR)

    assert [(tick.date() - first.date()).days for tick in ticks(desk)] == [0, 1, 2]
    assert {(tick.tzinfo, tick.minute) for tick in ticks(desk)} == {(BERLIN, 0)}
    runs = desk.queuety.list_workflows()
    assert all(
        timedelta() <= run.created_at - tick < timedelta(seconds=60)
        for run, tick in zip(runs[::-1], ticks(desk), strict=True)
    )
    assert (the_schedule(desk).last_workflow_id, desk.calls[0].state["n"]) == (runs[0].workflow_id, 1)


def hours(cron, day, count):
    start = from_datetime(datetime(*day, tzinfo=BERLIN))
    timetable = Timetable.checked(cron, None, "Europe/Berlin")
    return [f"{timetable.local(tick):%d %H:%M%z}" for tick in islice(timetable.after(start, 0), count)]


def test_a_time_of_day_fires_once_on_both_days_when_the_clocks_change():
    assert hours("30 2 * * *", (2030, 3, 31), 2) == ["31 03:00+0200", "01 02:30+0200"]
    assert hours("30 2 * * *", (2030, 10, 27), 2) == ["27 02:30+0200", "28 02:30+0100"]
    in_second_hour = from_datetime(datetime(2030, 10, 27, 2, 10, fold=1, tzinfo=BERLIN))
    timetable = Timetable.checked("30 2 * * *", None, BERLIN)
    assert timetable.local(next(timetable.after(in_second_hour, 0))).day == 28


@pytest.mark.parametrize("cron", ["0 * * * *", "@hourly", "0 0-23 * * *"])
@pytest.mark.parametrize("day", [(2030, 3, 31), (2030, 10, 27)])
def test_an_hourly_schedule_fires_every_real_hour(cron, day):
    found = Timetable.checked(cron, None, "Europe/Berlin").after(
        from_datetime(datetime(*day, tzinfo=BERLIN)), 0
    )

    assert {later - earlier for earlier, later in pairwise(islice(found, 8))} == {micros(3600)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either cron="),
        ({"cron": "* * * * *", "every": 5}, "not both"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "* * */20 * 1L"}, "no day in the next 50 years"),
        ({"cron": "* * * * * *"}, "6 fields"),
        ({"every": 0}, "above zero"),
        ({"every": 5, "tz": "Berlin"}, "no time zone named 'Berlin'"),
        ({"every": 5, "tz": "../etc"}, "no time zone"),
        ({"every": 5, "payload": {"scheduled_for": 1}}, "Leave it out"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_set(desk, options, words):
    for call in (desk.queuety.schedule, desk.queuety.set_schedule):
        with pytest.raises((DefinitionError, InvalidPayload), match=words):
            call("bad", desk.flow("work"), **options)
    assert desk.queuety.list_schedules() == []


@pytest.mark.parametrize("end", ["signal", "cancel", "fail"])
def test_without_overlap_a_tick_waits_for_the_run_before_however_it_ends(desk, end):
    desk.queuety.set_schedule("s", desk.flow("work").wait_for_approval(), every=HOUR)
    desk.skip(hours=3.5)
    first = the_schedule(desk)
    assert (len(ticks(desk)), first.behind) == (1, 2)

    ending = {"signal": desk.queuety.approve_workflow, "cancel": desk.queuety.cancel_workflow}
    ending.get(end, desk.queuety.reject_workflow)(first.last_workflow_id)
    desk.drain()

    assert ([tick - ticks(desk)[0] for tick in ticks(desk)], the_schedule(desk).behind) == (
        [timedelta(), HOUR],
        1,
    )


def test_a_tick_waits_for_the_compensations_of_the_run_before(desk):
    desk.queuety.set_schedule("s", desk.flow("work", undoable=True).wait_for_signal("go"), every=HOUR)
    desk.skip(hours=2.5)
    desk.queuety.cancel_workflow(the_schedule(desk).last_workflow_id)
    desk.drain()

    assert [call.name for call in desk.calls] == ["work", "undo_work", "work"]


def test_with_overlap_no_tick_waits(desk):
    desk.queuety.set_schedule("s", slow(desk), every=HOUR, overlap=True)
    outage(desk, 250.5 * HOUR)
    desk.drain()

    assert {later - earlier for earlier, later in pairwise(ticks(desk))} == {HOUR}
    assert (len(ticks(desk)), the_schedule(desk).behind) == (250, 0)


@pytest.mark.parametrize("timing", [{"every": HOUR}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize("catch_up", [True, False])
def test_after_an_outage_every_tick_runs_oldest_first_or_only_the_newest(desk, caplog, timing, catch_up):
    desk.queuety.set_schedule("s", desk.flow("work"), catch_up=catch_up, **timing)
    first = the_schedule(desk).next_at
    outage(desk, first - desk.now + 4.5 * HOUR)
    assert the_schedule(desk).behind == 5
    with caplog.at_level(logging.WARNING):
        desk.drain()

    assert [(tick - first) / HOUR for tick in ticks(desk)] == ([0, 1, 2, 3, 4] if catch_up else [4])
    assert (the_schedule(desk).missed, "missed 4 tick" in caplog.text) == (
        (0, False) if catch_up else (4, True)
    )


def test_more_ticks_than_are_counted_at_once_still_leave_only_the_newest(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), cron="* * * * *", catch_up=False)
    first = the_schedule(desk).next_at
    outage(desk, first - desk.now + timedelta(minutes=15_000))
    desk.drain()

    assert (ticks(desk), the_schedule(desk).missed) == ([first + timedelta(minutes=15_000)], 15_000)


def test_frequent_deploys_neither_postpone_a_tick_nor_lose_one(desk):
    for number in range(5):
        desk.queuety.schedule("s", desk.flow("work").version(str(number)), every=DAY)
        desk.skip(hours=5)
    outage(desk, DAY)
    desk.queuety.schedule("s", desk.flow("work").version("last"), every=DAY, payload={"new": True})
    desk.drain()

    assert [run.definition_version for run in desk.queuety.list_workflows()] == ["last", "4"]


def test_a_change_counts_from_now_and_fires_no_old_tick(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), every=HOUR)
    before = the_schedule(desk)
    desk.skip(minutes=30)
    desk.queuety.set_schedule("s", desk.flow("work"), every=HOUR)
    assert the_schedule(desk) == before

    outage(desk, 2 * HOUR)
    desk.queuety.set_schedule("s", desk.flow("work"), every=2 * HOUR)
    desk.skip(minutes=119)
    assert (ticks(desk), the_schedule(desk).missed) == ([], 2)
    desk.skip(minutes=2)
    assert len(ticks(desk)) == 1


def test_a_pause_outlasts_a_deploy_and_its_ticks_never_run(desk):
    desk.queuety.schedule("s", desk.flow("work"), every=HOUR)
    desk.queuety.pause_schedule("s")
    desk.queuety.schedule("s", desk.flow("work"), every=2 * HOUR)
    desk.skip(days=1)
    assert (the_schedule(desk).paused, the_schedule(desk).next_at) == (True, None)

    desk.queuety.resume_schedule("s")
    desk.skip(hours=3)
    assert (len(ticks(desk)), the_schedule(desk).missed) == (1, 0)


@pytest.mark.parametrize("by", ["name", "builder"])
def test_a_run_has_the_newest_definition(desk, by):
    old = desk.queuety.register_workflow(desk.flow("work"))
    desk.queuety.set_schedule("s", "desk" if by == "name" else old.version("variant"), every=HOUR)
    desk.skip(minutes=61)
    desk.queuety.register_workflow(desk.flow("work").version("new"))
    desk.skip(minutes=61)

    versions = [run.definition_version for run in desk.queuety.list_workflows()]
    assert versions == ["new", None if by == "name" else "variant"]


def test_a_declared_name_waits_for_its_workflow_and_holds_up_no_other(desk, caplog):
    desk.queuety.schedule("early", "later", every=HOUR)
    desk.queuety.schedule("fine", desk.flow("fine"), every=HOUR)
    outage(desk, 1.5 * HOUR)
    desk.drain()
    assert (len(ticks(desk, "fine")), "No workflow is registered as 'later'" in caplog.text) == (1, True)
    with pytest.raises(DefinitionError, match="No template"):
        desk.queuety.set_schedule("unknown", "later", every=HOUR)

    desk.queuety.register_workflow(desk.flow("work", after=desk.queuety.workflow("later")))
    desk.skip(hours=24.1)
    assert len(ticks(desk)) == 25


@dataclasses.dataclass
class Invoice:
    scheduled_for: datetime
    account: int
    currency: str = "EUR"
    reference: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


def test_each_tick_gets_its_own_defaults(desk):
    flow = desk.flow("work", after=desk.queuety.workflow("typed", state=Invoice))
    with pytest.raises(InvalidPayload, match="account"):
        desk.queuety.set_schedule("s", flow, every=HOUR)
    with pytest.raises(DefinitionError, match="'reference' that is made anew"):
        desk.queuety.set_schedule("s", flow, every=HOUR, payload={"account": 7})
    desk.queuety.set_schedule("s", desk.queuety.register_workflow(flow), every=HOUR, payload={"account": 7})
    desk.skip(hours=2.5)

    assert len({(call.state["reference"], call.state["currency"]) for call in desk.calls}) == 2


def test_a_backfill_runs_each_tick_that_has_no_run_once_and_in_order(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), cron="0 0 * * *")
    desk.skip(days=1)
    (today,) = ticks(desk)
    desk.queuety.purge(0)

    assert desk.queuety.backfill_schedule("s", today - 7 * DAY, today + 7 * DAY) == 7
    assert (desk.queuety.backfill_schedule("s", today - 7 * DAY, today), the_schedule(desk).behind) == (0, 7)
    desk.drain()
    assert [(tick - today).days for tick in ticks(desk)] == [0, *range(-7, 0)]
    assert desk.queuety.backfill_schedule("s", today - 8 * DAY, today - DAY) == 1


def test_a_pause_holds_a_backfill_but_not_one_that_is_asked_for_meanwhile(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), every=DAY, catch_up=False)
    now = desk.now
    desk.queuety.backfill_schedule("s", now - 3.5 * DAY, now - 0.5 * DAY)
    desk.queuety.pause_schedule("s")
    desk.queuety.backfill_schedule("s", now - 9.5 * DAY, now - 7.5 * DAY)
    desk.drain()
    assert (len(ticks(desk)), the_schedule(desk).behind) == (2, 3)

    desk.queuety.resume_schedule("s")
    desk.drain()
    assert (len(ticks(desk)), the_schedule(desk).behind) == (5, 0)


def test_a_backfill_that_is_unclear_or_too_long_is_refused(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), every=1)
    for start, words in [
        (desk.now.replace(tzinfo=None), "time zone"),
        (desk.now + DAY, "before its start"),
        (desk.now - 2 * DAY, "100,000"),
    ]:
        with pytest.raises(QueuetyError, match=words):
            desk.queuety.backfill_schedule("s", start, desk.now)


def test_a_triggered_run_starts_at_once_and_ticks_wait_for_every_run(desk):
    desk.queuety.set_schedule("s", slow(desk), every=HOUR)
    desk.skip(minutes=61)
    first, triggered = the_schedule(desk).last_workflow_id, desk.queuety.trigger_schedule("s")
    desk.queuety.signal(triggered, "go")
    desk.skip(hours=1)
    assert (len(ticks(desk)), the_schedule(desk).last_workflow_id) == (2, triggered)

    desk.queuety.signal(first, "go")
    desk.drain()
    assert len(ticks(desk)) == 3


def test_a_tick_that_gives_way_to_another_run_does_not_wait_for_it(desk):
    flow = slow(desk).with_limit(Limit("one", concurrency=1), when_full="skip")
    other = desk.settled(flow, {"scheduled_for": None})
    desk.queuety.set_schedule("s", flow, every=HOUR)
    desk.skip(hours=2.5)

    assert the_schedule(desk).missed == 2
    assert (the_schedule(desk).behind, [run.workflow_id for run in desk.queuety.list_workflows()]) == (
        0,
        [other],
    )


def test_a_declared_key_is_refused_and_an_unknown_one_is_not_found(desk):
    queuety = desk.queuety
    queuety.schedule("coded", desk.flow("work"), every=HOUR)
    for _ in ("in this process", "in another"):
        for call in (
            lambda: queuety.set_schedule("coded", desk.flow("work"), every=5),
            lambda: queuety.delete_schedule("coded"),
        ):
            with pytest.raises(InvalidTransition, match="declared in code"):
                call()
        queuety._declared.by_key.clear()
    for call in (
        queuety.pause_schedule,
        queuety.resume_schedule,
        queuety.delete_schedule,
        queuety.trigger_schedule,
    ):
        with pytest.raises(ScheduleNotFound):
            call("Coded")


def test_a_schedule_is_retired_only_after_workers_have_run_without_it(desk):
    queuety, engine = desk.queuety, desk.queuety._own_engine
    for key in ("kept", "dropped"):
        queuety.schedule(key, desk.flow("work"), every=DAY)
    queuety.set_schedule("made", desk.flow("work"), every=DAY)
    del queuety._declared.by_key["dropped"]
    outage(desk, HOUR)
    queuety._declared.apply_once(engine)

    queuety._declared.keep(engine, unbroken_seconds=599)
    assert len(queuety.list_schedules()) == 3
    queuety._declared.keep(engine, unbroken_seconds=600)
    assert [one.key for one in queuety.list_schedules()] == ["kept", "made"]


def test_purge_keeps_a_schedules_definition_and_check_looks_at_a_declared_one(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), every=HOUR)
    desk.queuety.purge(0)
    desk.skip(minutes=61)
    assert len(ticks(desk)) == 1

    desk.queuety.handler(name="wrong")(lambda: None)
    desk.queuety.schedule("coded", desk.queuety.workflow("mistaken").then("wrong"), every=DAY)
    assert [problem.workflow for problem in desk.queuety.check()] == ["mistaken"]


def test_the_command_line_has_them_all(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), cron="0 0 * * *", tz="Asia/Tokyo")

    assert cli_json(desk, "backfill-schedule", "s", "2020-01-01", "2020-01-03") == {"queued": 2}
    desk.drain()
    assert ticks(desk)[0] == datetime(2019, 12, 31, 15, tzinfo=timezone.utc)
    assert "0 0 * * * (Asia/Tokyo)\tpaused" in cli(desk, "pause-schedule", "s").output
    assert not cli_json(desk, "resume-schedule", "s")["paused"]
    assert (
        cli_json(desk, "trigger-schedule", "s")["workflow_id"]
        == cli_json(desk, "schedules")[0]["last_workflow_id"]
    )
    cli(desk, "delete-schedule", "s", expect=2)
    cli(desk, "delete-schedule", "s", "--yes")
    cli(desk, "pause-schedule", "s", expect=3)


def test_the_dashboard_has_them_all(desk):
    key = "<b>report</b>/7"
    desk.queuety.set_schedule(key, desk.flow("work"), cron="@daily")
    client = create_app(desk.queuety, authenticate=lambda environ: "ada").test_client()
    assert key in text_of(listed := client.get("/schedules"))
    assert "<b>" not in listed.text
    form = {**form_of(client.get("/schedules", query_string={"key": key})), "key": key}

    def press(name, **fields):
        return text_of(client.post(f"/schedules/{name}", data={**form, **fields}, follow_redirects=True))

    press("trigger"), press("trigger")
    assert len(desk.queuety.list_workflows()) == 1
    assert "Queued 2 tick(s)." in press("backfill", start="2020-01-01", end="3 January 2020")
    assert "is no date" in press("backfill", start="soon", end="later")
    assert ("Paused." in press("pause"), the_schedule(desk).paused) == (True, True)
    assert ("Resumed." in press("resume"), "Deleted." in press("delete")) == (True, True)
    assert desk.queuety.list_schedules() == []


@pytest.mark.parametrize("change", ["resume", "payload", "time of day"])
def test_a_backfill_goes_by_the_timetable_that_was_in_force(desk, change):
    timing = {"cron": "0 2 * * *"} if change == "time of day" else {"every": DAY}
    desk.queuety.set_schedule("s", desk.flow("work"), **timing)
    start = desk.now
    desk.skip(days=3, minutes=20)
    if change == "resume":
        desk.queuety.pause_schedule("s")
        desk.skip(days=2)
        desk.queuety.resume_schedule("s")
    else:
        changed = {"cron": "0 3 * * *"} if "cron" in timing else {**timing, "payload": {"n": 2}}
        desk.queuety.set_schedule("s", desk.flow("work"), **changed)
    desk.skip(days=2)

    assert desk.queuety.backfill_schedule("s", start + timedelta(seconds=1), desk.now) == (
        2 if change == "resume" else 0
    )


def test_a_backfill_does_not_turn_catching_up_on_or_pass_to_another_workflow(desk):
    desk.queuety.set_schedule("s", desk.flow("work"), every=HOUR, catch_up=False)
    first = the_schedule(desk).next_at
    outage(desk, 5.5 * HOUR)
    desk.queuety.backfill_schedule("s", first + 3 * HOUR, first + 4 * HOUR)
    desk.drain()
    assert [(tick - first) / HOUR for tick in ticks(desk)] == [3, 4]

    desk.queuety.backfill_schedule("s", first, first + 3 * HOUR)
    desk.queuety.set_schedule("s", desk.flow("other", after=desk.queuety.workflow("other")), every=DAY)
    desk.drain()
    assert (ticks(desk, "other"), the_schedule(desk).behind) == ([], 0)
