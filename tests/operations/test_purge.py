import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest
import sqlalchemy

from queuety_celery import END, QueuetyError, WorkflowNotFound
from queuety_celery.operations import purge
from queuety_celery.steps.base import Branch
from queuety_celery.store.queries import rounds, stray_branches
from queuety_celery.store.tables import schema
from tests.app import basic, fanning, order, streaming
from tests.support.orphans import orphans, rows_of
from tests.support.waiting import wait_for

DAY = timedelta(days=1)


def left_by_purge(desk):
    """Two days on, with a day's retention."""
    desk.skip(days=2)
    desk.queuety.purge(DAY)
    assert orphans(sqlalchemy.create_engine(desk.url, poolclass=sqlalchemy.NullPool)) == {}
    return sorted(run.workflow_id for run in desk.queuety.list_workflows())


def failed_with_rows_in_every_table(site):
    child = site.queuety.workflow("child").for_each("items", fanning.refuse_on_own_lap)
    flow = site.queuety.workflow("rich").then(streaming.dictate_and_join).compensate_with(order.release)
    flow = flow.parallel([site.queuety.workflow("leg").goto(END)]).search_by("count")
    run = flow.run_workflow("child", child).dispatch(
        {"words": ["a"], "items": [1], "count": 1, "long": "x" * 1000}
    )
    site.queuety.signal(run, "unused")
    site.queuety.put_artifact(run, "note", "text")
    assert site.finish(run).status == "failed"
    return run


@pytest.mark.all_databases
@pytest.mark.slow
def test_a_purge_under_load_is_batched_leaves_no_orphans_and_spares_sleepers(private_site, monkeypatch):
    site, queuety, stop = private_site, private_site.queuety, threading.Event()
    site.start_worker("--pool=threads")
    rich = failed_with_rows_in_every_table(site)
    child = queuety.list_workflows()[0].workflow_id
    # Only work that is going on has rows in these.
    assert {name for name, rows in rows_of(site.engine, rich, child).items() if not rows} <= {
        "queuety_checkpoints",
        "queuety_jobs",
        "queuety_rounds",
        "queuety_stray_branches",
        "queuety_tickets",
    }
    with site.engine.begin() as db:
        stray_branches.put(db, rich, 1, [Branch(0, "1", "2", None)])
        rounds.insert(db, rich, 1, 1, 2**61)
        db.execute(
            schema.checkpoints.insert().values(run_id=rich, job_id="1", claim=1, number=1, content="1")
        )
    queuety.dismiss_compensation(rich, reason="Nothing is owed")
    instant = queuety.workflow("instant").wait_for_workflows([])
    campaign = queuety.workflow("campaign").delay(days=30).then(basic.increment)
    sleepers = []
    for _ in range(6):
        sleepers.append(campaign.dispatch())
        for _ in range(5):
            last = instant.dispatch()
    asleep = [rows_of(site.engine, run, run) for run in sleepers]
    cutoff = site.finish(last).finished_at + timedelta(microseconds=1)
    busy = queuety.workflow("load").then(basic.increment).parallel([basic.increment, basic.do_nothing])
    monkeypatch.setattr(purge, "_RUNS_PER_PAGE", 8)

    counts, batches = [], []

    def load():
        while not stop.is_set():
            counts.append(site.finish(busy.dispatch()).state["count"])

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(3)]
        try:
            for batch in queuety._purge_batches(cutoff):
                batches.append(batch)
                wait_for(lambda: len(counts) >= len(batches))  # so that the two really overlap
        finally:
            stop.set()

    assert ([one.exception() for one in loads], set(counts)) == ([None] * 3, {2})
    assert (sum(batches), max(batches) <= 8) == (33, True)
    assert site.count_rows("queuety_runs") == len(sleepers) + len(counts)
    assert orphans(site.engine) == {}
    assert [rows_of(site.engine, run, run) for run in sleepers] == asleep


@pytest.mark.databases("mariadb", "mysql")
def test_a_purge_neither_waits_for_nor_deletes_what_an_open_transaction_holds(private_site):
    queuety = private_site.queuety
    finished = [queuety.workflow("instant").wait_for_workflows([]).dispatch() for _ in range(50)]
    failed = queuety.workflow("failed").wait_for_workflow("missing").dispatch()

    with private_site.engine.begin() as db:
        queuety.signal(failed, "late", connection=db)
        new = queuety.workflow("new").then(basic.increment).dispatch(connection=db)
        assert queuety.purge(0) == len(finished)

    assert [run.workflow_id for run in queuety.list_workflows()] == [new, failed]


