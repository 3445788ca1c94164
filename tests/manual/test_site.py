"""The manual builds with no warning, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

import queuety_celery
from queuety_celery.testing import WorkflowKit
from tests.support.site import PROJECT_ROOT

CLASSES = [
    *(found for name in queuety_celery.__all__ if isinstance(found := getattr(queuety_celery, name), type)),
    WorkflowKit,
]


def build(source, target):
    command = [sys.executable, "-m", "sphinx", "-W", "-q", "--no-color", source, target]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_no_dead_link(tmp_path):
    result = build(PROJECT_ROOT / "docs", tmp_path)

    assert result.returncode == 0, result.stderr
    api = (tmp_path / "api.html").read_text(encoding="utf-8")
    assert [name for name in queuety_celery.__all__ if name not in api] == []
    assert 'id="queuety_celery.Queuety.skip_step"' in api
    linked = {
        (page.parent, url.path)
        for page in tmp_path.rglob("*.html")
        for url in map(urlsplit, re.findall(r'<a [^>]*href="([^"]+)"', page.read_text(encoding="utf-8")))
        if url.path and not url.scheme
    }
    assert (tmp_path, "source/examples/subscription.py.html") in linked
    assert [(folder, path) for folder, path in linked if not (folder / path).is_file()] == []


def test_a_broken_link_fails_the_build(tmp_path):
    docs = tmp_path / "docs"
    docs.mkdir()
    shutil.copy(PROJECT_ROOT / "docs" / "conf.py", docs)
    (tmp_path / "there.py").touch()
    broken = ["gone.rst", "index.rst#gone", "../gone.py"]
    links = "\n".join(f"`link <{url}>`__" for url in ["index.rst#title", "../there.py", *broken])
    (docs / "index.rst").write_text(f"Title\n=====\n\n{links}\n")

    result = build(docs, tmp_path / "site")

    assert result.returncode != 0
    assert re.findall(r"broken link: (\S+)", result.stderr) == broken


@pytest.mark.parametrize("public", CLASSES, ids=lambda public: public.__name__)
def test_public_classes_and_methods_have_docstrings(public):
    # The reference leaves out a method that has none.
    members = {
        name: member
        for base in reversed(public.__mro__)
        if base.__module__.startswith("queuety_celery")
        for name, member in vars(base).items()
        if not name.startswith("_") and (callable(member) or isinstance(member, property))
    }

    assert public.__doc__
    assert [name for name, member in members.items() if not member.__doc__] == []


def test_the_readmes_links_lead_to_files():
    links = re.findall(r"<([^<>\s]+)>`_", (PROJECT_ROOT / "README.rst").read_text(encoding="utf-8"))

    assert links
    assert [link for link in links if not (PROJECT_ROOT / urlsplit(link).path).is_file()] == []
