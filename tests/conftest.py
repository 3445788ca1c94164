import os
from functools import cache

import pytest
from celery import Celery

from queuety_celery import Queuety
from queuety_celery.store.tables import schema
from tests.support.desk import Desk
from tests.support.lab import DATABASES, Lab
from tests.support.programs import MissingServer
from tests.support.registration import register_all
from tests.support.site import Site
from tests.support.workbench import Workbench

DEFAULT_DATABASE = "mariadb"
LOG_TAIL_BYTES = 12_000
LOG_STARTS = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def session_lab():
    with pytest.MonkeyPatch.context() as patch, Lab() as lab:
        # These outrank an app's own settings, and would point the tests at someone's real broker.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            patch.delenv(name)
        # The tests start hundreds of interpreters, and each would compile the project again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        # PyMySQL parses the whole CA bundle for every connection, even one that verifies nothing.
        patch.setenv("SSL_CERT_FILE", os.devnull)
        # Celery reads this as it is imported, which is before a forked worker gets its site's environment.
        patch.setenv("C_FORCE_ROOT", "1")
        patch.setattr(Site, "fork_celery", True)
        yield lab


@pytest.fixture(scope="session")
def shared_site(session_lab):
    @cache
    def site_on(database):
        # A dozen of these idle through most of a run, so eager polling would take CPU from the tests.
        site = session_lab.site(database, settings={"queuety_poll_seconds": 0.25})
        site.start_worker("--concurrency=4", "--task-events")
        return site

    return site_on


@pytest.fixture
def site(shared_site, database, request):
    """A site whose worker serves test after test: never kill it, and expect other runs in it."""
    site = shared_site(database)
    request.node.stash[LOG_STARTS] = {p.log_path: p.log_path.stat().st_size for p in site.processes}
    yield site
    site.faults.mend()
    site.gates.release_all()


@pytest.fixture
def lab(session_lab):
    """Makes sites and servers that last for one test."""
    with Lab(parent=session_lab) as lab:
        yield lab


@pytest.fixture
def private_site(lab, database):
    """A migrated, empty site with no worker yet."""
    return lab.site(database)


@pytest.fixture(scope="session")
def migrated_url(session_lab):
    """Migrating takes longer than most of these tests, so they share a database and empty it."""
    return cache(lambda database: session_lab.site(database).database_url)


@pytest.fixture
def bench(lab, database, migrated_url):
    bench = Workbench(lab.site(url=migrated_url(database), migrate=False))
    with bench.site.engine.begin() as db:
        for table in set(schema.metadata.tables.values()) - {schema.identity}:
            db.execute(table.delete())
    yield bench
    assert bench.leaks() == []


@pytest.fixture
def desk():
    with Desk() as desk:
        yield desk


@pytest.fixture
def offline_queuety():
    """Has every test handler, and no server behind it."""
    app = Celery("offline", broker="memory://", set_as_current=False)
    queuety = Queuety(app)
    register_all(app, queuety)
    return queuety


def pytest_addoption(parser):
    parser.addoption(
        "--all-databases",
        action="store_true",
        help=f"run the tests that name no database on all three, not on {DEFAULT_DATABASE} alone",
    )


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        metafunc.parametrize("database", databases_of(metafunc.definition))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_mysql") and item.callspec.params.get("database") == "mysql":
            item.add_marker("slow")


def databases_of(test):
    # A test's own marker comes before its file's.
    for marker in test.iter_markers():
        if marker.name == "databases":
            return marker.args
        if marker.name == "all_databases":
            return DATABASES
    return DATABASES if test.config.getoption("all_databases") else [DEFAULT_DATABASE]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingServer) and not os.environ.get("CI"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))
    if report.failed:
        report.sections.extend(process_logs(item))
    return report


def process_logs(item):
    starts = dict(item.stash.get(LOG_STARTS, {}))
    if lab := (getattr(item, "funcargs", None) or {}).get("lab"):
        starts.update(dict.fromkeys(lab.log_paths(), 0))
    for path, start in starts.items():
        if path.exists():
            yield path.name, path.read_bytes()[start:][-LOG_TAIL_BYTES:].decode(errors="replace")
