"""The example shop with a real worker, on both servers and both of Django's MySQL drivers."""

import itertools
import json
import signal
from contextlib import suppress
from decimal import Decimal

import pytest
import sqlalchemy
from django.db.transaction import TransactionManagementError

from queuety_celery import InvalidTransition, QueuetyError, SetupError, WorkflowNotFound
from tests.support.django_shop import Shop
from tests.support.lab import Lab

SETUPS = list(itertools.product(["mariadb", "mysql"], ["pymysql", "mysqlclient"]))


@pytest.fixture(scope="module", params=SETUPS, ids="-".join)
def shop(session_lab, request):
    server, driver = request.param
    with Lab(parent=session_lab) as lab, Shop(lab.site(server, migrate=False), driver) as shop:
        shop.call("manage", "migrate")
        shop.start_worker()
        yield shop


@pytest.fixture
def item(request):
    return request.node.originalname


def row_counts(site):
    tables = set(sqlalchemy.inspect(site.engine).get_table_names()) - {
        "queuety_relays",
        "queuety_workers",
        "queuety_catalog",
    }
    return {table: site.count_rows(table) for table in tables}


def waiting_order(shop, item):
    run = shop.call("place", item)
    shop.site.wait_for_status(run, status="waiting_for_signal")
    return run


def kill_other_connections(site):
    with site.engine.connect() as db:
        query = (
            "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id != CONNECTION_ID()"
        )
        for (number,) in db.exec_driver_sql(query).all():
            with suppress(sqlalchemy.exc.OperationalError):  # it has closed by itself
                db.exec_driver_sql(f"KILL {number}")


@pytest.mark.slow_on_mysql
def test_the_database_driver_and_settings_come_from_django(shop):
    drivers = {"pymysql": ("pymysql", "mysql+pymysql"), "mysqlclient": ("MySQLdb", "mysql+mysqldb")}

    assert shop.call("setup_in_use") == (*drivers[shop.driver], 15)


def test_a_rollback_leaves_no_trace(shop, item):
    before = row_counts(shop.site)
    run = shop.call("dispatch_and_roll_back", item)

    assert row_counts(shop.site) == before
    with pytest.raises(WorkflowNotFound):
        shop.site.status(run)


def test_an_order_is_placed_paid_and_shipped(shop):
    _, placed = shop.call("request", "post", "/orders/", item="teapot")
    path = f"/orders/{placed['order']}/"
    shop.site.wait_for_status(placed["workflow"], status="waiting_for_signal")
    assert shop.call("request", "post", f"{path}payment/", reference="pay-1")[0] == 202
    shop.site.finish(placed["workflow"])

    assert shop.call("request", "get", path) == (200, {"status": "shipped", "workflow": "completed"})
    shown = json.loads(shop.call("manage", "queuety", "status", placed["workflow"], "--json"))
    assert shown["state"]["payment"] == "pay-1"


def test_nothing_runs_before_the_commit(shop, item):
    assert shop.site.finish(shop.call("dispatch_and_commit_late", item)).state["counts"] == [1]


def test_a_run_completes_when_the_caller_commits_and_dies_at_once(shop, item):
    assert shop.call("commit_and_die", item) == -signal.SIGKILL

    [run] = shop.site.queuety.list_workflows(idempotency_key=item)
    assert shop.site.finish(run.workflow_id).state["counts"] == [1]


def test_rolling_back_an_inner_block_undoes_only_its_run(shop, item):
    before, inner, after = shop.call("roll_back_inner_block", item)

    assert [shop.site.finish(run).state["counts"] for run in (before, after)] == [[2], [2]]
    with pytest.raises(WorkflowNotFound):
        shop.site.status(inner)


def test_a_repeated_key_gives_the_first_run_and_leaves_the_transaction_usable(shop, item):
    [run] = set(shop.call("repeat_a_key", item))

    assert shop.site.finish(run).status == "completed"
    assert shop.call("orders_of", item) == 4


def test_a_key_newer_than_the_callers_snapshot_gives_the_first_run(shop, item):
    first, second = shop.call("repeat_a_key_newer_than_the_snapshot", item)

    assert first == second


def test_outside_atomic_the_run_is_stored_at_once(shop, item):
    assert shop.site.finish(shop.call("order_and_dispatch", item)).state["counts"] == [1]


