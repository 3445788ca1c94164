"""What tracing and encryption cost a step, and what 1,000 followers cost an event loop."""

import asyncio
import gc
import time
from contextlib import ExitStack
from itertools import product

from cryptography.fernet import Fernet

from benchmarks.rig import Rig, ratios, spread
from benchmarks.workload import WORDS
from tests.support.lab import Lab

ROUNDS, RUNS, STEPS, FOLLOWERS = 7, 200, 10, 1000
SETTINGS = {
    "neither": {},
    "encryption": {"queuety_encryption_keys": [Fernet.generate_key().decode()]},
    "tracing": {"traced": True},
}


def steps_a_second(lab):
    found = {(name, inline): [] for name in SETTINGS for inline in (False, True)}
    with ExitStack() as stack:
        rigs = {
            name: stack.enter_context(Rig(lab, start=False, settings=one)) for name, one in SETTINGS.items()
        }
        for number in range(ROUNDS):
            for name in reversed(rigs) if number % 2 else rigs:
                with (rig := rigs[name]).working():
                    rig.timed(rig.sequence(2), 2, runs=20)
                    for inline in (False, True):
                        found[name, inline].append(
                            RUNS * STEPS / rig.timed(rig.sequence(STEPS, inline=inline), STEPS, RUNS)
                        )
    for (name, inline), values in found.items():
        kept = spread(ratios(values, found["neither", inline]))
        print(f"{name}, {inline=}: {spread(values, 0)} steps a second; {kept} of neither")


async def follow(rig, run_ids):
    """Returns the longest stall of the loop, and the most connections that this process held."""
    aio, stalls, connections = rig.queuety.aio, [0], [0]

    async def words_of(run_id):
        return sum([update.kind == "chunk" async for update in aio.follow_workflow(run_id)])

    async def watch_the_loop():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - before - 0.001)
            connections.append(rig.queuety._engine.database.pools.transactions.pool._open)

    watching, followers = asyncio.create_task(watch_the_loop()), []
    for number in range(FOLLOWERS):  # as requests come in
        followers.append(asyncio.create_task(words_of(run_ids[number % len(run_ids)])))
        await asyncio.sleep(0)
    for run_id in run_ids:
        await aio.signal(run_id, "go")
    counts = await asyncio.gather(*followers)
    watching.cancel()
    if set(counts) != {WORDS}:
        raise AssertionError(f"Followers got {set(counts)} chunks.")
    return max(stalls), max(connections)


def followers(lab):
    with Rig(lab) as rig:
        flow = rig.queuety.workflow("talk").wait_for_signal("go").then("talk")
        for is_frozen, runs in product((False, True), (10, FOLLOWERS)):
            if is_frozen:  # a full collection walks every imported module, which alone takes tens of ms
                gc.collect()
                gc.freeze()
            found = [
                asyncio.run(follow(rig, flow.dispatch_many([{"pause": 1 / runs / 5}] * runs)))
                for _ in range(3)
            ]
            stall, held = (max(column) for column in zip(*found, strict=True))
            case = f"{FOLLOWERS} followers of {runs} runs{', after gc.freeze()' if is_frozen else ''}"
            print(f"{case}: stall {stall * 1000:.0f} ms, {held} connections")
        gc.unfreeze()


if __name__ == "__main__":
    with Lab() as lab:
        followers(lab)
        steps_a_second(lab)
