"""What an operator sees in a real Flower, read through its HTTP API."""

import json
from contextlib import suppress
from datetime import datetime
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.app import failing, fanning, order
from tests.support.lab import Lab
from tests.support.server import HOST, free_port
from tests.support.site import CELERY
from tests.support.waiting import wait_for

ENDED = {"SUCCESS", "FAILURE", "REVOKED"}


class Flower:
    def __init__(self, site):
        self.site = site
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        options = [f"--address={HOST}", f"--port={port}", "--basic-auth=test:test"]
        self.process = site.start("flower", [*CELERY, "flower", *options])

    def call(self, path, method="GET", **query):
        request = Request(f"{self.url}/api/{path}?{urlencode(query)}", method=method)
        request.add_header("Authorization", "Basic dGVzdDp0ZXN0")  # test:test
        with build_opener(ProxyHandler({})).open(request, timeout=10) as response:
            return json.load(response)

    def hears_a_worker(self):
        with suppress(OSError):
            return any(self.call("workers", status=1).values())
        return False

    def search(self, text):
        return sorted(self.call("tasks", search=text).values(), key=lambda task: task["received"] or 0)

    def tasks_of(self, run):
        return self.search(f"workflow_id={run},")

    def ended_tasks(self, run, count):
        def ended():
            tasks = self.tasks_of(run)
            return sum(task["state"] in ENDED for task in tasks) >= count and tasks

        return wait_for(ended, what=f"Flower to show {count} ended tasks of run {run}", interval=0.05)

    def task_in(self, run, state):
        def found():
            return [task for task in self.tasks_of(run) if task["state"] == state]

        return wait_for(found, what=f"Flower to show a {state} task of run {run}", interval=0.05)[0]


@pytest.fixture(scope="module")
def watched_site(session_lab):
    with Lab(parent=session_lab) as lab:
        # With no probes, a slow machine cannot add a duplicate message to the list.
        site = lab.site("mariadb", settings={"queuety_republish_seconds": 60})
        flower = Flower(site)
        # With one process, an attempt's events cannot overtake those of the attempt before.
        site.start_worker("--task-events", "--concurrency=1")
        flower.process.wait_until(flower.hears_a_worker)
        yield flower


@pytest.fixture
def flower(watched_site):
    yield watched_site
    watched_site.site.faults.mend()
    watched_site.site.gates.release_all()


def shown(tasks):
    return [(task["name"], task["state"]) for task in tasks]


def test_searching_for_a_run_finds_no_other_whose_id_starts_the_same(flower):
    flow = flower.site.queuety.workflow("searched").then(order.reserve, "reserve")
    runs = [flow.dispatch()]
    while runs[-1] < runs[0] * 10:
        runs.append(flow.dispatch())
    first, lookalike = runs[0], runs[0] * 10
    flower.ended_tasks(lookalike, 1)

    [task] = flower.ended_tasks(first, 1)

    assert task["uuid"] in {event.task_id for event in flower.site.queuety.workflow_timeline(first)}


def test_steps_are_listed_by_name_under_the_timelines_task_ids(flower):
    queuety = flower.site.queuety
    run = order.order_saga(queuety, "named").dispatch()

    tasks = flower.ended_tasks(run, 3)

    assert shown(tasks) == [(f"named.{step}", "SUCCESS") for step in ("reserve", "charge", "ship")]
    completed = [event for event in queuety.workflow_timeline(run) if event.kind == "step_completed"]
    assert [task["uuid"] for task in tasks] == [event.task_id for event in completed]
    assert list(flower.call("tasks", taskname="named.charge")) == [tasks[1]["uuid"]]


def test_a_failed_attempt_shows_as_retry_with_its_exception(flower):
    flow = flower.site.queuety.workflow("flaky").then(failing.ask_to_wait, "call")
    run = flow.dispatch({"refusals": 1, "seconds": 3600})

    task = flower.task_in(run, "RETRY")

    assert task["name"] == "flaky.call"
    assert "RetryAfter" in task["exception"]
    flower.site.queuety.cancel_workflow(run)


def test_a_step_that_succeeds_in_the_end_counts_its_retries(flower):
    run = flower.site.queuety.workflow("retried").then(failing.succeed_third_time, "call").dispatch()

    [task] = flower.ended_tasks(run, 1)

    assert (task["name"], task["state"], task["retries"]) == ("retried.call", "SUCCESS", 2)


def test_the_last_attempt_shows_as_failure_and_the_undoing_follows(flower):
    flower.site.faults.inject("charge")
    run = order.order_saga(flower.site.queuety).compensate_on_failure().dispatch()

    tasks = flower.ended_tasks(run, 3)

    assert shown(tasks) == [
        ("order.reserve", "SUCCESS"),
        ("order.charge", "FAILURE"),
        ("order.reserve.compensate", "SUCCESS"),
    ]
    assert tasks[1]["exception"] == "ServiceDown('charge is down')"
    assert 'order.py", line' in tasks[1]["traceback"]


def test_a_delay_is_a_countdown_with_an_eta(flower):
    site = flower.site
    run = site.queuety.workflow("patient").delay(45, name="cool_off").then(order.ship).dispatch()

    task = flower.task_in(run, "RECEIVED")

    assert task["name"] == "patient.cool_off"
    due = site.status(run).wait_details["until"]
    assert 0 <= (datetime.fromisoformat(task["eta"]) - due).total_seconds() + 0.01 < 30
    site.queuety.cancel_workflow(run)


def test_a_fan_out_shows_its_branches_and_join_and_none_of_the_state(flower):
    site = flower.site
    flow = site.queuety.workflow("private").then(order.reserve, "reserve")
    run = flow.for_each("items", fanning.shout, name="fan").dispatch({"items": ["visa-x", "amex-y"]})

    tasks = flower.ended_tasks(run, 4)

    assert [task["name"] for task in tasks] == ["private.reserve", *["private.fan"] * 2, "private.fan.join"]
    assert {task["result"] for task in tasks} == {"'done'"}
    state = repr(site.finish(run).state).lower()
    pages = json.dumps([flower.call(f"task/info/{task['uuid']}") for task in tasks]).lower()
    for private in ("visa-x", "amex-y", "reservation", "r-1"):
        assert private in state
        assert private not in pages


def test_a_terminated_step_uses_an_attempt_and_the_run_recovers(flower):
    site = flower.site
    site.gates.hold("charge", attempt=1)
    run = order.order_saga(site.queuety).dispatch()
    site.effects.wait_for(run, "charge")
    flower.ended_tasks(run, 1)
    victim = flower.task_in(run, "STARTED")

    flower.call(f"task/revoke/{victim['uuid']}", "POST", terminate="true")

    assert site.finish(run).state == order.SHIPPED
    started = [(effect.name, effect.attempt) for effect in site.effects.of(run)]
    assert started == [("reserve", 1), ("charge", 1), ("charge", 2), ("ship", 1)]
    assert shown(flower.ended_tasks(run, 4)) == [
        ("order.reserve", "SUCCESS"),
        ("order.charge", "REVOKED"),
        ("order.charge", "SUCCESS"),
        ("order.ship", "SUCCESS"),
    ]
