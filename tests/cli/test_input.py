"""Files as people save them, and mistakes as people make them."""

import json
import os
import subprocess

import pytest

from queuety_celery.cli import main
from tests.app import basic
from tests.support.cli import cli, cli_json
from tests.support.site import QUEUETY

pytestmark = pytest.mark.databases("mariadb")

DATA = {"name": "Zoë 東京 🙂", "note": "two\nlines", "amount": 12.5}
# Windows PowerShell's > writes the third.
SAVED_AS = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
TAKE_A_RUN = [name for name, command in main.commands.items() if any(p.name == "run" for p in command.params)]


@pytest.fixture
def run(site):
    flow = site.queuety.register_workflow(site.queuety.workflow("form").wait_for_input())
    return flow.dispatch(DATA)


def saved(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


@SAVED_AS
def test_data_is_read_from_a_file_and_from_stdin(site, run, tmp_path, encoding):
    content = saved(json.dumps(DATA, ensure_ascii=False, indent=2) + "\n", encoding)
    (tmp_path / "data.json").write_bytes(content)

    started = cli_json(site, "run", "form", "--data-file", tmp_path / "data.json")["workflow_id"]
    cli(site, "input", started, "--data-file", "-", stdin=content)

    assert site.status(started).state == {**DATA, "input": DATA}


@SAVED_AS
def test_a_redirected_export_is_replayed(site, run, tmp_path, encoding):
    # PowerShell decodes a program's output with the console's code page, whatever the program meant.
    content = saved(cli(site, "export", run).stdout_bytes.decode("cp437"), encoding)
    (tmp_path / "run.json").write_bytes(content)

    for source in (tmp_path / "run.json", "-"):
        copy = cli_json(site, "replay", source, stdin=content)["workflow_id"]
        cli(site, "input", copy)
        assert copy != run
        assert site.finish(copy).state == {**DATA, "input": {}}


def test_an_export_is_saved_and_a_cut_or_foreign_one_is_refused(site, run, tmp_path):
    path = tmp_path / "run.json"
    cli(site, "export", run, "-o", path)
    cli(site, "export", 987654321, "-o", path, expect=3)

    assert "at line " in cli(site, "replay", "-", stdin=path.read_bytes()[:-40], expect=2).stderr
    assert "the export command" in cli(site, "replay", "-", stdin="[]", expect=1).stderr
    assert cli_json(site, "replay", path)["status"] == "waiting_for_signal"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (saved('{\n  "a": 1\n  "b": 2\n}', "utf-16"), "Expecting ',' delimiter at line 3, column 3"),
        (saved("{'a': 1}", "utf-8-sig"), "double quotes at line 1, column 2"),
        ('{"a": "Zoë"}'.encode("cp1252"), "byte 10 is not UTF-8"),
        (b"", "it is empty"),
        (b'{"amount": 1, "amount": 100}', "'amount' appears twice"),
        (b"[" * 200_000, "nested too deeply"),
    ],
    ids=["comma", "quotes", "cp1252", "empty", "repeated", "deep"],
)
def test_broken_json_is_refused_with_its_position(site, run, tmp_path, content, problem):
    (path := tmp_path / "broken.json").write_bytes(content)

    [line] = cli(site, "input", run, "--data-file", path, expect=2).stderr.splitlines()

    assert str(path) in line
    assert problem in line
    assert site.status(run).status == "waiting_for_signal"


def test_every_command_refuses_a_bad_run(site):
    assert len(TAKE_A_RUN) > 15
    for command in TAKE_A_RUN:
        more = ["x"] if command in ("signal", "state-at", "rewind") else []
        more += ["--remove", "x"] if command == "update-state" else []
        more += ["--reason", "x"] if command == "dismiss-compensation" else []
        for bad in ("abc", "", "1.5", "²", "key:", "9" * 5000):
            assert "key:order-1234" in cli(site, command, bad, *more, expect=2).stderr
        for absent in (0, 987654321, 2**63, "key:absent"):
            cli(site, command, absent, *more, expect=3)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("list --limit 99999999999999999999", 2, "--limit"),
        ("list --before 99999999999999999999", 2, "--before"),
        ("list --status stuck", 2, "waiting_for_signal"),
        ("cancel --yes", 2, "RUN or a filter"),
        ("cancel --name= --yes", 2, "empty"),
        ("cancel {run} --status failed", 2, "RUN or a filter"),
        ("cancel {run} --dry-run", 2, "goes with a filter"),
        ("purge --older-than 6m --yes", 2, "min"),
        ("purge --older-than 30 --yes", 2, "90d"),
        ("purge --older-than 9999999999w --yes", 2, "100 years"),
        ("watch {run} --timeout nan", 2, "--timeout"),
        ("state-at {run} 99999999999999999999999", 1, "has no step"),
        ("rewind {run} nowhere", 1, "has no step"),
        ("graph", 2, "--template"),
        ("run absent", 3, "form"),
        ("run form --data [1]", 1, "payload"),
        ("run form --key=", 1, "key"),
        ("input {run} --data NaN", 1, "NaN"),
        ("input {run} --data yes", 2, "line 1, column 1"),
        ("input {run} --data 1 --data-file -", 2, "not both"),
        ("input {run} --data-file {folder}/absent", 2, "does not exist"),
        ("replay {folder}", 2, "directory"),
        ("export {run} -o {folder}", 2, "directory"),
        ("export {run} -o {folder}/absent/run.json", 1, "No such file"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(site, run, tmp_path, line, code, words):
    before = site.queuety.workflow_timeline(run)

    result = cli(site, *[word.format(run=run, folder=tmp_path) for word in line.split()], expect=code)

    assert words in result.stderr
    assert site.queuety.workflow_timeline(run) == before


def test_a_change_is_stored_while_the_broker_is_down(lab):
    broker = lab.server("redis")
    site = lab.site("sqlite", broker)
    run = site.queuety.workflow("gate").wait_for_approval().then(basic.do_nothing).dispatch()
    broker.kill()

    result = site.run(*QUEUETY, "approve", run)

    assert result.returncode == 0
    assert "Traceback" not in result.stdout
    assert "not yet sent to the broker" in cli(site, "status", run).stdout


def test_a_closed_pipe_ends_it_quietly(site, run):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as closed:
        command = [*QUEUETY, "watch", str(run)]
        result = subprocess.run(
            command, env=site.environment(), stdout=closed, stderr=subprocess.PIPE, check=False
        )

    assert (result.returncode, result.stderr) == (141, b"")


def test_text_that_the_output_cannot_encode_is_escaped(site, run):
    env = {**site.environment(), "PYTHONIOENCODING": "cp1252"}
    shown = subprocess.check_output([*QUEUETY, "status", str(run)], env=env)

    assert r"Zoë \u6771\u4eac" in shown.decode("cp1252")
