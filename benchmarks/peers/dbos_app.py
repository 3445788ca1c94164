"""One DBOS process. Arguments: its name, the database's and Redis's URLs, its mode, and two intervals."""

import json
import sys
import threading
import time

import redis
from dbos import DBOS

from benchmarks.peers import ORDERS
from benchmarks.workload import FINISHED, SAGA_STEPS, SAGA_WAIT_SECONDS

name, database_url, redis_url, mode, *intervals = sys.argv[1:]
queue_poll_seconds, poll_seconds = map(float, intervals)
reports = redis.Redis.from_url(redis_url)
DBOS(config={"name": "bench", "system_database_url": database_url, "executor_id": name, "log_level": "ERROR"})


@DBOS.step()
def count(total):
    return total + 1


@DBOS.step()
def report(total):
    reports.rpush(FINISHED, total + 1)


@DBOS.workflow()
def sequence(steps):
    total = 0
    for step in [count] * (steps - 1) + [report]:
        if mode == "inline":
            total = step(total)
        else:
            total = queue.enqueue(step, total).get_result(polling_interval_sec=poll_seconds)


@DBOS.workflow()
def fan(size):
    handles = [queue.enqueue(count, 0) for _ in range(size)]
    report(sum(handle.get_result(polling_interval_sec=poll_seconds) for handle in handles) - 1)


two_at_a_time = threading.Semaphore(2)  # as in the Celery worker


@DBOS.step()
def saga_step(state):
    with two_at_a_time:
        time.sleep(SAGA_WAIT_SECONDS)
    if state["total"] + 1 == SAGA_STEPS:
        reports.rpush(FINISHED, SAGA_STEPS)
    return {"total": state["total"] + 1}


@DBOS.workflow()
def saga(state):
    for _ in range(SAGA_STEPS):
        state = {**state, **saga_step(state)}


DBOS.launch()
queue = DBOS.register_queue("steps", polling_interval_sec=queue_poll_seconds)
print("ready", flush=True)
while True:
    if order := reports.blpop([ORDERS], timeout=1):
        workflow, argument = json.loads(order[1])
        DBOS.start_workflow({"sequence": sequence, "fan": fan, "saga": saga}[workflow], argument)
