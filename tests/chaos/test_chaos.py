"""A short round of ``make chaos``. How fast it recovers is judged there, not on a busy test machine."""

import pytest

from tests.chaos import faults, soak
from tests.chaos.audit import report
from tests.chaos.cluster import cluster_on
from tests.chaos.storm import storm


@pytest.mark.usefixtures("session_lab")
def test_nothing_is_lost_through_one_fault_of_every_kind():
    with cluster_on("mariadb", "redis") as cluster:
        figures, found = storm(cluster, seed=1, runs=170, faults=len(faults.KINDS), seconds=240)
        assert not found, report(cluster, figures, found)

    assert set(figures["faults by kind"]) == set(faults.KINDS)
    assert figures["faults seen to bite"] == dict.fromkeys(faults.MUST_BITE, 1)
    assert min(figures["commits cut"].values()) > 0
    assert figures["steps undone"] > 0


def test_the_soak_tells_a_leak_from_warming_up():
    def samples(keys):
        return [{**dict.fromkeys(soak.ALLOWED_GROWTH, 0), "Redis keys": count} for count in keys]

    assert list(soak.growth(samples([1, 5, 9, 9, 8, 9, 10, 9, 9, 9]))) == []
    assert list(soak.growth(samples(range(10)))) == [
        "growth: Redis keys rose from 2.0 to 9.0, by more than 2"
    ]
