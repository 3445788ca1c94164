"""``transactional=True`` covers the ORM, on both servers, both of Django's drivers, and SQLite."""

import json

import pytest

from tests.contrib.test_django import SETUPS
from tests.support.django_shop import Shop
from tests.support.lab import Lab
from tests.support.waiting import wait_for

SQLITE = json.dumps({"ENGINE": "django.db.backends.sqlite3"})
ON_MYSQL = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param(one, marks=[ON_MYSQL] * (one == ("mysql", "pymysql"))) for one in SETUPS),
        ("sqlite", "pymysql"),
    ],
    ids="-".join,
)
def shop(session_lab, request):
    server, driver = request.param
    variables = {"SHOP_LEASE": "2", **({"SHOP_DATABASE": SQLITE} if server == "sqlite" else {})}
    with Lab(parent=session_lab) as lab, Shop(lab.site(server, migrate=False), driver, **variables) as shop:
        shop.call("manage", "migrate")
        shop.start_worker("--concurrency=2")
        yield shop


def debit(shop, then, handler="debit"):
    return shop.site.finish(
        shop.site.queuety.workflow("debit").then(handler).dispatch({"item": then, "then": then}), 60
    )


def needs_a_server(shop):
    if shop.site.database_url.startswith("sqlite"):
        pytest.skip("SQLite has one writer, and the project has no second alias for it")


@pytest.mark.parametrize("then", ["fail twice", "die before", "nest", "raise later"])
def test_the_rows_are_written_once_and_on_commit_follows(shop, then):
    run = debit(shop, then)

    assert (run.status, run.state["seen"], shop.call("orders_of", then)) == ("completed", 1, 1)
    assert wait_for(lambda: shop.call("orders_of", f"after {then}")) == 1


def test_a_worker_that_dies_just_after_the_commit_has_committed_the_step_too(shop):
    run = debit(shop, "die after")

    assert (run.status, shop.call("orders_of", "die after")) == ("completed", 1)
    assert "attempt_failed" not in [one.kind for one in shop.site.queuety.workflow_timeline(run.workflow_id)]


def test_a_dispatch_in_the_handler_commits_with_the_step(shop):
    debit(shop, "dispatch")

    (started,) = shop.site.queuety.list_workflows(name="from dispatch")
    assert shop.site.finish(started.workflow_id).state["counts"] == [1]


@pytest.mark.parametrize(
    ("then", "handler", "words"),
    [
        ("swallow", "debit", "marked its transaction for a rollback"),
        ("commit", "debit", "COMMIT is refused"),
        ("close", "debit", "closed Django's connection"),
        ("write elsewhere", "debit", "cannot write to the database 'narrow'"),
        ("thread", "debit", "from another thread"),
        ("plain", "overrun", "StepTimeout"),
        ("nested", "overrun", "StepTimeout"),
        ("async", "debit_async", "from async code"),
    ],
)
def test_what_cannot_be_covered_is_refused_and_writes_nothing(shop, then, handler, words):
    if then == "write elsewhere" or handler == "overrun":
        needs_a_server(shop)

    assert words in debit(shop, then, handler).error
    assert shop.call("orders_of", then) == shop.call("orders_of", f"after {then}") == 0


@pytest.mark.parametrize("swallows", [False, True])
def test_the_loser_of_a_deadlock_runs_again_and_uses_no_attempt(shop, swallows):
    needs_a_server(shop)
    site, names = shop.site, [f"left {swallows}", f"right {swallows}"]
    with site.engine.begin() as db:
        db.exec_driver_sql("INSERT INTO orders_product (name, stock) VALUES (%s, 10), (%s, 10)", tuple(names))
    site.gates.hold("swap")
    flow = site.queuety.workflow("swap").then("swap")
    runs = [flow.dispatch({"products": order, "swallows": swallows}) for order in (names, names[::-1])]
    for run in runs:
        site.effects.wait_for(run, "swap")

    site.gates.release_all()

    assert [site.finish(run).status for run in runs] == ["completed"] * 2
    assert sum(len(site.effects.of(run, "swap")) for run in runs) >= 3
    assert site.count_rows(f"orders_product WHERE name LIKE '% {swallows}' AND stock = 8") == 2


@pytest.mark.parametrize(
    ("server", "driver"), [pytest.param(*one, marks=[ON_MYSQL] * (one != SETUPS[0])) for one in SETUPS]
)
@pytest.mark.parametrize("workflows_follow", [True, False])
@pytest.mark.slow
def test_a_router_may_send_the_models_wherever_the_workflows_are(lab, server, driver, workflows_follow):
    default, routed = (lab.site(server, migrate=False) for _ in range(2))
    variables = {"SHOP_ROUTED_DATABASE": routed.engine.url.database}
    variables |= (
        {"SHOP_QUEUETY_URL": routed.database_url, "BROKER_URL": routed.broker_url} if workflows_follow else {}
    )
    with Shop(default, driver, **variables) as shop:
        shop.call("manage", "migrate", "orders", "--database=routed")
        shop.call("manage", "migrate", "queuety")
        shop.start_worker()
        site = routed if workflows_follow else default

        run = site.finish(
            site.queuety.workflow("debit").then("debit").dispatch({"item": "a", "then": "fail twice"})
        )

    assert routed.count_rows("orders_order WHERE item = 'a'") == workflows_follow
    assert run.status == "completed" if workflows_follow else "'routed'" in run.error
