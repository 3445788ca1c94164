import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from queuety_celery import AsyncQueuety, Queuety, WorkflowBuilder
from tests.support.site import PROJECT_ROOT

PROGRAM = Path(__file__).with_name("program.py")
MISSPELT = {
    'backoff="linear"': 'backoff="lineer"',
    'priority="high"': 'priority="hi"',
    "max_attempts=3": "max_atempts=3",
    "timeout=5))": "time_out=5))",
    'mode="all_settled"': 'mode="settled"',
    'mode="any"': 'mode="some"',
    'when_full="wait"': 'when_full="queue"',
    'with_priority("urgent")': 'with_priority("top")',
    '.then(charge, "charge")': '.then(each_item, "charge")',
    '.for_each("items", each_item,': '.for_each("items", charge,',
    ".compensate_with(other, partial": ".compensate_with(each_item, partial",
    'status="failed"': 'status="failure"',
    'status="completed"': 'status="done"',
    'compensation="running"': 'compensation="busy"',
    '"paid", connection=session': '"paid", conection=session',
}


def public(kind):
    return {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}


def test_the_program_uses_every_method_and_aio_has_every_call():
    used = set(re.findall(r"\.(\w+)", PROGRAM.read_text()))
    defining = {
        "handler",
        "middleware",
        "task_step",
        "workflow",
        "register_workflow",
        "durable",
        "durable_result",
        "check",
        "schedule",
    }

    assert (public(Queuety) | public(WorkflowBuilder)) - used == set()
    assert public(Queuety) - public(AsyncQueuety) == defining


def test_it_passes_strict_mypy_and_each_misspelt_option_fails(tmp_path):
    pytest.importorskip("mypy")
    text = PROGRAM.read_text()
    for number, (right, wrong) in enumerate(MISSPELT.items()):
        assert text.count(right) == 1
        (tmp_path / f"wrong{number}.py").write_text(text.replace(right, wrong))
    command = [sys.executable, "-m", "mypy", "--strict", PROGRAM, *tmp_path.glob("*.py")]
    found = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False).stdout

    failing = set(re.findall(r"(\w+)\.py:\d+: error", found))
    assert failing == {f"wrong{number}" for number in range(len(MISSPELT))}, found
