"""One chaos run: the load, the faults spread evenly over it, and the audit."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.chaos import recipes, recovery
from tests.chaos.audit import audit
from tests.chaos.canvases import Canvasser
from tests.chaos.cluster import LEASE_SECONDS, REPUBLISH_SECONDS
from tests.chaos.driver import SHORT_QUEUE, Driver
from tests.chaos.faults import MUST_BITE, Faults, schedule
from tests.chaos.lasting import Keeper
from tests.proof.cashier import Cashier

RECOVERY_BOUND = LEASE_SECONDS + REPUBLISH_SECONDS
RECOVERY = "seconds to recover"
LEAST_RUNS = 100
_RUNS_FOR_FINALE = 40
_PATIENCE_SECONDS = 30
# Jobs whose messages are lost, or lie in a frozen worker, count as queued. They must not idle the others.
_LONG_QUEUE = 120


def mixed_load(cluster, seed, chance):
    cashier = Cashier(
        cluster.queuety, cluster.outside, random.Random(f"{seed} money"), recipes=120, overruns=True
    )
    driver = Driver(
        cluster,
        random.Random(f"{seed} load"),
        recipes.pool(chance),
        meddling=0.1,
        cashier=cashier,
        canvasser=Canvasser(cluster.queuety, random.Random(f"{seed} canvases")),
        keeper=Keeper(cluster.queuety, random.Random(f"{seed} lasting work")),
    )
    driver.most_jobs_queued = _LONG_QUEUE
    return driver


def storm(cluster, seed, runs, faults, seconds, say=lambda line: None):
    """Figures by name, and a line for each violation. The load and the faults stop after ``seconds``."""
    started = time.monotonic()
    chance = random.Random(seed)
    driver = mixed_load(cluster, seed, chance)
    kinds = schedule(chance, faults)
    injector = Faults(cluster, chance)
    share = (runs - _RUNS_FOR_FINALE) / (faults + 1)

    def tell(news):
        say(f"{time.monotonic() - started:6.0f} s {driver.dispatched:7} runs  {news}")

    with Load(driver).running() as load:

        def check():
            load.require_health()
            if time.monotonic() - started > seconds:
                raise TimeoutError(
                    f"out of time: {driver.dispatched} runs and {injector.done.total()} faults"
                )

        def proceed_until(condition):
            while not condition():
                check()
                injector.proceed()
                if injector.need_load:
                    load.allow(driver.dispatched + 1)
                time.sleep(0.01)

        try:
            for number, kind in enumerate(kinds, 1):
                # The load may get one share ahead, so that each fault meets work in progress.
                load.allow(round(share * (number + 1)))
                proceed_until(lambda n=number: driver.dispatched >= int(share * n) and injector.has_room)
                tell(f"fault {number} of {faults}: {kind}")
                injector.begin(kind)
            driver.most_jobs_queued = SHORT_QUEUE
            load.allow(runs - _RUNS_FOR_FINALE)
            proceed_until(lambda: injector.mended and driver.dispatched >= load.up_to)
            before_finale = driver.dispatched
            load.allow(before_finale + _RUNS_FOR_FINALE)
            # A dispatch shows that the queue is short again.
            proceed_until(lambda: driver.dispatched > before_finale and not cluster.proxy.armed)
            tell("the last two faults")
            for _ in injector.finale():
                # Should the load run dry first, it goes on for as long as the finale needs it.
                load.allow(driver.dispatched + 1)
                check()
                time.sleep(0.01)
            recovered_in, outstanding = recovery.measure(cluster, _PATIENCE_SECONDS)
            proceed_until(lambda: driver.dispatched >= load.up_to)
        except TimeoutError as error:
            return {"faults": injector.done}, [str(error)]

    tell("waiting for the runs to end")
    driver.settle(_PATIENCE_SECONDS)
    load_seconds = time.monotonic() - started
    tell("checking the invariants")
    figures, found = audit(cluster, driver)
    bites = {kind: injector.bit[kind] for kind in MUST_BITE if injector.done[kind]}
    found += [f"harmless: the fault {kind} never bit" for kind, count in bites.items() if not count]
    return {
        "seed": seed,
        **figures,
        "faults": injector.done.total(),
        "faults by kind": injector.done,
        "faults seen to bite": bites,
        "commits cut": {when: cluster.proxy.cuts(when) for when in ("before", "after")},
        "jobs at the last fault": outstanding,
        RECOVERY: recovered_in,
        "lease + republish": RECOVERY_BOUND,
        "seconds of load": load_seconds,
        "seconds of audit": time.monotonic() - started - load_seconds,
    }, found


class Load:
    """The driver has a thread, because a frozen worker or a restart can hold up either side."""

    def __init__(self, driver):
        self._driver, self._stopping = driver, threading.Event()
        self.up_to = 0

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(1) as thread:
            self._future = thread.submit(self._drive)
            try:
                yield self
            finally:
                self._stopping.set()
        self.require_health()

    def allow(self, runs):
        self.up_to = max(self.up_to, runs)

    def require_health(self):
        if self._future.done():
            self._future.result()

    def _drive(self):
        while not self._stopping.is_set():
            self._driver.turn(self.up_to)
