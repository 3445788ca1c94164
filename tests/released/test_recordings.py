"""Today's code opens what each release stored, and finishes its runs as that release did."""

import base64
import json
from decimal import Decimal
from functools import partial

import pytest

from queuety_celery import InvalidPayload
from queuety_celery.admin import Admin
from queuety_celery.testing import WorkflowKit
from tests.released import observing, scenes, workflows
from tests.released.changed_defaults import ending_today, expect_today, lists_today
from tests.released.conditions import CONDITIONS, UNDOING, ending, move_on, work_done
from tests.released.later_conditions import ENCRYPTED
from tests.released.plain import differences, plain
from tests.released.recordings import PARTS, Recording
from tests.released.releases import FIRST, LATEST, Release
from tests.support.effects import EffectLog

on_every_database = pytest.mark.databases("sqlite", "mariadb", "mysql")
for_later_releases = pytest.mark.parametrize("part", [part for part in PARTS if part != FIRST])


def migrated(lab, database, recording):
    # With a short visibility time-out, the dead worker's messages return even in a recent recording.
    settings = {"queuety_lease_seconds": 15, "broker_transport_options": {"visibility_timeout": 30}}
    site = lab.site(database, settings=settings | recording.settings, migrate=False)
    recording.load(site)
    _, queuety = workflows.build(site.directory, site.settings)
    queuety.migrate()
    return site, queuety


def start_worker_without_relay(site):
    """Nothing is published again, so only the released messages can move the runs."""
    Release().start_worker(site, "old,new", settings={"queuety_embedded_relay": False})


def test_the_latest_release_is_recorded_in_every_condition():
    assert list(dict(Recording(LATEST).read("mains"))) == list(scenes.CONDITIONS)
    assert list(dict(Recording(f"{LATEST}/encrypted").read("mains"))) == list(ENCRYPTED)


@on_every_database
@for_later_releases
@pytest.mark.slow_on_mysql
def test_a_released_database_and_its_messages_are_migrated_read_and_finished(lab, database, part):
    recording = Recording(part)
    site, queuety = migrated(lab, database, recording)
    runs, mains, outcomes = recording.read("runs"), dict(recording.read("mains")), recording.read("outcomes")
    lists_before, lists_after = recording.read("lists")
    newest = max(run["id"] for run in runs)
    is_encrypted = "queuety_encryption_keys" in recording.settings
    read_lists = partial(observing.read_lists, queuety, site.directory, newest, without_prefixes=is_encrypted)
    for lists in (lists_before, lists_after) if is_encrypted else ():  # where that search is now refused
        lists["searches"] = {
            key: found for key, found in lists["searches"].items() if "key_prefix" not in key
        }
    for run in runs:
        if run["name"] == "debounce_queued":  # its quiet period has ended since
            run["status"].update(wait_type=None, wait_details=None)

    assert_same(runs, observing.read_runs(queuety, site.directory))
    assert differences(lists_before, read_lists()) == []

    if is_encrypted and database != "sqlite":  # so that its runs are finished both with and without
        list(Admin(queuety).rekey())
        assert differences(lists_before, read_lists()) == []

    start_worker_without_relay(site)
    for name in (name for name in mains if scenes.CONDITIONS[name].by_message):
        queuety.wait_until_finished(mains[name], timeout=90)
    assert_done_by_the_queued_tasks(queuety, recording, mains["queued"])

    Release().start_relay(site)
    assert_same(outcomes, observing.finish_runs(queuety, site.directory, mains, newest))
    lists_after = lists_today(lists_after, mains)
    assert differences(lists_after, read_lists()) == []

    waiting_for_others = observing.refused_in(recording.read("replays"), recording.read("exports"))
    keys = observing.keys_in(outcomes)
    replays = observing.replay_beside_sources(queuety, site.directory, waiting_for_others, keys)
    assert_same(recording.read("replays_beside_sources"), replays)


@for_later_releases
def test_released_exports_are_replayed_and_finished(part, tmp_path):
    recording = Recording(part)
    _, queuety = workflows.build(tmp_path, {})
    keys = observing.keys_in(recording.read("outcomes"))

    replays = observing.replay_in_kit(queuety, tmp_path, recording.read("exports"), keys)

    assert_same(recording.read("replays"), replays)


def assert_same(recorded, found):
    assert recorded
    assert [one["name"] for one in found] == [one["name"] for one in recorded]
    for one, other in zip(recorded, found, strict=True):
        expect_today(one, other)
    for one in (*recorded, *found):
        if scenes.CONDITIONS[one["name"]].in_any_order:
            for run in one.get("runs", ()):
                run["calls"].sort(key=lambda call: call["step"])
    problems = [
        problem
        for one, other in zip(recorded, found, strict=True)
        for problem in differences(one, other, one["name"])
    ]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("found", "problems"),
    [
        ({"state": {"a": 1}, "calls": [{"key": "k"}], "added": 1}, []),
        ({"state": {"a": 1}, "calls": [{"key": "k", "added": 1}]}, []),
        ({"state": {"a": 1, "b": 2}, "calls": [{"key": "k"}]}, ["run.state.b was absent, and is 2"]),
        ({"state": {"a": True}, "calls": [{"key": "k"}]}, ["run.state.a was 1, and is True"]),
        ({"state": {"a": 1}, "calls": [{}]}, ["run.calls[0].key was 'k', and is absent"]),
        ({"state": {"a": 1}, "calls": []}, ["run.calls[0] was {'key': 'k'}, and is absent"]),
        (
            {"state": {"a": 1}, "calls": [{"key": "k", "error": "E"}]},
            ["run.calls[0].error was absent, and is 'E'"],
        ),
    ],
)
def test_only_a_new_field_of_the_api_is_no_difference(found, problems):
    assert differences({"state": {"a": 1}, "calls": [{"key": "k"}]}, found, "run") == problems