@pytest.mark.parametrize("alias", ["default", "narrow"])
def test_values_come_back_exactly_whatever_the_connections_character_set(shop, item, alias):
    payload = {
        "item": item,
        "text": "100% 'thé' \\ 🫖",
        "long": "🫖" * 5000,
        "price": Decimal("1.10"),
        "🫖": b"\xff",
    }
    run = shop.site.finish(shop.call("dispatch_on", alias, payload, f"{alias} 🫖"))

    assert run.state == {**payload, "counts": [0]}
    assert run.idempotency_key == f"{alias} 🫖"


def test_a_signal_counts_only_if_its_transaction_commits(shop, item):
    run = waiting_order(shop, item)
    shop.call("pay_twice_and_roll_back_the_first", run)

    assert shop.site.finish(run).state["payment"] == "kept"
    assert [event.kind for event in shop.site.queuety.workflow_timeline(run)].count("signal_received") == 1


def test_a_refused_signal_leaves_the_transaction_usable(shop, item):
    run = shop.site.finish(shop.call("order_and_dispatch", item)).workflow_id
    signals = shop.site.count_rows("queuety_signals")

    assert isinstance(shop.call("go_on_after_a_refused_signal", run, item), InvalidTransition)
    assert shop.call("orders_of", item) == 2
    assert shop.site.count_rows("queuety_signals") == signals


def test_a_broken_transaction_is_refused_as_the_orm_refuses_it(shop, item):
    with pytest.raises(TransactionManagementError):
        shop.call("dispatch_in_a_broken_transaction", item)


def test_a_deadlock_is_djangos_own_error_and_its_loser_commits_nothing(shop, item):
    runs = [waiting_order(shop, "deadlocked") for _ in range(2)]

    assert shop.call("signal_in_opposite_orders", runs, item) == [("OperationalError", 1213)]
    assert shop.call("orders_of", item) == 1


def test_a_connection_to_another_database_is_refused(shop, item):
    with pytest.raises(QueuetyError, match="same database"):
        shop.call("dispatch_on", "elsewhere", {}, item)


@pytest.mark.parametrize("handler", ["count", "count_async"])
def test_a_handler_gets_a_live_orm_connection_after_the_last_was_killed(shop, item, handler):
    site = shop.site
    flow = site.queuety.workflow("stale").max_attempts(1).then(handler).wait_for_signal("go").then(handler)
    run = flow.dispatch({"item": item})
    site.wait_for_status(run, status="waiting_for_signal")
    shop.call("close_connections")
    kill_other_connections(site)
    site.queuety.signal(run, "go")

    finished = site.finish(run)
    assert (finished.error, finished.state["counts"]) == (None, [0, 0])


@pytest.mark.slow_on_mysql
def test_outside_atomic_a_replay_whose_commit_goes_unanswered_is_not_repeated(shop):
    error, runs = shop.call("replay_and_lose_the_answer")

    assert ("may or may not be stored" in str(error), runs) == (True, 2)


def test_every_call_joins_the_open_block(shop, item):
    seen, runs = shop.call("do_everything_and_roll_back", item)

    assert seen == ["running", "cancelled", "other", WorkflowNotFound]
    assert [shop.site.status(run).status for run in runs[:5]] == [*["waiting_for_signal"] * 4, "cancelled"]
    assert shop.site.status(runs[2]).state == {"item": item}
    assert not {one.workflow_id for one in shop.site.queuety.list_workflows()} & set(runs[5:])


def test_a_mend_commits_with_its_block_unless_that_reads_a_snapshot(shop, item):
    assert shop.site.finish(shop.call("mend_in_a_block", "default", item)).status == "completed"
    assert "connection=False" in str(shop.call("mend_in_a_block", "snapshot", item))


def test_a_request_that_fails_under_atomic_requests_starts_no_run(shop, item):
    assert shop.call("request_that_fails", item) == 500
    assert shop.site.queuety.find_workflow("requested", item) is None


def test_waiting_for_a_run_that_the_block_has_changed_is_refused(shop, item):
    new, locked, untouched = shop.call("wait_in_a_block", item)

    assert (type(new), type(locked), untouched.status) == (SetupError, SetupError, "completed")


def test_connection_false_and_asyncio_commit_by_themselves(shop, item):
    runs = [*shop.call("dispatch_apart", item), shop.call("dispatch_from_asyncio_and_roll_back", item)]

    assert [shop.site.finish(run).status for run in runs] == ["completed"] * 3
