"""Limits in the command line, the dashboard and the metrics."""

import pytest

from queuety_celery import Limit
from queuety_celery.dashboard import create_app
from tests.support.cli import cli, cli_json, on_screen, rows
from tests.support.dashboards import text_of
from tests.test_metrics import Scraper

NAME = '<b>car"rier</b>'


@pytest.fixture
def runs(bench):
    limit = Limit(NAME, concurrency=1, rate="30/m", fair_by=("shop", "id"))
    flow = bench.flow(bench.handler("ship", limit))
    return [flow.dispatch({"shop": {"id": 1}}) for _ in range(3)]


def test_the_command_line_lists_overrides_and_explains(bench, runs):
    site = bench.site
    (row,) = rows(site, "limits")
    assert list(row.values()) == [NAME, "1", "30/m", "", "shop.id", "1", "2", "code", ""]
    status = on_screen(site, "status", runs[2], columns=200)
    assert f"for the limit {NAME}" in status
    assert "limited.ship: waits for a limit" in status

    assert cli_json(site, "set-limit", NAME, "--concurrency", 0)["concurrency"] == 0
    assert "--clear" in cli(site, "set-limit", NAME, expect=2).output
    assert "such as" in cli(site, "set-limit", NAME, "--rate", "fast", expect=1).output
    assert "override" in on_screen(site, "limits", columns=120)
    assert cli_json(site, "set-limit", NAME, "--clear") == cli_json(site, "limits")[0]
    assert not site.queuety.list_limits()[0].overridden


def test_the_dashboard_shows_limits_and_who_waits(bench, runs):
    client = create_app(bench.queuety).test_client()
    bench.queuety.set_limit(NAME, concurrency=0)

    assert f"{NAME} holds everything overridden 0 30/m shop.id 1 2" in text_of(client.get("/limits"))
    assert f"waits for the limit “{NAME}”" in text_of(client.get(f"/runs/{runs[1]}"))


def test_the_pages_of_a_run_that_has_not_started(bench):
    flow = bench.flow(bench.handler("sync")).with_limit(Limit("one", concurrency=1))
    client = create_app(bench.queuety).test_client()
    _, waiting, debounced = flow.dispatch(), flow.dispatch(), flow.debounce("key", 600).dispatch()

    for run, says in (
        (waiting, "The start of the run waits for the limit"),
        (debounced, "The run is debounced"),
    ):
        assert says in text_of(client.get(f"/runs/{run}"))
        assert says in cli(bench.site, "status", run).output
    assert "limit one" in cli(bench.site, "graph", waiting).output


def test_the_metrics_have_each_limit(bench, runs):
    found = Scraper(bench.queuety).all()

    gauges = ("running", "waiting", "concurrency", "rate_per_second")
    assert [found[f"queuety_limit_{gauge}", NAME] for gauge in gauges] == [1, 2, 1, 0.5]
    assert found["queuety_unfinished_runs", "limit"] == 2
