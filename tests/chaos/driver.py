"""The application and its operators: they dispatch, answer gates, and cancel, pause, resume and retry."""

import heapq
import itertools
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from queuety_celery import DatabaseUnavailable, InvalidTransition
from tests.chaos import tables
from tests.proof import internals, limit_invariants, money, workload
from tests.proof.history import CANVAS_PREFIX
from tests.proof.reference import fault_free_state

SLEEP_SECONDS = 0.5
# The load waits for the workers, so that the time to recover is not the time to work off a backlog.
SHORT_QUEUE = 40
_RUNS_PER_TURN = 5
_MOST_RETRIES = 3
_MONEY_SHARE, _CANVAS_SHARE = 0.25, 0.05


class Driver:
    def __init__(self, cluster, chance, recipes, meddling, cashier=None, canvasser=None, keeper=None):
        """``meddling`` is the share of runs that is cancelled, and also the share that is paused.

        With a ``cashier``, a share of the runs moves money. With a ``canvasser``, a share are canvases.
        """
        self.cashier, self.canvasser, self.keeper = cashier, canvasser, keeper
        self._cluster, self._queuety, self._chance = cluster, cluster.queuety, chance
        self._states = {recipe: fault_free_state(recipe.parts) for recipe in recipes}
        self._flows = {
            recipe: workload.build(self._queuety, recipe, sleep=SLEEP_SECONDS) for recipe in recipes
        }
        self._orders = (self._order(recipe, meddling) for recipe in itertools.cycle(recipes))
        self._next_order = next(self._orders)
        self._agenda, self._attended, self._retries = [], set(), Counter()
        self.excesses = []
        self.orders, self.most_jobs_queued = 0, SHORT_QUEUE
        self.recipes, self.cancelled, self.operations = {}, set(), Counter()

    @property
    def dispatched(self):
        return self.orders + sum(len(one.runs) for one in (self.cashier, self.canvasser) if one)

    def expected_states(self):
        return {run: self._states[recipe] for run, recipe in self.recipes.items()}

    def turn(self, up_to, is_ending=False):
        """Do what there is to do. Whatever an outage interrupts is repeated in a later turn."""
        try:
            if (
                self.dispatched < up_to
                and self._cluster.rows(tables.JOBS_QUEUED)[0][0] < self.most_jobs_queued
            ):
                for _ in range(min(up_to - self.dispatched, _RUNS_PER_TURN)):
                    self._dispatch()
                    self._follow_agenda()
            self._follow_agenda()
            self.excesses += internals.connected(self._queuety, limit_invariants.leases_over_a_limit)
            for run, revision, status, step in self._cluster.rows(tables.RUNS_THAT_NEED_ATTENTION):
                if (run, revision) not in self._attended:
                    self._attend(run, status, step)
                    self._attended.add((run, revision))
            if self.cashier:
                self._attend_to(self.cashier, money.PREFIX)
            if self.canvasser:
                self._attend_to(self.canvasser, CANVAS_PREFIX)
            if self.keeper:
                self.keeper.turn(is_ending)
        except DatabaseUnavailable:
            self.operations["repeated after an outage"] += 1
            time.sleep(0.2)
        time.sleep(0.05)

    def settle(self, seconds):
        """Attend to the runs until none is open, or until none has ended for so long."""
        before, give_up_at = None, None
        while give_up_at is None or time.monotonic() < give_up_at:
            attended = len(self._attended)
            open_runs = set(self._cluster.rows(tables.OPEN_RUNS))
            self.turn(up_to=0, is_ending=True)
            if not (
                open_runs
                or self._agenda
                or (self.keeper and not self.keeper.has_ended)
                or len(self._attended) > attended
                or self._cluster.rows(tables.OPEN_RUNS)
            ):
                return
            if open_runs != before:
                before, give_up_at = open_runs, time.monotonic() + seconds

    def _order(self, recipe, meddling):
        weights = [meddling, meddling, 1 - 2 * meddling]
        return recipe, self._chance.choices(["cancel", "pause", None], weights)[0], self._chance.random() ** 3

    def _attend_to(self, operator, prefix):
        for run, revision in internals.connected(
            self._queuety, partial(internals.runs_that_need_attention, prefix=prefix)
        ):
            if (run, revision) not in self._attended:
                operator.attend(run)
                self._attended.add((run, revision))

    def _dispatch(self):
        if self.canvasser and len(self.canvasser.runs) < self.dispatched * _CANVAS_SHARE:
            self.canvasser.dispatch()
            return
        if self.cashier and len(self.cashier.runs) < self.dispatched * _MONEY_SHARE:
            self.cashier.dispatch()
            if self._chance.random() < 0.5:
                self.cashier.meddle()
            return
        recipe, operation, pause = self._next_order
        key = f"order {self.orders}"
        if recipe.listens:
            early = {"number": -1, "cancels": False}
            with suppress(InvalidTransition):  # the dispatch is being repeated, and its run has ended
                self._queuety.signal_by_key(
                    workload.name_of(recipe), key, "note", early, signal_id="early", hold_for=600
                )
        run = self._flows[recipe].idempotency_key(key).dispatch(workload.PAYLOAD)
        self.recipes[run] = recipe
        self.orders += 1
        self._next_order = next(self._orders)
        if recipe.listens:
            for share in (0, 0, pause):
                self._plan(share * SLEEP_SECONDS, "note", run)
        if operation:
            self._plan(pause * SLEEP_SECONDS, operation, run)

    def _plan(self, seconds, operation, run):
        if operation == "cancel":
            self.cancelled.add(run)
        heapq.heappush(self._agenda, (time.monotonic() + seconds, operation, run))

    def _follow_agenda(self):
        while self._agenda and self._agenda[0][0] <= time.monotonic():
            self._operate(*self._agenda[0][1:])
            heapq.heappop(self._agenda)

    def _operate(self, operation, run):
        with suppress(InvalidTransition):
            if operation == "note":
                workload.send_note(self._queuety, run)
            else:
                getattr(self._queuety, f"{operation}_workflow")(run)
            self.operations[operation] += 1

    def _attend(self, run, status, step):
        if status == "paused":
            self._plan(SLEEP_SECONDS, "resume", run)
        elif status == "failed":
            self._cluster.outside.mend(run)
            self._retries[run] += 1
            self._operate("retry" if self._retries[run] <= _MOST_RETRIES else "cancel", run)
        elif not (step.startswith(b"timeout") and run % 2):
            found = self._queuety.workflow_status(run)
            if found.status == "waiting_for_signal":
                with suppress(InvalidTransition):
                    workload.answer(self._queuety, found)
                    self.operations["signal"] += 1
