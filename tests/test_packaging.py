import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.site import PROJECT_ROOT

SHOP = """
from celery import Celery
import queuety_celery

app = Celery("shop", broker="memory://")
queuety = queuety_celery.Queuety(app, "sqlite:///shop.db")
print(queuety_celery.__file__)
"""
VISIT = """
from queuety_celery.dashboard import create_app
from shop import queuety

get = create_app(queuety).test_client().get
print([get(url).status_code for url in ("/", "/static/dashboard.css", "/runs/1")])
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_wheel_installs_and_migrates_outside_the_checkout(tmp_path):
    # Building from a copy keeps build products out of the checkout, and stale ones out of the wheel.
    source, installed, shop = tmp_path / "source", tmp_path / "installed", tmp_path / "shop"
    shutil.copytree(PROJECT_ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", installed, wheel)
    shop.mkdir()
    (shop / "shop.py").write_text(SHOP)
    outside = {"cwd": shop, "env": {**os.environ, "PYTHONPATH": str(installed)}}

    for command in (
        [installed / "bin" / "queuety", "-A", "shop", "migrate"],
        [sys.executable, "-m", "celery", "-A", "shop", "queuety", "migrate"],
    ):
        assert str(installed / "queuety_celery" / "__init__.py") in run(*command, **outside)
    with closing(sqlite3.connect(shop / "shop.db")) as database:
        assert database.execute("SELECT COUNT(*) FROM queuety_jobs").fetchone() == (0,)
    assert (installed / "queuety_celery" / "py.typed").exists()
    assert {path.name for path in installed.glob("*") if path.suffix != ".dist-info"} - {"__pycache__"} == {
        "bin",
        "queuety_celery",
        "queuety_celery_plugin.py",
    }
    for pattern in ("*.py", "dashboard/templates/*", "dashboard/static/*"):
        assert files_in(installed, pattern) == files_in(source, pattern) != set()
    assert "[200, 200, 404]" in run(sys.executable, "-c", VISIT, **outside)


def files_in(root, pattern):
    return {path.relative_to(root) for path in (root / "queuety_celery").rglob(pattern)}
