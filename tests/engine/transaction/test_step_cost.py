"""What a step waits for. The pool's connections are renewed by the clock, so that is left out."""

import pytest
from sqlalchemy import create_engine, text

from queuety_celery import Queuety, step_context
from tests.support.commits import commands_sent
from tests.support.workbench import Workbench

pytestmark = pytest.mark.databases("mariadb", "mysql")
STEPS = 10


def sent_for(bench, flow, payload=None):
    """The statements of one run's tasks, by round trip."""
    flow.dispatch(payload)
    sent = []
    while jobs := bench.released():
        with commands_sent() as of_task:
            bench.work_on(jobs[0])
        sent += [sql for sql in of_task if "queuety_" in sql or sql == "COMMIT"]
    return sent


@pytest.mark.parametrize(("seconds", "round_trips"), [(0, 3 * STEPS), (60, 1 + 2 * STEPS)])
def test_a_step_takes_three_round_trips_and_an_inline_one_two(bench, seconds, round_trips):
    flow, step = (
        bench.queuety.workflow("saga").inline(seconds),
        bench.handler("step", does=lambda _: {"n": 1}),
    )
    for _ in range(STEPS):
        flow = flow.then(step).compensate_with(step)
    sent_for(bench, flow)  # which reads the definition

    assert len(sent_for(bench, flow)) == round_trips


@pytest.mark.databases("mariadb")
def test_a_step_commits_twice_and_an_inline_one_once(lab, database):
    bench = Workbench(lab.site(lab.server(database)))  # so that the server's counter counts nothing else
    flow = bench.flow(*[bench.handler("step")] * STEPS)
    with bench.site.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        # A locking read counts among trx_rw_commits, although it has nothing to flush.
        metric = "'trx_commits_insert_update'"
        db.execute(text(f"SET GLOBAL innodb_monitor_enable = {metric}"))
        db.execute(text("SET GLOBAL innodb_stats_auto_recalc = OFF"))

        def commits(flow):
            count = text(f"SELECT count FROM information_schema.innodb_metrics WHERE name = {metric}")
            flow.dispatch()
            before = db.scalar(count)
            bench.drain()
            return db.scalar(count) - before

        assert (commits(flow), commits(flow.inline(60))) == (2 * STEPS, 1 + STEPS)


def test_a_value_that_has_not_changed_is_read_once_and_never_written_again(bench):
    flow = bench.flow(*[bench.handler("step", does=lambda state: {**state, "n": len(bench.calls)})] * STEPS)
    sent_for(bench, flow)
    payload = {key: key * 10_000 for key in "abcde"}
    touching = [sql for sql in sent_for(bench, flow, payload) if "queuety_blobs" in sql]

    assert [sql.count("SELECT") for sql in touching] == [1]
    assert bench.calls[-1].state == {**payload, "n": 2 * STEPS - 1}


def test_a_handler_that_alters_a_long_value_alters_only_its_copy(bench):
    step = bench.handler("step", does=lambda state: state["lines"].clear() or {"left": len(state["lines"])})
    sent_for(bench, bench.flow(step, bench.handler("look")), {"lines": list(range(1000))})
    assert len(bench.calls[-1].state["lines"]) == 1000


def test_an_engine_that_takes_one_statement_at_a_time_works_too(bench):
    site = bench.site
    site.app._queuety = None
    site.queuety = Queuety(site.app, create_engine(site.database_url))
    bench = Workbench(site)
    sent = sent_for(bench, bench.flow(bench.handler("step"), "step").inline(60))

    assert (len(bench.calls), [sql for sql in sent if ";" in sql]) == (2, [])


def test_a_checkpoint_takes_one_round_trip(bench):
    def save(state):
        for number in range(STEPS):
            step_context().save(number)

    flow = bench.flow(bench.handler("step", does=save))
    sent_for(bench, flow)

    assert len(sent_for(bench, flow)) == 3 + STEPS
