"""Today's code opens what each release stored, and finishes its runs as that release did."""

import base64
import json
from decimal import Decimal

import pytest

from queuety_celery import InvalidPayload
from queuety_celery.testing import WorkflowKit
from tests.released import workflows
from tests.released.conditions import CONDITIONS, UNDOING, ending, move_on, work_done
from tests.released.plain import plain
from tests.released.recordings import COMMITS, Recording
from tests.released.releases import LATEST, Release
from tests.support.effects import EffectLog


@pytest.fixture(params=COMMITS)
def recording(request):
    return Recording(request.param)


def test_the_latest_release_is_recorded_in_every_condition():
    assert {run["name"] for run in Recording(LATEST).read("runs")} == set(CONDITIONS)


@pytest.mark.databases("sqlite", "mariadb", "mysql")
def test_a_released_database_and_its_messages_are_migrated_read_and_finished(lab, database, recording):
    # With a short visibility time-out, the dead worker's messages return even in a recent recording.
    settings = {"queuety_lease_seconds": 15, "broker_transport_options": {"visibility_timeout": 30}}
    site = lab.site(database, settings=settings, migrate=False)
    recording.load(site)
    _, queuety = workflows.build(site.directory, site.settings)
    runs = recording.read("runs")

    queuety.migrate()

    for run in runs:
        assert_reads_as_recorded(queuety, run)
    ids = {run["name"]: run["id"] for run in runs}

    # With no relay nothing is published again, so only the released messages can move these runs.
    Release().start_worker(site, "old,new", settings={"queuety_embedded_relay": False})
    task_ids = set()
    for name in (name for name in ids if CONDITIONS[name].by_message):
        queuety.wait_until_finished(ids[name], timeout=90)
        task_ids |= {event.task_id for event in queuety.workflow_timeline(ids[name])}
    assert (
        queued_task_ids(recording, ids["queued"], ids["parallel_half_done"], ids["join_pending"]) <= task_ids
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


def test_released_exports_are_replayed_and_finished(recording, tmp_path):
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


def queued_task_ids(recording, *run_ids):
    messages = [json.loads(command[2]) for command in recording.read("broker") if command[0] == "RPUSH"]
    found = {
        message["headers"]["id"]
        for message in messages
        if json.loads(base64.b64decode(message["body"]))[0][0] in run_ids
    }
    assert len(found) == len(run_ids)
    return found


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
    assert (ending(status), undone) == (condition.ends, condition.undone), run["name"]
    assert status["state"] == outcome["state"], run["name"]