# The first recording holds less of each run, and nothing of children.


@on_every_database
@pytest.mark.slow_on_mysql
def test_the_first_releases_database_and_messages_are_migrated_read_and_finished(lab, database):
    recording = Recording(FIRST)
    site, queuety = migrated(lab, database, recording)
    runs = recording.read("runs")

    for run in runs:
        assert_reads_as_recorded(queuety, run)
    ids = {run["name"]: run["id"] for run in runs}

    start_worker_without_relay(site)
    for name in (name for name in ids if CONDITIONS[name].by_message):
        queuety.wait_until_finished(ids[name], timeout=90)
    assert_done_by_the_queued_tasks(
        queuety, recording, ids["queued"], ids["parallel_half_done"], ids["join_pending"]
    )

    Release().start_relay(site)
    for name, run_id in ids.items():
        move_on(queuety, name, run_id)
    for run, outcome in zip(runs, recording.read("outcomes"), strict=True):
        status = plain(queuety.wait_until_finished(run["id"], timeout=90))
        assert_ended_as_recorded(run, outcome, status, site.effects.of(run["id"]))
        assert work_done(site.effects.of(run["id"])) == outcome["work"], run["name"]

    assert list(queuety.stream_chunks(ids["streaming"], "stream")) == ["one ", "two ", "three"]
    report = queuety.workflow_artifact(ids["blobs_and_artifacts"], "report")
    assert report.content == {"total": Decimal("1.10")}
    keyed = queuety.workflow("completed").then("ship@old").idempotency_key("order-é")
    assert keyed.dispatch() == ids["completed"]

    # These wait for other runs, which are in this database only.
    for run, export, outcome in exports(recording, needing_other_runs=True):
        status = plain(queuety.wait_until_finished(queuety.replay_workflow(export), timeout=90))
        assert_ended_as_recorded(run, outcome, status, [])


def test_the_first_releases_exports_are_replayed_and_finished(tmp_path):
    recording = Recording(FIRST)
    _, queuety = workflows.build(tmp_path, {})
    with WorkflowKit(queuety) as kit:
        for run, export, outcome in exports(recording, needing_other_runs=False):
            replayed = queuety.replay_workflow(json.dumps(export))
            assert plain(queuety.workflow_status(replayed).state) == run["status"]["state"], run["name"]
            move_on(queuety, run["name"], replayed)
            status = plain(kit.finish(replayed))
            assert_ended_as_recorded(run, outcome, status, EffectLog(tmp_path).of(replayed))
        for _, export, _ in exports(recording, needing_other_runs=True):
            with pytest.raises(InvalidPayload, match="not in this database"):
                queuety.replay_workflow(export)


def exports(recording, needing_other_runs):
    every = zip(*map(recording.read, ["runs", "exports", "outcomes"]), strict=True)
    found = [entry for entry in every if bool(entry[1]["run"]["needs"]) == needing_other_runs]
    assert found
    return found


def assert_done_by_the_queued_tasks(queuety, recording, *run_ids):
    messages = [json.loads(command[2]) for command in recording.read("broker") if command[0] == "RPUSH"]
    found = {
        message["headers"]["id"]
        for message in messages
        if json.loads(base64.b64decode(message["body"]))[0][0] in run_ids
    }
    assert len(found) == len(run_ids)
    assert found <= {event.task_id for run in run_ids for event in queuety.workflow_timeline(run)}


def assert_reads_as_recorded(queuety, run):
    assert like(run["status"], plain(queuety.workflow_status(run["id"]))) == run["status"]
    for name, read in [("timeline", queuety.workflow_timeline), ("artifacts", queuety.workflow_artifacts)]:
        pairs = zip(run[name], plain(read(run["id"])), strict=True)
        assert [like(recorded, found) for recorded, found in pairs] == run[name], run["name"]


def like(recorded, found):
    """Without the fields that have been added since."""
    kept = {key: found[key] for key in recorded}
    for key in ("budget", "wait_details"):
        if recorded.get(key):
            kept[key] = like(recorded[key], found[key])
    return kept


def assert_ended_as_recorded(run, outcome, status, effects):
    condition = CONDITIONS[run["name"]]
    undone = (*run["undone"], *(effect.name for effect in effects if effect.name in UNDOING))
    assert (ending(status), undone) == (ending_today(run["name"], condition.ends), condition.undone), run[
        "name"
    ]
    assert status["state"] == outcome["state"], run["name"]
