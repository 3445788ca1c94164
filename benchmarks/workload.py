"""One Celery app with the same empty work as bare tasks and as handlers.

Both report their end on a Redis list, so neither pays for polling.
"""

import json
import threading
import time
from functools import partial
from uuid import uuid4

import redis
from celery import Celery

from benchmarks import floor
from queuety_celery import END, Limit, PermanentError, Queuety, step_context

FINISHED, CALLS = "finished", "calls"
WORDS = 20
SAGA_STEPS, SAGA_WAIT_SECONDS = 5, 0.02


def order():
    """About 20 kB of state, which differs from run to run."""
    lines = [
        {"sku": uuid4().hex, "title": f"Article {number} of the catalogue", "quantity": 2, "price": 19.9}
        for number in range(190)
    ]
    return {"total": 0, "customer": str(uuid4()), "lines": lines}


def build(settings):
    app = Celery("bench", set_as_current=False)
    app.conf.update(settings)
    queuety = Queuety(app)
    reports = redis.Redis.from_url(settings["result_backend"])

    @app.task(name="count", ignore_result=True, shared=False)
    def count_task(total):
        return total + 1

    @app.task(name="report", ignore_result=True, shared=False)
    def report_task(total):
        reports.rpush(FINISHED, total + 1)

    floor.add_tasks(app, settings["queuety_url"], partial(reports.rpush, FINISHED))

    @queuety.handler(name="count")
    def count(state):
        return {"total": state["total"] + 1}

    @queuety.handler(name="report")
    def report(state):
        reports.rpush(FINISHED, state["total"] + 1)

    two_at_a_time = threading.Semaphore(2)  # as for the peers

    @queuety.handler(name="saga_step")
    def saga_step(state):
        with two_at_a_time:
            time.sleep(SAGA_WAIT_SECONDS)
        total = state["total"] + 1
        if total == SAGA_STEPS:
            reports.rpush(FINISHED, total)
        return {"total": total}

    @app.task(name="saga_step", ignore_result=True, shared=False)
    def saga_task(state):
        return {**state, **saga_step(state)}

    @app.task(name="item", shared=False)
    def item_task(item):
        return item

    @app.task(name="report_items", ignore_result=True, shared=False)
    def report_items_task(items):
        reports.rpush(FINISHED, sum(items))

    @queuety.handler(name="item")
    def item(state, item, index):
        return item

    @queuety.handler(name="checked_item")
    def checked_item(state, item, index):
        """Counts its starts, and fails while it is on the list of bad items."""
        with reports.pipeline() as counts:
            *_, is_bad = counts.hincrby("starts", index).sismember("bad", index).execute()
        if is_bad:
            raise PermanentError(f"item {index} is bad")
        return item

    @queuety.handler(name="report_items")
    def report_items(state, aggregate):
        reports.rpush(FINISHED, sum(result["output"] for result in aggregate["results"]))

    @queuety.handler(name="nothing")
    def nothing(state):
        return None

    @queuety.handler(name="report_legs")
    def report_legs(state, aggregate):
        reports.rpush(FINISHED, aggregate["succeeded"])

    @queuety.handler(name="report_agents")
    def report_agents(state):
        reports.rpush(FINISHED, sum(result["total"] for result in state["agent_results"].values()))

    @queuety.handler(name="talk")
    def talk(state):
        for _ in range(WORDS):
            time.sleep(state["pause"])
            yield "word "

    @queuety.handler(name="stamp")
    def stamp(state):
        return {"stamp": time.time()}

    @queuety.handler(name="report_elapsed")
    def report_elapsed(state):
        reports.rpush(FINISHED, time.time() - state["stamp"])

    @queuety.handler(name="report_tick")
    def report_tick(state):
        reports.rpush(FINISHED, time.time() - state["scheduled_for"].timestamp())

    @queuety.handler(name="count_round")
    def count_round(state):
        if (total := state["total"] + 1) % 1000 == 0:
            reports.rpush(FINISHED, time.time())
        return {"total": total, "_next_step": END if total == state["rounds"] else None}

    @queuety.handler(name="reply")
    def reply(state, data):
        return {"stamp": time.time()}

    _add_limited(queuety, reports, count, report)
    return app, queuety, reports


def _add_limited(queuety, reports, count, report):
    def logged(state, item=None, index=None):
        """Logs its tenant, its claim on the database's clock (plus the lease), its start and its end."""
        started = time.time()
        time.sleep(state.get("seconds", 0))
        reports.rpush(
            CALLS, json.dumps([state.get("tenant"), step_context()._job.check_at, started, time.time()])
        )
        return item

    for limit in (
        Limit("rate", rate="50/s"),
        Limit("four", concurrency=4),
        Limit("fair", concurrency=2, fair_by="tenant"),
        Limit("keyed", concurrency=1, per="item"),
    ):
        queuety.handler(name=f"logged_{limit.name}", limits=[limit])(logged)
    both = [Limit("all", concurrency=4), Limit("account", concurrency=1, per="item")]
    queuety.handler(name="logged_both", limits=both)(logged)
    for limit in (Limit("wide", concurrency=10_000), Limit("fast", rate="10000/s")):
        queuety.handler(name=f"count_{limit.name}", limits=[limit])(count)
        queuety.handler(name=f"report_{limit.name}", limits=[limit])(report)
