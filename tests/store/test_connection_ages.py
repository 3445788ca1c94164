"""When the pool replaces a connection that still works."""

from types import SimpleNamespace

import pytest

from queuety_celery.store.db import pools

pytestmark = pytest.mark.databases("mariadb", "mysql")


@pytest.fixture
def connections_used(bench, monkeypatch):
    """How many serve one query after each of these pauses, given in halves of the server's time-out."""
    database, clock = bench.engine.database, SimpleNamespace(now=0)
    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: clock.now))
    database.close()
    half = database.pools._longest_idle

    def count(pauses, lifetime=0):
        database.keep_connections_for(lifetime * half)
        used = set()
        for pause in pauses:
            clock.now += pause * half
            used.add(database.run(lambda db: db.exec_driver_sql("SELECT CONNECTION_ID()").scalar()))
        return len(used)

    return count


def test_a_connection_in_steady_use_is_renewed_so_that_it_follows_the_primary(connections_used):
    assert connections_used([0.4] * 9) == 3


def test_a_relay_among_many_keeps_its_connection_longer_but_not_for_ever(connections_used):
    assert connections_used([0.4] * 9, lifetime=3) == 2


def test_an_idle_connection_is_replaced_before_the_server_drops_it(connections_used):
    assert connections_used([1.1] * 3, lifetime=100) == 3
