"""Rates, on the test kit's clock."""

import pytest

from queuety_celery import DatabaseUnavailable, Limit
from queuety_celery.maintenance import limits as limit_upkeep
from queuety_celery.store.queries import allowances
from queuety_celery.store.tables import schema


@pytest.fixture
def starts():
    return []


def metered(desk, starts, does=lambda: None, **options):
    def call(state, *branch):
        starts.append(desk.now.timestamp())
        does()

    desk.queuety.handler(name="call", limits=[Limit("api", **options)], backoff=[0])(call)
    return desk.queuety.workflow("calls")


def gaps(starts, apart):
    return [later - earlier for earlier, later in zip(starts, starts[apart:], strict=False)]


def test_no_window_has_more_claims_than_the_rate_and_none_is_wasted(desk, starts):
    flow = metered(desk, starts, rate="3/m").for_each("items", "call")

    assert desk.run(flow, {"items": list(range(10))}).status == "completed"

    assert len(starts) == 10
    assert all(59.9 < gap < 70 for gap in gaps(starts, 3))


def test_jobs_that_lay_in_the_queue_count_from_their_claim(desk, starts):
    flow = metered(desk, starts, rate="2/m").then("call")
    runs = [flow.dispatch() for _ in range(4)]

    desk._skipped += 3600 * 10**6  # no worker ran
    desk.drain()

    assert len(starts) == 2
    assert "“api” allows 2/m, and has 2 waiting" in desk.queuety.explain_workflow(runs[3]).message
    desk.skip(55)
    assert len(starts) == 2
    desk.skip(10)
    assert len(starts) == 4


@pytest.mark.parametrize("error", [ValueError("declined"), DatabaseUnavailable("gone")])
def test_every_call_counts_also_one_that_uses_no_attempt(desk, starts, error):
    def fail_twice():
        if len(starts) < 3:
            raise error

    assert desk.run(metered(desk, starts, fail_twice, rate="1/h").then("call")).status == "completed"

    assert [round(gap / 3600) for gap in gaps(starts, 1)] == [1, 1]


def test_a_job_that_never_ran_gives_its_claim_back(desk, starts):
    flow = metered(desk, starts, rate="1/h").then("call")
    cancelled, run = flow.dispatch(), flow.dispatch()

    desk.queuety.cancel_workflow(cancelled)
    desk.drain()

    assert desk.status(run).status == "completed"


def test_a_fraction_is_one_claim_in_a_longer_period(desk, starts):
    desk.run(metered(desk, starts, rate="0.5/m").then("call").then("call"))

    assert round(gaps(starts, 1)[0] / 60) == 2


def test_a_keys_rows_go_once_its_period_is_over(desk, starts):
    desk.run(metered(desk, starts, rate="5/m", per="user").then("call"), {"user": 1})
    desk.skip(minutes=2)
    limit_upkeep.release_due(desk.queuety._engine, desk._now())

    for table in (schema.allowances, schema.claims):
        assert desk._database.run(lambda db, table=table: db.execute(table.select()).all()) == []


def test_calling_one_handler_in_a_test_needs_no_slot_and_no_key(desk, starts):
    metered(desk, starts, rate="1/h", per="user")

    desk.call("call")
    desk.call("call")

    assert len(starts) == 2


@pytest.mark.all_databases
def test_claims_expire_a_few_at_a_time(bench):
    count = allowances.MOST_CLAIMS_DROPPED + 1
    step = bench.handler("call", Limit("hourly", rate="5000/h"))
    bench.queuety.workflow("calls").for_each("items", step).dispatch({"items": [0] * count})
    with bench.site.engine.begin() as db:
        db.execute(schema.claims.update().values(claimed_at=1))
        db.execute(schema.allowances.update().values(check_at=1))

    left = [bench.relay() or len(bench.rows(schema.claims.select())) for _ in range(2)]

    assert left == [1, 0]
