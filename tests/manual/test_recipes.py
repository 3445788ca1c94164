"""Each recipe runs as it is printed, with only the addresses of the two servers changed."""

import doctest
import re
import runpy
import shlex
import sys
from textwrap import dedent
from types import SimpleNamespace

import pytest
from celery import current_app

from queuety_celery.testing import WorkflowKit
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

DATABASE_URL, BROKER_URL = "mysql+pymysql://queuety:queuety@127.0.0.1/queuety", "redis://127.0.0.1/0"
RECIPES = ["webhook", "erasing"]
BLOCK = re.compile(r"^\.\. code-block:: (\w+)\n\n((?:    .*\n|\n)+)", re.MULTILINE)


def blocks(recipe, database_url, broker_url):
    page = (PROJECT_ROOT / "docs" / "recipes.rst").read_text(encoding="utf-8")
    text = re.split(r"^-{4,}$", page, flags=re.MULTILINE)[1 + RECIPES.index(recipe)]
    assert DATABASE_URL in text
    assert BROKER_URL in text
    text = text.replace(DATABASE_URL, database_url).replace(BROKER_URL, broker_url)
    return [(language, dedent(code)) for language, code in BLOCK.findall(text)]


def file_name(code):
    return re.match(r"# (\w+\.py)\n", code)[1]


class Reader:
    """Follows a recipe from top to bottom. Shell sessions that follow each other share one process."""

    def __init__(self, site):
        self.site, self.worker = site, None

    def follow(self, found):
        session = ""
        for language, code in found:
            if language == "pycon":
                session += code
                continue
            self.type_in(session)
            session = ""
            if language == "python":
                (self.site.directory / file_name(code)).write_text(code)
            else:
                for line in code.strip().splitlines():
                    self.command(shlex.split(line.removeprefix("$ ")))
        self.type_in(session)

    def type_in(self, session):
        if session:
            (self.site.directory / "session.txt").write_text(session)
            self.run("doctest", "session.txt")

    def run(self, *words):
        result = self.site.run(sys.executable, "-B", "-m", *words)
        assert result.returncode == 0, result.stdout

    def command(self, words):
        # The site would fork its own app for a plain `python -m celery`.
        process = [sys.executable, "-B", "-m", *words]
        if "worker" in words:
            if self.worker:
                self.worker.stop()
            self.worker = self.site.start("worker", process)
            self.worker.wait_until(lambda: " ready." in self.worker.log())
        else:
            self.run(*words)


@pytest.fixture
def reader(lab):
    return Reader(lab.site("mariadb", migrate=False))


def on_servers(recipe, reader):
    return blocks(recipe, reader.site.database_url, reader.site.broker_url)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "completed"), [("webhook", 2), ("erasing", 1)])
def test_a_recipe_runs_on_a_real_worker(reader, recipe, completed):
    reader.follow(on_servers(recipe, reader))

    wait_for(lambda: len(reader.site.queuety.list_workflows(status="completed", limit=200)) == completed)


@pytest.fixture(autouse=True)
def keep_the_current_app():
    current = current_app._get_current_object()
    yield
    current.set_current()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a recipe's module, and returns it with the recipe's shell sessions."""

    def load(recipe):
        found = blocks(recipe, f"sqlite:///{tmp_path / 'unused.db'}", "memory://")
        [code] = [code for language, code in found if language == "python"]
        path = tmp_path / file_name(code)
        path.write_text(code)
        module = SimpleNamespace(**runpy.run_path(str(path), run_name=path.stem))
        monkeypatch.setitem(sys.modules, path.stem, module)
        return module, "".join(code for language, code in found if language == "pycon")

    monkeypatch.setenv("WEBHOOK_SECRET", "")  # restored afterwards, since a recipe sets it
    return load


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_runs_in_the_kit(load, recipe):
    module, session = load(recipe)
    report = []

    with WorkflowKit(module.queuety):
        example = doctest.DocTestParser().get_doctest(session, {}, recipe, None, 0)
        result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)

    assert result.attempted
    assert not result.failed, "".join(report)


def test_erasing_goes_past_the_first_page(load):
    accounts, _ = load("erasing")

    with WorkflowKit(accounts.queuety) as kit:
        accounts.welcome.dispatch_many([{"customer": 7, "name": "Ada"}] * 55)
        sleeping = accounts.renewal.dispatch({"customer": 7, "name": "Ada"})
        kit.drain()

        assert [run.workflow_id for run in accounts.erase(7)] == [sleeping]
        assert len(accounts.queuety.list_workflows()) == 1


def test_the_readmes_saga_charges_when_approved_and_releases_when_not(capsys):
    text = (PROJECT_ROOT / "README.rst").read_text(encoding="utf-8")
    *_, code = [dedent(code) for language, code in BLOCK.findall(text) if language == "python"]
    exec(code, shop := {"__name__": "shop"})
    queuety = shop["queuety"]

    with WorkflowKit(queuety) as kit:
        approved, ignored = (shop["checkout"].dispatch({"order": n, "customer": 7}) for n in (1, 2))
        queuety.approve_workflow(approved)

        assert kit.finish(approved).state["payment"]
        assert kit.finish(ignored).compensation == "completed"
        assert len(queuety.list_workflows(where={"customer": 7})) == 2
    assert capsys.readouterr().out == "releasing R-2\n"
