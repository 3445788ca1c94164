import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import redis
from sqlalchemy import make_url

from tests.support.waiting import wait_for

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"
STORY = [
    "done create_user",
    "done create_bucket",
    "done charge_card",
    "done send_welcome",
    "done create_user",
    "done create_bucket",
    "failed charge_card: PermanentError: the card was declined",
    "undone create_bucket",
    "undone create_user",
]


@contextmanager
def started_demo(folder, *arguments, **urls):
    """The demo works, and keeps its temporary files, in ``folder``."""
    env = {**os.environ, "DATABASE_URL": "", "BROKER_URL": "", "TMPDIR": str(folder), **urls}
    with subprocess.Popen(
        [sys.executable, DEMO, *arguments],
        env=env,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            yield demo
        finally:
            demo.terminate()


def run_demo(folder, *arguments, **urls):
    with started_demo(folder, *arguments, **urls) as demo:
        out, err = demo.communicate(timeout=120)
    return demo.returncode, out, err


def story(out):
    lines = [" ".join(line.split()) for line in out.splitlines()]
    return [line for line in lines if line.startswith(("done", "failed", "undone"))]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_demo_needs_no_server_and_leaves_no_files(tmp_path):
    code, out, err = run_demo(tmp_path)

    assert (code, err) == (0, "")
    assert story(out) == STORY
    assert "status failed, compensation completed" in out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_killed_worker_stops_the_plain_canvas_and_not_the_durable_one(tmp_path):
    code, out, err = run_demo(tmp_path, "durable_canvas")
    plain, durable = out.split("queuety.durable(nightly).delay()")

    assert (code, err) == (0, "")
    assert "No result after" in plain
    assert "Result: 400 rows loaded" in durable
    assert story(durable).count("done extract eu") == 1


@pytest.mark.slow
def test_bulk_import_reports_the_bad_row_and_prunes_the_rest(tmp_path):
    code, out, err = run_demo(tmp_path, "bulk_import")

    assert (code, err) == (0, "")
    assert story(out) == [
        "done read_rows",
        "failed import_rows: PermanentError: 'nobody' is not an address",
        "done import_rows",
        "done send_report",
    ]
    assert "'report': '5 imported, 1 rejected'" in out
    assert "'rows'" not in out


@pytest.mark.slow
def test_drip_campaign_ends_early_for_a_subscriber(tmp_path):
    code, out, err = run_demo(tmp_path, "drip_campaign")

    assert (code, err) == (0, "")
    start = ["done welcome", "done wait_two_days", "done tips"]
    assert story(out) == [*start, "done wait_for_trial_end", "done reminder", *start]
    assert "'sent': ['Welcome', 'Tips', 'Your trial is ending']" in out
    assert "'sent': ['Welcome']" in out


@pytest.mark.slow
def test_polling_loop_downloads_one_export_and_aborts_the_other(tmp_path):
    code, out, err = run_demo(tmp_path, "polling_loop")

    assert (code, err) == (0, "")
    two_polls = ["done start", *["done wait", "done check", "done until_ready"] * 2]
    assert story(out) == [*two_polls, "done download", *two_polls, "done wait", "done check", "undone start"]
    assert "Error: BudgetExceeded: step 'until_ready'" in out


@pytest.mark.slow
def test_order_saga_ships_the_paid_order_and_undoes_the_unpaid_one(tmp_path):
    code, out, err = run_demo(tmp_path, "order_saga")

    assert (code, err) == (0, "")
    start = ["done reserve_stock", "done request_payment"]
    paid, unpaid = ["done wait_for_payment", "done ship"], ["undone request_payment", "undone reserve_stock"]
    assert story(out) == [*start, *paid, *start, *unpaid]
    assert "The run is waiting_for_signal: ['payment']" in out
    assert "'payment': {'payment_id': 'P-1', 'status': 'paid'}, 'shipped': 'R-1'" in out
    assert "Error: WaitTimeout: step 'wait_for_payment'" in out


@pytest.mark.slow
def test_marketplace_order_ships_one_order_declines_one_and_undoes_a_tree(tmp_path):
    code, out, err = run_demo(tmp_path, "marketplace_order")

    assert (code, err) == (0, "")
    shipped, declined, undone = out.split("\nA ")[1:]
    assert "'delivered': 'to 2 New Street'" in shipped
    assert story(declined)[1:] == [
        "failed charge: CardDeclined: the card has expired",
        "done charge.declined.tell_customer",
        "done charge.declined.cancel",
        "undone reserve",
    ]
    assert story(undone)[-3:] == [
        "failed payouts[1]: AccountFrozen: the seller's account is frozen",
        "undone charge",
        "undone reserve",
    ]
    assert undone.count("(payout): undone with its parent") == 2


@pytest.mark.slow
def test_multi_tenant_sync_skips_a_sync_lets_a_small_shop_through_and_debounces(tmp_path):
    code, out, err = run_demo(tmp_path, "multi_tenant_sync")

    assert (code, err) == (0, "")
    assert "A second sync of the large shop was skipped." in out
    assert int(re.search(r"the large one has (\d+) of 50", out)[1]) < 50
    assert "'parcels': 50" in out
    assert "'page': 'built from edit 3'" in out


@pytest.mark.slow
def test_research_pipeline_streams_two_drafts_and_publishes_the_second(tmp_path):
    code, out, err = run_demo(tmp_path, "research_pipeline")

    assert (code, err) == (0, "")
    two_reviews = ["done draft", "done review", "done until_approved"] * 2
    assert story(out) == ["done plan", "done start_agents", "done gather", *two_reviews, "done publish"]
    first = ["Bees dance to give directions.", "They steer by the sun."]
    second = [*first, "Longer dances mean longer flights."]
    assert [line[4:] for line in out.splitlines() if line.startswith("  > ")] == first + second
    assert f"'published': '{' '.join(second)}'" in out


@pytest.mark.slow
def test_the_schedules_run_with_no_beat(lab):
    site = lab.site("mariadb")
    urls = {"DATABASE_URL": site.database_url, "BROKER_URL": site.broker_url}
    celery = ["env", *(f"{name}={url}" for name, url in urls.items()), "EXAMPLE_TICK_SECONDS=0.2"]
    celery += [sys.executable, "-m", "celery", "--workdir", DEMO.parent, "-A", "scheduled"]
    site.start("worker", [*celery, "worker", "--concurrency=1", "--without-mingle", "--without-gossip"])

    synced = wait_for(lambda: site.queuety.list_workflows(status="completed")[4:], 60, interval=0.1)

    assert site.status(synced[0].workflow_id).state["stored"] == "north: 3 items"
    assert site.finish(site.queuety.trigger_schedule("invoices")).state["invoices"] == 2


@pytest.mark.slow
def test_a_subscription_renews_and_answers_its_customer(tmp_path):
    code, out, err = run_demo(tmp_path, "subscription")

    assert (code, err, story(out).count("done charge")) == (0, "", 3)
    assert "refused: there is no plan named gold" in out
    assert "replied: {'plan': 'team', 'next_charge': 2900}" in out


def test_unknown_example_lists_the_known_ones(tmp_path):
    code, out, err = run_demo(tmp_path, "nonsense")

    assert (code, out) == (2, "")
    assert "bulk_import" in err


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow
def test_demo_on_real_servers_leaves_another_apps_work_alone(private_site, tmp_path):
    site = private_site
    # Dispatched on a connection, this run waits in the outbox for the first relay that looks.
    with site.engine.begin() as connection:
        theirs = site.queuety.workflow("theirs").then("their_step").dispatch(connection=connection)
    with redis.Redis.from_url(site.broker_url) as broker:
        broker.lpush("celery", "their message")

        code, out, err = run_demo(tmp_path, DATABASE_URL=site.database_url, BROKER_URL=site.broker_url)

        assert (code, err) == (0, "")
        assert broker.keys() == [b"celery"]
        assert broker.lrange("celery", 0, -1) == [b"their message"]
    assert story(out) == STORY
    assert [run.status for run in site.queuety.list_workflows()] == ["failed", "completed", "running"]
    assert [event.kind for event in site.queuety.workflow_timeline(theirs)] == ["dispatched"]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_interrupted_demo_leaves_no_process_and_no_files(tmp_path, stop_signal):
    with started_demo(tmp_path) as demo:
        descendants = psutil.Process(demo.pid).children
        wait_for(lambda: len(descendants(recursive=True)) >= 3, timeout=60)
        workers = descendants(recursive=True)
        demo.send_signal(stop_signal)
        _, err = demo.communicate(timeout=60)

    assert (demo.returncode, err.strip()) == (130, "Interrupted.")
    wait_for(lambda: not any(map(is_alive, workers)))
    assert list(tmp_path.iterdir()) == []


def assert_one_message(result, expected):
    code, out, err = result
    assert (code, out) == (1, "")
    assert len(err.splitlines()) == 1
    assert expected in err
    assert "s3cret" not in err


@pytest.mark.parametrize(
    ("name", "url", "expected"),
    [
        ("DATABASE_URL", "user:s3cret", "The database URL cannot be read"),
        ("BROKER_URL", "redis://user:s3cret", "BROKER_URL"),
        ("BROKER_URL", "nonsense://user:s3cret@", "BROKER_URL"),
    ],
)
@pytest.mark.slow
def test_unreadable_url_gives_one_message_without_the_password(tmp_path, name, url, expected):
    assert_one_message(run_demo(tmp_path, **{name: url}), expected)


@pytest.mark.databases("mariadb")
def test_wrong_password_gives_one_message_without_it(private_site, tmp_path):
    url = make_url(private_site.database_url).set(password="s3cret").render_as_string(hide_password=False)

    assert_one_message(run_demo(tmp_path, DATABASE_URL=url), "Cannot reach the database")


def test_check_finds_nothing_in_the_examples(tmp_path):
    modules = sorted({path.stem for path in DEMO.parent.glob("*.py")} - {"common", "demo", "durable_canvas"})
    program = f"""
from importlib import import_module
from tests.support.checking import false_alarms, workflows_in
for names in (vars(import_module(module)) for module in {[*modules, "fastapi_agent.agent"]}):
    assert workflows_in(names), names["__name__"]
    assert not false_alarms(names), false_alarms(names)
"""
    paths = os.pathsep.join(map(str, DEMO.parents[:2]))
    env = {
        **os.environ,
        "PYTHONPATH": paths,
        "DATABASE_URL": "sqlite:///unused.db",
        "BROKER_URL": "memory://",
    }

    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, check=True)
