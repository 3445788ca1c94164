from functools import cache

import pytest

from queuety_celery import PermanentError
from queuety_celery.store.tables import schema
from tests.support.workbench import Workbench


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
def broken():
    """The names of the handlers that fail."""
    return set()


@pytest.fixture
def sync(bench, broken):
    def step(name):
        def fail_if_broken(state):
            if name in broken:
                raise PermanentError(name)

        return bench.handler(name, does=fail_if_broken)

    return bench.flow(step("pull")).compensate_with(step("undo")).wait_for_signal("go").then(step("push"))
