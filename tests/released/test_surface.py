"""What each release made public is still there, unchanged. Additions are free."""

import click
import flask
import pytest
from celery import Celery
from click.testing import CliRunner

import queuety_celery
from queuety_celery import Priority, Queuety, WorkflowBuilder, metrics, settings
from queuety_celery.cli import main
from queuety_celery.testing import WorkflowKit
from tests.released import surface
from tests.released.changed_defaults import NEW_HASHES, NO_LONGER_FALSE
from tests.released.recordings import COMMITS, Recording
from tests.released.releases import LATEST

TAKE_A_FILTER_INSTEAD = {f"queuety {name} argument1" for name in ("pause", "resume", "upgrade")}


def broken(section, commit=LATEST):
    released = {key: value for name, key, value in Recording(commit).read("surface") if name == section}
    assert released
    if section == "hashes":
        released = {name: NEW_HASHES.get(digest, digest) for name, digest in released.items()}
    for name in released.keys() & TAKE_A_FILTER_INSTEAD:
        released[name] = ["optional", *released[name][1:]]
    for name in released.keys() & NO_LONGER_FALSE:
        released[name] = [*released[name][:2], "None"]
    return surface.broken(released, surface.describe(section))


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("section", surface.SECTIONS)
def test_the_released_surface_is_kept(section, commit):
    assert broken(section, commit) == []


# The rest proves that those checks can fail, by changing the imported package.


def assert_only(problems, *starts):
    assert len(problems) == len(starts), problems
    assert all(map(str.startswith, sorted(problems), sorted(starts))), problems


def test_a_name_that_is_no_longer_exported_is_caught(monkeypatch):
    monkeypatch.setattr(queuety_celery, "__all__", [n for n in queuety_celery.__all__ if n != "END"])
    assert_only(broken("names"), "queuety_celery.END was")


@pytest.mark.parametrize(
    ("method", "problems"),
    [
        (lambda self, id, timeout=None, poll=1, *, quiet=False: None, []),
        (lambda self, run, timeout=None: None, ["id was", "run is new and required"]),
        (lambda self, id: None, ["timeout was"]),
        (lambda self, id, timeout=5: None, ["timeout was"]),
        (lambda self, id, *, timeout=None: None, ["timeout was"]),
        (lambda self, id, poll=1, timeout=None: None, ["timeout was"]),
        (lambda self, id, timeout=None, *, poll: None, ["poll is new and required"]),
    ],
    ids=["added", "renamed", "removed", "default", "kind", "order", "required"],
)
def test_a_parameter_may_be_added_but_not_changed(monkeypatch, method, problems):
    monkeypatch.setattr(Queuety, "wait_until_finished", method)
    expected = [f"queuety_celery.Queuety.wait_until_finished {problem}" for problem in problems]
    assert_only(broken("parameters"), *expected)


def test_changes_to_the_builder_the_kit_and_the_step_context_are_caught(monkeypatch):
    contexts = []
    with WorkflowKit(queuety := Queuety(Celery("surface", set_as_current=False))) as kit:
        queuety.handler(name="look")(lambda state: contexts.append(queuety_celery.step_context()))
        kit.run(queuety.workflow("look").then("look"))
    monkeypatch.setattr(type(contexts[0]), "heartbeat", lambda self: None)
    monkeypatch.setattr(WorkflowBuilder, "prune_state_after", lambda self, steps=3: None)
    monkeypatch.setattr(WorkflowKit, "replace", lambda self, handler: None)
    assert_only(
        broken("parameters"),
        "step_context().heartbeat progress was",
        "queuety_celery.WorkflowBuilder.prune_state_after steps was",
        "queuety_celery.testing.WorkflowKit.replace stand_in was",
    )


def test_a_changed_enum_value_and_a_lost_field_are_caught(monkeypatch):
    monkeypatch.setattr(Priority.LOW, "_value_", "lowest")
    monkeypatch.delitem(queuety_celery.Artifact.__dataclass_fields__, "metadata")
    assert_only(
        broken("values"),
        "queuety_celery.Artifact.metadata was",
        "queuety_celery.Priority.LOW was",
        "workflow_artifact().metadata was",
    )


def test_a_command_or_flag_may_be_added_but_not_removed_or_required(monkeypatch):
    listing = main.commands["list"]
    kept = [parameter for parameter in listing.params if "--name" not in parameter.opts]
    added = [click.Option(["--shade"]), click.Option(["--tenant-key"], required=True)]
    monkeypatch.setattr(listing, "params", [*kept, *added])
    monkeypatch.setitem(main.commands, "greet", click.Command("greet", params=[click.Argument(["who"])]))
    monkeypatch.delitem(main.commands, "migrate")
    problems = broken("commands")
    assert "queuety migrate was 'command', and is gone" in problems
    assert_only(
        [problem for problem in problems if not problem.startswith("queuety migrate")],
        "queuety list --name was",
        "queuety list --tenant-key is new and required",
    )


def test_a_renamed_json_key_is_caught(monkeypatch):
    def renaming(*args, **kwargs):
        printed = invoke(*args, **kwargs)
        printed.stdout_bytes = printed.stdout_bytes.replace(b'"updated_at"', b'"changed_at"')
        return printed

    invoke = CliRunner.invoke
    monkeypatch.setattr(CliRunner, "invoke", renaming)
    assert_only(broken("outputs"), "artifacts[0].updated_at was")


def test_a_moved_route_is_caught(monkeypatch):
    add = flask.Flask.add_url_rule
    monkeypatch.setattr(
        flask.Flask,
        "add_url_rule",
        lambda app, rule, *a, **k: add(app, rule.replace("/state", "/s"), *a, **k),
    )
    assert_only(broken("routes"), "GET /runs/<int>/state was")


def test_a_lost_metric_is_caught(monkeypatch):
    collect = metrics.QueuetyCollector.collect
    monkeypatch.setattr(
        metrics.QueuetyCollector,
        "collect",
        lambda self: [f for f in collect(self) if f.name != "queuety_runs"],
    )
    assert_only(broken("metrics"), "queuety_runs was")


def test_a_task_that_needs_another_argument_is_caught(monkeypatch):
    def job(run_id: int, job_id: str, shard: int):
        raise NotImplementedError

    def replace_job(self, app, url):
        attach(self, app, url)
        app.tasks["queuety.job"].run = job

    attach = Queuety.__init__
    monkeypatch.setattr(Queuety, "__init__", replace_job)
    assert_only(broken("tasks"), "queuety.job argument3 is new and required")


def test_a_setting_that_is_ignored_is_caught(monkeypatch):
    read = settings.Settings.read

    def ignoring(lookup):
        return read(lambda name: None if name == "queuety_poll_seconds" else lookup(name))

    monkeypatch.setattr(settings.Settings, "read", ignoring)
    assert_only(broken("settings"), "queuety_poll_seconds was")


def test_a_changed_definition_hash_is_caught(monkeypatch):
    prune = WorkflowBuilder.prune_state_after
    monkeypatch.setattr(WorkflowBuilder, "prune_state_after", lambda self: prune(self, 3))
    assert_only(broken("hashes"), "prune_state_after was")
