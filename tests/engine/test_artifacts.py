from dataclasses import FrozenInstanceError
from decimal import Decimal

import pytest

from queuety_celery import InvalidPayload, WorkflowNotFound
from tests.app import streaming


@pytest.fixture
def run(site):
    return site.queuety.workflow("archive").wait_for_signal("done").dispatch()


@pytest.mark.all_databases
def test_an_artifact_comes_back_exactly_and_stays_outside_the_state(site, run):
    content = {"total": Decimal("1.10"), "pdf": b"\0\xff", "_kept": "🙂" * 100_000}
    site.queuety.put_artifact(run, "invoice", content)
    artifact = site.queuety.workflow_artifact(run, "invoice")
    status = site.status(run)

    assert (artifact.key, artifact.kind, artifact.content) == ("invoice", "json", content)
    assert (artifact.metadata, artifact.step_name) == ({}, None)
    assert (status.state, status.artifact_keys) == ({}, ["invoice"])
    with pytest.raises(FrozenInstanceError):
        artifact.content = None


@pytest.mark.all_databases
def test_keys_are_exact_and_a_second_put_replaces_the_first(site, run):
    for number, key in enumerate(["a", "A", "á", "a ", "a"]):
        site.queuety.put_artifact(run, key, number)

    stored = {artifact.key: artifact.content for artifact in site.queuety.workflow_artifacts(run)}
    assert stored == {"A": 1, "á": 2, "a ": 3, "a": 4}
    assert site.queuety.workflow_artifact(run, "b") is None


def test_a_finished_run_takes_artifacts_and_shares_them_with_no_other(site, run):
    other = site.queuety.workflow("archive").wait_for_signal("done").dispatch()
    site.queuety.signal(run, "done")
    site.queuety.put_artifact(run, "receipt", "paid")

    assert site.finish(run).artifact_keys == ["receipt"]
    assert site.queuety.workflow_artifacts(other) == []


@pytest.mark.all_databases
def test_a_steps_artifact_is_readable_at_once_and_does_not_disturb_the_step(site):
    site.gates.hold("after_report")
    run = site.queuety.workflow("reporting").then(streaming.file_report, "write").dispatch()
    site.effects.wait_for(run, "after_report")
    artifact = site.queuety.workflow_artifact(run, "report")
    assert (artifact.content, artifact.kind) == ("attempt 1", "markdown")
    assert (artifact.metadata, artifact.step_name) == ({"pages": 1}, "write")
    site.gates.release("after_report")
    status = site.finish(run)

    assert (status.status, status.artifact_keys) == ("completed", ["report"])
    assert site.effects.names(run) == ["before_report", "after_report"]


def test_the_last_attempts_artifact_outlives_a_failure(site):
    site.faults.inject("after_report")
    run = site.queuety.workflow("reporting").then(streaming.file_report).dispatch()

    assert site.finish(run).status == "failed"
    assert [artifact.content for artifact in site.queuety.workflow_artifacts(run)] == ["attempt 3"]


def test_a_wrong_artifact_is_refused(site, run):
    queuety = site.queuety
    with pytest.raises(InvalidPayload, match="ratio"):
        queuety.put_artifact(run, "a", {"ratio": float("nan")})
    with pytest.raises(InvalidPayload, match="bytes"):
        queuety.put_artifact(run, "a", "x" * 9_000_000)
    with pytest.raises(InvalidPayload, match="key"):
        queuety.put_artifact(run, "k" * 1000, 1)
    with pytest.raises(WorkflowNotFound):
        queuety.put_artifact(987654321, "a", 1)
    with pytest.raises(WorkflowNotFound):
        queuety.workflow_artifacts(987654321)

    assert queuety.workflow_artifacts(run) == []


@pytest.mark.all_databases
def test_progress_is_the_latest_reported_and_ends_with_its_step(site):
    for index in range(3):
        site.gates.hold(f"beat{index}")
    flow = site.queuety.workflow("progressing").then(streaming.beat).wait_for_signal("done")
    run = flow.dispatch({"beats": [{"done": 1}, None, 0]})
    for index, shown in enumerate([{"done": 1}, {"done": 1}, 0]):
        site.effects.wait_for(run, f"beat{index}")
        assert site.status(run).progress == shown
        site.gates.release(f"beat{index}")

    assert site.wait_for_status(run, status="waiting_for_signal").progress is None
