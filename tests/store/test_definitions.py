"""A definition is stored once, and purged with the last run that uses it."""

import pytest

pytestmark = pytest.mark.all_databases
on_servers = pytest.mark.databases("mariadb", "mysql")


def stored(bench):
    return bench.site.count_rows("queuety_definitions")


@pytest.mark.slow_on_mysql
def test_runs_and_legs_share_their_definitions_until_the_last_is_purged(bench):
    leg = bench.flow(bench.handler("step"))
    flow = bench.flow().wait_for_signal("go").for_each("items", leg)
    first, second = (flow.dispatch({"items": [1, 2, 3]}) for _ in range(2))
    bench.go(first)
    assert stored(bench) == 2

    assert (bench.queuety.purge(0), stored(bench)) == (4, 1)
    bench.go(second)
    assert bench.status(second).status == "completed"
    assert (bench.queuety.purge(0), stored(bench)) == (4, 0)


def test_callers_transactions_share_a_definition(bench):
    flow = bench.flow(bench.handler("step"))
    for _ in range(2):
        with bench.site.engine.begin() as db:
            flow.dispatch(connection=db)
            flow.dispatch(connection=db)

    assert stored(bench) == 1


@on_servers
def test_nobody_waits_for_the_caller_who_is_the_first_to_use_a_definition(bench):
    flow = bench.flow(bench.handler("step"))
    with bench.site.engine.connect() as slow, bench.site.engine.connect() as other:
        flow.dispatch(connection=slow)
        runs = [flow.dispatch(connection=other), flow.dispatch()]
        other.commit()
        slow.rollback()
    bench.engine.context.definitions.clear()
    bench.drain()

    assert [bench.status(run).status for run in runs] == ["completed"] * 2


@on_servers
@pytest.mark.parametrize("purged", ["before the dispatch", "before the commit"])
def test_a_purge_never_takes_the_definition_of_a_callers_run(bench, purged):
    flow = bench.flow(bench.handler("step"))
    flow.dispatch()
    bench.drain()
    with bench.site.engine.begin() as db:
        db.exec_driver_sql("SELECT COUNT(*) FROM queuety_definitions")  # its snapshot has the definition
        count = bench.queuety.purge(0) if purged == "before the dispatch" else None
        run = flow.dispatch(connection=db)
        assert (count or bench.queuety.purge(0)) == 1
    bench.engine.context.definitions.clear()
    bench.drain()

    assert (bench.status(run).status, stored(bench)) == ("completed", 1)
