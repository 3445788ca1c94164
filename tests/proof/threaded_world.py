"""The same world on a database server, with workers, relays and operators as threads that race for its locks.

The seed fixes the workflows and each thread's choices. The order of the threads is the machine's.
"""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from queuety_celery import InvalidTransition
from tests.proof import workload
from tests.proof.world import RELAY_CRASH_POINTS, TASK_CRASH_POINTS, World

SLEEP_SECONDS = 0.1
WORKERS, RELAYS, OPERATORS = 4, 2, 2
# Few, so that the threads meet on the same rows.
OPEN_RUNS = 5
_MOST_RETRIES = 3


class ThreadedWorld(World):
    def __init__(self, url, seed):
        super().__init__(url, lease_seconds=1, republish_seconds=0.2)
        self.faulty = True
        self.happened = Counter()
        self.cancellable = set()
        self._seed, self._retries = seed, Counter()
        self._own = threading.local()
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    @contextmanager
    def running(self):
        """An exception in any thread stops them all, and is raised at the end."""
        roles = [*[self._work] * WORKERS, *[self._run_relay] * RELAYS, *[self._operate] * OPERATORS]
        with ThreadPoolExecutor(len(roles)) as pool:
            threads = [pool.submit(self._repeat, number, role) for number, role in enumerate(roles)]
            try:
                yield
            finally:
                self._stopping.set()
                for thread in threads:
                    thread.result()

    def open_runs(self):
        assert not self._stopping.is_set(), "a thread has failed"
        return super().open_runs()

    def happen(self, effect):
        self.effects.append(effect)
        if self._strikes("lease lost", 0.1):
            # As if the worker had frozen: recovery takes the run's jobs while their handlers go on.
            self.expire_leases(effect.run_id)
            time.sleep(self._own.chance.uniform(0, 0.1))

    def _repeat(self, number, role):
        self._own.chance = random.Random(f"{self._seed}.{number}")
        try:
            while not self._stopping.is_set():
                self._stopping.wait(role())
        finally:
            self._stopping.set()

    def _strikes(self, fault, probability):
        strikes = self.faulty and self._own.chance.random() < probability
        with self._lock:
            self.happened[fault] += strikes
        return strikes

    def _crash_point(self, points=TASK_CRASH_POINTS):
        return self._own.chance.randrange(points) if self._strikes("crash", 0.04) else None

    def _collect_messages(self):
        with self._lock:
            super()._collect_messages()

    # Each role does one thing, and returns the seconds until its next.

    def _work(self):
        with self._lock:
            if not self.messages:
                return 0.01
            message = self.messages.pop(self._own.chance.randrange(len(self.messages)))
        if self._strikes("message doubled", 0.2):
            self.messages.append(message)
        if not self._strikes("message lost", 0.03):
            with self.process(self._crash_point()):
                self._task(message)
        return 0

    def _run_relay(self):
        self.relay_pass(self._crash_point(RELAY_CRASH_POINTS))
        return self._own.chance.uniform(0, 0.1)

    def _operate(self):
        chance, queuety = self._own.chance, self.queuety
        found = super().open_runs()
        for run, status, _ in chance.sample(found, len(found)):
            with self.process(self._crash_point()), suppress(InvalidTransition):
                if run in self.cancellable and self._strikes("cancel", 0.1):
                    queuety.cancel_workflow(run)
                elif self._strikes("pause", 0.04):
                    queuety.pause_workflow(run)
                elif self._strikes("note", 0.08):
                    workload.send_note(queuety, run)
                elif self._strikes("stray signal", 0.04):
                    queuety.signal(run, "go", workload.SIGNAL_DATA)
                else:
                    self._attend(run, status)
        return chance.uniform(0, 0.1)

    def _attend(self, run, status):
        if status == "paused":
            self.queuety.resume_workflow(run)
        elif status == "failed":
            self.mended.add(run)
            if self._retries[run] < _MOST_RETRIES:
                self._retries[run] += 1
                self.queuety.retry_workflow(run)
            else:
                self.queuety.cancel_workflow(run)
        elif status == "waiting_for_signal" and (now := self.queuety.workflow_status(run)).status == status:
            workload.answer(self.queuety, now)
