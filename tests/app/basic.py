import os
import time

from queuety_celery import END, step_context
from tests.support.inside import perform, record
from tests.support.registration import handler, host_task
from tests.support.waiting import wait_for


@handler
def do_nothing(state):
    record("do_nothing")


@handler
def look(state):
    perform("look", state)


@handler
def increment(state):
    record("increment")
    return {"count": state.get("count", 0) + 1}


@handler
def copy_value(state):
    return {"copy": state["value"]}


@handler(name="greetings.hello")
def greet(state):
    return {"greeting": f"Hello, {state['name']}"}


@handler
class Doubler:
    def handle(self, state):
        return {"count": state["count"] * 2}


@handler
def meddle(state):
    state["basket"].append("smuggled")
    return {"meddled": True}


@handler
def return_private_key(state):
    return {"_secret": 1, "public": {"_nested": 2}}


@handler
def jump(state):
    record("jump")
    return {"_next_step": state["target"] or END, "jumped": True}


@handler
def report_pid(state):
    perform("report_pid", state)
    return {"pid": os.getpid(), "attempt": step_context().attempt}


@handler
def report_progress(state):
    step_context().heartbeat({"done": 3, "total": 10})
    perform("report_progress", state)


@handler
def run_until_cancelled(state):
    record("run_until_cancelled")
    wait_for(lambda: step_context().cancelled)
    record("run_until_cancelled", "finished")


@handler
def work_slowly(state):
    record("work_slowly")
    time.sleep(state["seconds"])


@handler(queue="reports")
def write_report(state):
    record("write_report")


@handler(priority="urgent")
def raise_alarm(state):
    record("raise_alarm")


@host_task
def add(left, right):
    return left + right
