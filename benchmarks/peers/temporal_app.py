"""One Temporal worker. Arguments: the server's address and Redis's URL."""

import asyncio
import json
import sys
from datetime import timedelta
from uuid import uuid4

import redis.asyncio
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.peers import ORDERS
from benchmarks.workload import FINISHED, SAGA_STEPS, SAGA_WAIT_SECONDS

address, redis_url = sys.argv[1:]
reports = redis.asyncio.Redis.from_url(redis_url)


@activity.defn
async def count(total):
    return total + 1


@activity.defn
async def report(total):
    await reports.rpush(FINISHED, total + 1)


two_at_a_time = asyncio.Semaphore(2)


@activity.defn
async def saga_step(state):
    async with two_at_a_time:
        await asyncio.sleep(SAGA_WAIT_SECONDS)
    if state["total"] + 1 == SAGA_STEPS:
        await reports.rpush(FINISHED, SAGA_STEPS)
    return {"total": state["total"] + 1}


def call(function, total):
    return workflow.execute_activity(function, total, start_to_close_timeout=timedelta(minutes=5))


@workflow.defn(name="sequence")
class Sequence:
    @workflow.run
    async def run(self, steps):
        total = 0
        for step in [count] * (steps - 1) + [report]:
            total = await call(step, total)


@workflow.defn(name="fan")
class Fan:
    @workflow.run
    async def run(self, size):
        await call(report, sum(await asyncio.gather(*(call(count, 0) for _ in range(size)))) - 1)


@workflow.defn(name="saga")
class Saga:
    @workflow.run
    async def run(self, state):
        for _ in range(SAGA_STEPS):
            state = {**state, **await call(saga_step, state)}


async def main():
    client = await Client.connect(address)
    async with Worker(
        client,
        task_queue="bench",
        workflows=[Sequence, Fan, Saga],
        activities=[count, report, saga_step],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=200,
    ):
        print("ready", flush=True)
        while True:
            if order := await reports.blpop([ORDERS], timeout=1):
                name, argument = json.loads(order[1])
                await client.start_workflow(
                    name, argument, id=str(uuid4()), task_queue="bench", request_eager_start=True
                )


asyncio.run(main())
