"""Runs the manual's examples as they are printed. A new page counts as a guide until it is listed here."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from copy import copy
from types import ModuleType
from typing import NamedTuple

import pytest

from queuety_celery import Queuety
from queuety_celery.handlers.registry import SHARED
from queuety_celery.testing import WorkflowKit
from tests.support.checking import false_alarms
from tests.support.site import PROJECT_ROOT

DOCS = PROJECT_ROOT / "docs"
PAGES = sorted(path.relative_to(DOCS).with_suffix("").as_posix() for path in DOCS.rglob("*.rst"))
# These need not open with an example. Any Python that they have is run all the same.
NOT_GUIDES = {
    "api",
    "changelog",
    "cli",
    "guarantees",
    "index",
    "performance",
    "quickstart",
    "runbook",
    "upgrading",
}
# Their examples need a web server, a worker or a project of their own.
NOT_RUN_IN_PROCESS = {"dashboard", "django", "monitoring", "recipes"}

BLOCK = re.compile(r"^( *)\.\. code-block:: (python|pycon)\n(?:\1 +:.*\n)*((?:\n|\1 +.*\n)+)", re.MULTILINE)
SUBHEADING = re.compile(r"^-{4,}$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    line: int
    code: str


def text_of(page):
    return (DOCS / f"{page}.rst").read_text(encoding="utf-8")


def blocks_of(page):
    text = text_of(page)
    return [
        Block(found[2], text.count("\n", 0, found.start(3)), textwrap.dedent(found[3]))
        for found in BLOCK.finditer(text)
    ]


@pytest.fixture
def run_block(monkeypatch, tmp_path):
    """Every ``Queuety`` that an example makes gets a test kit, and ``shop`` is the quickstart's module."""
    monkeypatch.chdir(tmp_path)
    # An example must never reach a server that happens to listen on the developer's machine.
    addresses = {
        r"mysql\+pymysql://[^\"]+": f"sqlite:///{tmp_path / 'shop.db'}",
        r"redis://[^\"]+": "memory://",
    }

    def run(page, block, namespace):
        code, path = block.code, str(DOCS / f"{page}.rst")
        for printed, private in addresses.items():
            code = re.sub(printed, private, code)
        if block.language == "python":
            exec(compile("\n" * block.line + code, path, "exec"), namespace)
        else:
            session = doctest.DocTestParser().get_doctest(code, {}, page, path, block.line)
            session.globs, report = namespace, []
            result = doctest.DocTestRunner(verbose=False).run(session, out=report.append, clear_globs=False)
            assert result.attempted
            assert not result.failed, "".join(report)

    with ExitStack() as stack:
        plain_init = Queuety.__init__

        def init_with_kit(self, *arguments, **options):
            plain_init(self, *arguments, **options)
            stack.enter_context(WorkflowKit(self))

        monkeypatch.setattr(Queuety, "__init__", init_with_kit)
        # Celery makes each new app the current one, and gives it every task that was defined before.
        monkeypatch.setattr("celery._state._tls.current_app", None)
        monkeypatch.setattr(
            "celery._state._on_app_finalizers", set(sys.modules["celery._state"]._on_app_finalizers)
        )
        for name, value in vars(SHARED).items():
            monkeypatch.setattr(SHARED, name, copy(value))
        shop = ModuleType("shop")
        shop.print = lambda *text: None  # its handlers print to the worker's log, not to the reader's shell
        monkeypatch.setitem(sys.modules, "shop", shop)
        run("quickstart", blocks_of("quickstart")[0], vars(shop))
        yield run


@pytest.mark.parametrize("page", [page for page in PAGES if page not in NOT_GUIDES | NOT_RUN_IN_PROCESS])
def test_a_guide_opens_with_an_example(page):
    first = BLOCK.search(text_of(page))

    assert first, f"Give {page}.rst an example, or add it to NOT_GUIDES."
    assert len(SUBHEADING.findall(text_of(page)[: first.start()])) <= 1, "It must be in the first section."


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page) and page not in NOT_RUN_IN_PROCESS]
)
def test_the_examples_of_a_page_run_in_order(page, run_block, queuety_kit, monkeypatch, tmp_path):
    example = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", example)
    # For the quickstart's script, which runs the file that it is given.
    (tmp_path / "example.py").write_text(blocks_of("state")[0].code, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["try_example.py", "example.py"])

    for block in blocks_of(page):
        run_block(page, block, vars(example))

    for name, test in list(vars(example).items()):
        if name.startswith("test_"):
            test(queuety_kit)
    assert false_alarms(vars(example)) == []


def test_a_wrong_example_fails(run_block):
    with pytest.raises(NameError, match="checkout"):
        run_block("state", Block("python", 0, "checkout.dispatch()"), {})
    with pytest.raises(AssertionError, match="Expected"):
        run_block("state", Block("pycon", 0, ">>> 1 + 1\n3\n"), {})


def test_the_files_of_the_django_guide_pass_its_own_test(tmp_path):
    project = shutil.copytree(PROJECT_ROOT / "examples" / "django_shop", tmp_path / "project")
    for block in blocks_of("django"):
        (project / re.match(r"\s*# (\S+\.py)\n", block.code)[1]).write_text(block.code, encoding="utf-8")

    result = subprocess.run(
        [sys.executable, "manage.py", "test"],
        cwd=project,
        env={**os.environ, "PYTHONPATH": str(PROJECT_ROOT), "BROKER_URL": "memory://"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )

    assert result.returncode == 0, result.stderr
    assert "Ran 1 test" in result.stderr
