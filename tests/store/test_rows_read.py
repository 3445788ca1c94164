"""Rows read, by the server's own counters, for work of two sizes ten times apart."""

import threading

import pytest
from sqlalchemy import Pool, event

from queuety_celery import Limit
from queuety_celery.store.tables import schema
from queuety_celery.transport.loop import RelayLoop
from queuety_celery.values.clock import SECOND
from queuety_celery.worker.delivery import Delivery
from queuety_celery.worker.executor import Executor

pytestmark = pytest.mark.databases("mariadb", "mysql")


class Meter:
    """Plays the worker, and counts the rows read on the connections that the engine uses meanwhile."""

    def __init__(self, site):
        self.site, self.queuety, self.engine = site, site.queuety, site.queuety._engine
        self.executor = Executor(self.engine)

    def handler(self, name, function):
        self.queuety.handler(name=name)(function)
        return name

    def work_on(self, run):
        mine = schema.jobs.select().where(schema.jobs.c.run_id == run)
        while job := self.engine.database.run(lambda db: db.execute(mine).first()):
            self.executor.execute(Delivery(run, job.id, "task", "meter"))

    def rows_read_by(self, action):
        # Other tests share the server, so its global counters would not do.
        before, counts, thread = {}, [], threading.current_thread()

        def begin(connection, record, proxy):
            if threading.current_thread() is thread and connection not in before:
                before[connection] = rows_read(connection)

        def end(connection, record=None):
            if connection in before:
                counts.append(rows_read(connection) - before.pop(connection))

        event.listen(Pool, "checkout", begin)
        event.listen(Pool, "close", end)
        try:
            action()
        finally:
            event.remove(Pool, "checkout", begin)
            event.remove(Pool, "close", end)
        for connection in list(before):
            end(connection)
        return sum(counts)


def rows_read(connection):
    """MariaDB counts apart the index entries that a pushed-down condition rejects."""
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Handler\\_%'")
        counts = {name.removeprefix("Handler_"): int(value) for name, value in cursor.fetchall()}
    rejected = counts.get("icp_attempts", 0) - counts.get("icp_match", 0)
    return rejected + sum(count for name, count in counts.items() if name.startswith("read_"))


def undoing_a_loop(meter, passes):
    undone = []
    count = meter.handler(f"count{passes}", lambda state: {"n": state["n"] + 1})
    undo = meter.handler(f"undo{passes}", lambda state: undone.append(state["n"]))
    flow = meter.queuety.workflow("loop").then(count, "count").compensate_with(undo)
    run = flow.repeat_until("count", "n", passes).wait_for_signal("never").dispatch({"n": 0})
    meter.work_on(run)
    meter.queuety.cancel_workflow(run)

    rows = meter.rows_read_by(lambda: meter.work_on(run))
    assert undone == list(range(passes, 0, -1))
    return rows


def taking_signals(meter, signals, unmatched):
    """A loop takes every second signal. All have arrived before it begins."""
    passes, name = signals // 2, f"count {signals} {unmatched}"
    flow = meter.queuety.workflow("inbox").then(meter.handler(name, lambda s: {"n": s["n"] + 1}), "count")
    flow = flow.wait_for_signal("event", match_payload={"paid": True}, correlation_key="n")
    run = flow.repeat_until("count", "n", passes).dispatch({"n": 0})

    def send_and_take():
        for n in range(1, passes + 1):
            data = {"paid": unmatched != "payload", "n": -n if unmatched == "correlation" else n}
            meter.queuety.signal(run, "other" if unmatched == "name" else "event", data)
            meter.queuety.signal(run, "event", {"paid": True, "n": n})
        meter.work_on(run)

    rows = meter.rows_read_by(send_and_take)
    assert meter.site.status(run).status == "completed"
    assert [signal.consumed for signal in meter.queuety.workflow_signals(run)] == [False, True] * passes
    return rows


