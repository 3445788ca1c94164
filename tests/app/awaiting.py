import asyncio
import threading

from queuety_celery import step_context
from tests.support.inside import record
from tests.support.registration import handler


async def attempt_seen_by_a_subtask():
    await asyncio.sleep(0)
    return step_context().attempt


@handler(backoff=[0.05])
async def fetch(state):
    attempts = await asyncio.gather(attempt_seen_by_a_subtask(), attempt_seen_by_a_subtask())
    if attempts[0] == 1:
        raise ConnectionError("try again")
    step_context().put_artifact("page", "text")
    return {"attempts": attempts, "run": await asyncio.to_thread(lambda: step_context().workflow_id)}


@handler
class Squares:
    async def handle(self, state):
        return {"numbers": [1, 2, 3]}

    async def handle_item(self, state, item, index):
        await asyncio.sleep(0)
        return item * item

    async def reduce(self, state, aggregate):
        return {"sum": sum(result["output"] for result in aggregate["results"])}


@handler(backoff=[0.05])
async def dictate(state):
    for word in ["one", "two", "three"][len(step_context().chunks) :]:
        await asyncio.sleep(0)
        yield word
        if step_context().attempt == 1:
            raise ConnectionError("cut off")


@handler
class Dictation:
    async def stream(self, state, existing_chunks):
        yield "a"
        yield "b"

    async def on_complete(self, chunks, state):
        return {"text": "".join(chunks)}


@handler(timeout=1, max_attempts=2, backoff=[0.05])
async def hang(state):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.02)  # as closing a connection does
        record("hang", "cleaned up")


@handler(timeout=1, max_attempts=1)
async def block_the_loop(state):
    try:
        threading.Event().wait()
    finally:
        record("block", "interrupted")


@handler(timeout=3, max_attempts=1)
async def hang_in_mid_stream(state):
    yield "first"
    await asyncio.Event().wait()


@handler(max_attempts=1)
async def cancel_itself(state):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)