def test_runs_go_by_when_they_finished(desk):
    flow = desk.flow().wait_for_signal("go").idempotency_key("order 1")
    slow, completed = desk.settled(desk.flow().delay(hours=47)), desk.settled(flow)
    desk.queuety.signal(completed, "go")
    desk.settled(desk.flow().wait_for_workflow("missing"))
    desk.cancel(desk.settled(desk.flow("a", undoable=True).wait_for_signal("go")))
    paused, waiting = (desk.settled(desk.flow().wait_for_signal("go")) for _ in range(2))
    desk.queuety.pause_workflow(paused)

    assert left_by_purge(desk) == [slow, paused, waiting]
    with pytest.raises(WorkflowNotFound, match="purged"):
        desk.status(completed)
    assert (desk.queuety.purge(desk.now - DAY), desk.queuety.purge(desk.now)) == (0, 1)
    assert flow.dispatch() == completed


@pytest.mark.parametrize("older_than", [-1, "30d", None, True, float("nan"), datetime(2020, 1, 1)])  # noqa: DTZ001
def test_a_bad_age_is_refused(desk, older_than):
    run = desk.settled(desk.flow("a"))

    with pytest.raises(QueuetyError, match="older_than must be"):
        desk.queuety.purge(older_than)
    assert desk.status(run).status == "completed"


def test_a_run_stays_until_its_compensation_has_completed(desk):
    child = desk.flow("work", undoable=True).wait_for_signal("never")
    parent = desk.settled(desk.flow("a", undoable=True).run_workflow("child", child))
    desk.fail("undo_a", times=1)
    desk.queuety.cancel_workflow(parent)
    assert desk.queuety.purge(0) == 0
    assert left_by_purge(desk) == [parent, parent + 1]

    desk.queuety.retry_compensation(parent)
    assert (desk.finish(parent).compensation, left_by_purge(desk)) == ("completed", [])


def test_a_run_with_a_step_still_in_flight_stays(desk):
    purged = []
    desk.during("a", lambda run: (desk.queuety.cancel_workflow(run), purged.append(desk.queuety.purge(0))))
    desk.settled(desk.flow("a"))

    assert (purged, left_by_purge(desk)) == ([0], [])


@pytest.mark.parametrize("wait", ["current", "later", "in a later child", "after a retry"])
def test_a_run_stays_while_another_needs_its_result(desk, wait):
    _, needed = desk.settled(desk.flow("a")), desk.settled(desk.flow("a"))
    gate, waits = desk.flow().wait_for_signal("go"), desk.flow().wait_for_workflows("ids")
    flow = {
        "current": waits,
        "later": desk.flow().delay(days=3).wait_for_workflows("ids"),
        "in a later child": desk.flow().delay(days=3).run_workflow("child", waits),
        "after a retry": desk.flow("b", after=desk.flow().delay(hours=47)).wait_for_workflows(
            "ids", overwrite=True
        ),
    }[wait]
    if wait == "after a retry":
        desk.fail("b", times=1)
    gated = desk.settled(gate)
    waiter = desk.settled(flow, {"ids": [needed, gated]})

    assert left_by_purge(desk) == [needed, gated, waiter]

    if wait == "after a retry":
        desk.queuety.retry_workflow(waiter)
    desk.queuety.signal(gated, "go")
    assert (desk.finish(waiter).state["a"], left_by_purge(desk)) == (True, [])


def test_children_stay_while_their_parent_may_go_on(desk):
    flow = desk.flow().start_agents("items", desk.flow("work")).delay(days=3).wait_for_agent_group()
    parent = desk.settled(flow, {"items": [1, 2]})

    assert left_by_purge(desk) == [parent, parent + 1, parent + 2]
    assert (len(desk.finish(parent).state["agent_results"]), left_by_purge(desk)) == (2, [])


def test_a_failed_parent_stays_while_its_child_works(desk):
    flow = desk.flow().run_workflow("child", desk.flow().delay(days=3)).must_complete_within(hours=1)
    parent = desk.settled(flow)

    assert (left_by_purge(desk), desk.status(parent).status) == ([parent, parent + 1], "failed")
    desk.finish(parent + 1)
    assert left_by_purge(desk) == []


def test_an_undone_parent_is_exported_after_its_child_was_purged(desk):
    flow = desk.flow().run_workflow("child", desk.flow().wait_for_signal("go", timeout=60), compensate=False)
    parent = desk.run(flow).workflow_id
    desk.cancel(parent + 1)
    desk.skip(days=2)
    desk.cancel(parent)
    assert desk.queuety.purge(DAY) == 1

    copy = desk.queuety.replay_workflow(desk.queuety.export_workflow(parent))

    assert desk.finish(copy).status == "cancelled"


def test_a_damaged_live_run_is_kept_and_stops_no_purge(desk):
    finished, live = desk.settled(desk.flow("a")), desk.settled(desk.flow().delay(days=1))
    with sqlalchemy.create_engine(desk.url, poolclass=sqlalchemy.NullPool).begin() as db:
        db.exec_driver_sql(f"UPDATE queuety_runs SET details = x'7b' WHERE id = {live}")

    desk.skip(seconds=1)
    assert desk.queuety.purge(0) == 1
    assert [run.workflow_id for run in desk.queuety.list_workflows()] == [live] != [finished]