def polling_among_timeouts(meter, timeouts):
    """One delay ends before the time-outs, and all are within the horizon."""
    site = meter.site
    relay = meter.queuety._runtime().relay
    relay.horizon = 3600 * SECOND
    [job] = site.jobs(meter.queuety.workflow("patient").wait_for_signal("go", timeout=3000).dispatch())
    copies = [
        {**job._mapping, "id": f"timeout.{n}", "due_at": job.due_at + n, "check_at": job.due_at + n}
        for n in range(1, timeouts)
    ]
    with site.engine.begin() as db:
        db.execute(schema.jobs.insert(), copies)
        sleeper = meter.queuety.workflow("sleeper").delay(600).dispatch(connection=db)
    loop = RelayLoop(meter.engine, relay)
    loop.one_pass()
    assert [job.status for job in site.jobs(sleeper)] == ["sent"]

    return meter.rows_read_by(loop.one_pass)


def among_waiting_jobs(meter, keys):
    """The rows that one release reads, and an idle relay. Each key is a tenant too, and has five items."""
    limits = [
        Limit(f"all {keys}", concurrency=1, fair_by="item"),
        Limit(f"each {keys}", concurrency=1, per="item"),
    ]
    meter.queuety.handler(name=f"sync {keys}", limits=limits)(lambda state, item, index: None)
    run = (
        meter.queuety.workflow("sync")
        .for_each("items", f"sync {keys}")
        .dispatch({"items": [*range(keys)] * 5})
    )
    loop = RelayLoop(meter.engine, meter.queuety._runtime().relay)
    loop.one_pass()

    def released():
        query = schema.jobs.select().where(schema.jobs.c.run_id == run, schema.jobs.c.status != "limited")
        (job,) = meter.engine.database.run(lambda db: db.execute(query).all())
        return Delivery(run, job.id, "task", "meter")

    def finish(delivery):
        assert meter.executor.execute(delivery).summary == "done"

    finish(released())
    second = released()
    # The least of three, since a pass now and then has upkeep of its own to do.
    return meter.rows_read_by(lambda: finish(second)), min(
        meter.rows_read_by(loop.one_pass) for _ in range(3)
    )


@pytest.fixture
def meter(private_site):
    return Meter(private_site)


@pytest.mark.slow_on_mysql
def test_undoing_a_loop_reads_rows_in_proportion_to_its_passes(meter):
    few, many = undoing_a_loop(meter, 10), undoing_a_loop(meter, 100)

    assert 10 < few < many < 12 * few


@pytest.mark.parametrize("unmatched", ["name", "payload", "correlation"])
@pytest.mark.slow_on_mysql
@pytest.mark.slow
def test_a_loop_does_not_read_again_the_signals_that_it_left(meter, unmatched):
    few, many = taking_signals(meter, 24, unmatched), taking_signals(meter, 240, unmatched)

    assert 24 < few < many < 15 * few


def test_a_poll_reads_no_more_for_more_timeouts(meter):
    few, many = polling_among_timeouts(meter, 500), polling_among_timeouts(meter, 4500)

    assert 0 < many < 1.2 * few


@pytest.mark.slow_on_mysql
def test_a_release_and_a_poll_read_no_more_for_more_waiting_jobs(meter):
    few, many = among_waiting_jobs(meter, 20), among_waiting_jobs(meter, 200)

    assert 0 < many[0] < 1.2 * few[0]
    assert 0 < many[1] < 1.2 * few[1]


def test_an_idle_relay_reads_no_more_for_more_schedules(meter):
    loop, flow = (
        RelayLoop(meter.engine, meter.queuety._runtime().relay),
        meter.queuety.workflow("later").delay(1),
    )

    def among(count):
        for number in range(count):
            meter.queuety.set_schedule(str(number), flow, every=86400)
        loop.one_pass()
        return meter.rows_read_by(loop.one_pass)

    assert among(1) >= among(50) > 0
