"""Ctrl-C before the command has begun."""

import os
import signal
import subprocess
import sys

import pytest

from queuety_celery.admin import Admin
from tests.support.cli import cli
from tests.support.site import PROJECT_ROOT

COMMANDS = {
    "queuety": "from queuety_celery_plugin import main; main()",
    "released": "from queuety_celery.cli import main; main()",
    "celery": "import sys; sys.argv.insert(3, 'queuety'); from celery.__main__ import main; main()",
}
# The signal comes inside a finalizer, where Python would print a KeyboardInterrupt and go on.
INTERRUPT_AT_IMPORT = """
import signal, sys

class CtrlC:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, {handler})
sys.addaudithook(lambda event, details: event == "import" and details[0] == {module!r} and CtrlC())
"""
APP = """
import in_app
from celery import Celery
from queuety_celery import Queuety

app = Celery("shop", broker="memory://", include=["tasks"])
queuety = Queuety(app, "sqlite:///shop.db")
"""


def run(folder, program):
    for name, text in {"shop": APP, "tasks": "import in_tasks", "in_app": "", "in_tasks": ""}.items():
        (folder / f"{name}.py").write_text(text)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")}
    return subprocess.run(
        [sys.executable, "-c", program, "-A", "shop", "migrate"],
        cwd=folder,
        env={**inherited, "PYTHONPATH": str(PROJECT_ROOT)},
        capture_output=True,
        text=True,
        timeout=90,
        check=False,
    )


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("queuety", "click"),
        ("queuety", "sqlalchemy"),
        ("queuety", "in_app"),
        ("released", "in_app"),
        ("celery", "queuety_celery.cli.app"),
        ("celery", "in_tasks"),
    ],
)
@pytest.mark.slow
def test_ctrl_c_during_an_import_is_one_line(tmp_path, command, module):
    interrupt = INTERRUPT_AT_IMPORT.format(handler="signal.default_int_handler", module=module)
    result = run(tmp_path, interrupt + COMMANDS[command])

    assert (result.returncode, result.stdout, result.stderr.strip()) == (130, "", "Error: Interrupted.")
    assert not (tmp_path / "shop.db").exists()


def test_a_command_that_was_told_to_ignore_ctrl_c_does(tmp_path):
    interrupt = INTERRUPT_AT_IMPORT.format(handler="signal.SIG_IGN", module="in_app")
    result = run(tmp_path, interrupt + COMMANDS["queuety"])

    assert result.returncode == 0, result.stderr
    assert "up to date" in result.stdout


@pytest.mark.parametrize("words", [["migrate"], ["migrate", "--wrong"]])
def test_the_command_and_its_caller_get_the_usual_keyboard_interrupt(offline_queuety, monkeypatch, words):
    def interrupted(*_):
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        raise KeyboardInterrupt

    monkeypatch.setattr(Admin, "migrate", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cli(offline_queuety, *words, expect=2 if "--wrong" in words else 130)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
