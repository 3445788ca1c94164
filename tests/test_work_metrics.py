"""The metrics of handlers that hang or are missing, and of limits."""

import secrets

import pytest

from queuety_celery import Limit
from queuety_celery.store.queries import jobs
from queuety_celery.store.tables import schema
from queuety_celery.values.clock import SECOND
from tests.support.scraping import Scraper
from tests.support.waiting import wait_for

pytestmark = pytest.mark.all_databases

RUNNING_FOR, RUNNING_IN = "queuety_longest_attempt_seconds", "queuety_longest_attempt_run_id"
MISSING, WAITED = "queuety_missing_handler_jobs", "queuety_limit_longest_wait_seconds"


def claim(bench, run, token, seconds=600):
    assert bench.engine.database.run(lambda db: jobs.claim(db, run, "1", token, seconds * SECOND, "w", "t"))


def test_a_handler_ages_until_it_returns(bench):
    scrape = Scraper(bench.queuety)

    def hang(state):
        assert scrape(RUNNING_FOR, "hang") == 0
        wait_for(lambda: scrape(RUNNING_FOR, "hang") > 0.3)
        return {"seen": scrape(RUNNING_IN, "hang")}

    run = bench.flow(bench.handler("hang", does=hang, max_attempts=1)).dispatch()
    assert scrape.of(RUNNING_FOR) == {}
    bench.drain()

    assert bench.status(run).state == {"seen": run}
    assert scrape.of(RUNNING_FOR) == scrape.of(RUNNING_IN) == {}


@pytest.mark.slow_on_mysql
def test_the_oldest_attempt_counts_and_a_new_or_lost_one_does_not(bench):
    scrape, flow = Scraper(bench.queuety), bench.flow(bench.handler("slow"))
    lost, younger, older = (flow.dispatch() for _ in range(3))
    claim(bench, lost, 1, seconds=0)
    claim(bench, older, 2)
    assert scrape.of(RUNNING_IN) == {"slow": older}
    claim(bench, younger, 3)
    assert scrape.of(RUNNING_IN) == {"slow": older}

    bench.engine.database.run(lambda db: jobs.unclaim(db, older, "1", 2))
    claim(bench, older, 4)
    assert scrape.of(RUNNING_IN) == {"slow": younger}

    for damage in (b"x\x00", b"\xff", b"[]", b'{"handler": 1}'):
        with bench.site.engine.begin() as db:
            db.exec_driver_sql(
                f"UPDATE {schema.jobs.name} SET details = X'{damage.hex()}' WHERE run_id = {younger}"
            )
        assert scrape.of(RUNNING_IN) == {"slow": older}
    with bench.site.engine.begin() as db:
        db.execute(schema.jobs.delete())


@pytest.mark.slow
def test_jobs_count_as_missing_their_handler_until_it_is_deployed(bench):
    scrape, flow = Scraper(bench.queuety), bench.queuety.workflow("early")
    runs = [flow.then("charge").dispatch() for _ in range(3)]
    # A long item has the job's details compressed.
    fan = flow.for_each("items", "pack").dispatch({"items": [secrets.token_hex(8) * 200]})
    sleeper = flow.delay(1).then("later").dispatch()
    assert scrape.of(MISSING) == {}
    for run in (*runs, fan):
        bench.work(run)
    assert scrape.of(MISSING) == {"charge": 3, "pack": 1}

    bench.queuety.pause_workflow(runs[0])
    bench.queuety.cancel_workflow(fan)
    bench.queuety.cancel_workflow(sleeper)
    bench.drain(fan)
    assert scrape.of(MISSING) == {"charge": 2}

    bench.handler("charge")
    wait_for(lambda: bench.drain() or len(bench.calls) == 2)
    assert scrape.of(MISSING) == {}


def test_a_wait_is_put_down_to_the_limit_that_is_full(bench):
    scrape = Scraper(bench.queuety)
    flow = bench.flow(bench.handler("pay", Limit("bank", concurrency=1), Limit("wide", concurrency=9)))
    flow.dispatch()
    assert scrape.of(WAITED) == {"bank": 0, "wide": 0}

    flow.dispatch()
    wait_for(lambda: scrape(WAITED, "bank") > 0.3)
    flow.dispatch()
    assert 0.3 < scrape(WAITED, "bank") < 600
    assert scrape(WAITED, "wide") == 0
    assert (scrape("queuety_limit_running", "bank"), scrape("queuety_limit_waiting", "bank")) == (1, 2)

    bench.drain()
    assert scrape.of(WAITED) == {"bank": 0, "wide": 0}
