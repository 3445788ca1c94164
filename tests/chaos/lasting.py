"""Work that lasts, in the chaos run: two schedules, and endless accounts that export and take requests."""

import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from uuid import uuid4

from queuety_celery import (
    END,
    DatabaseUnavailable,
    InvalidTransition,
    RequestTimeout,
    ScheduleNotFound,
    step_context,
)
from tests.proof.history import LASTING_PREFIX, all_runs

_SCHEDULES = {"in turn": False, "overlapping": True}
_EVERY = timedelta(seconds=1.5)
_ACCOUNTS, _ROWS = 3, 4
_SECONDS_BETWEEN_CALLS = 0.3
# A run's times are readings of the database's clock that its own process has carried forward.
_CLOCK_SLACK = timedelta(seconds=3)


def register(queuety, outside):
    note = outside.note_of_lasting_work

    @queuety.handler(name="lasting.tick")
    def tick(state):
        note(["tick"])

    @queuety.handler(name="lasting.export")
    def export(state):
        context, look = step_context(), uuid4().hex
        note(["reading", context.idempotency_key, look])
        note(["read", look, done := context.checkpoint or 0])
        for row in range(done + 1, _ROWS + 1):
            context.save(row)
            note(["saved", context.idempotency_key, row])

    @queuety.handler(name="lasting.deposit")
    def deposit(state, data):
        note(["deposit", data["id"]])
        return {"deposits": [*state["deposits"], data["id"]]}


class Keeper:
    """Makes the calls, and judges what became of them. An outage may cut any call short."""

    def __init__(self, queuety, chance):
        self._queuety, self._chance = queuety, chance
        self._accounts, self._signals, self._requests = [], Counter(), {}
        self._unsent, self._next_at = None, 0
        self._schedules_made, self._deleted_at = False, {}
        self._closed = set()
        self._thread = ThreadPoolExecutor(1)
        self._asking = self._thread.submit(lambda: None)

    def turn(self, is_ending):
        queuety = self._queuety
        if not self._schedules_made:
            for name, overlap in _SCHEDULES.items():
                flow = queuety.workflow(LASTING_PREFIX + name).then("lasting.tick")
                queuety.set_schedule(name, flow, every=_EVERY, overlap=overlap)
            self._schedules_made = True
        while len(self._accounts) < _ACCOUNTS:
            self._accounts.append(
                self._account().idempotency_key(str(len(self._accounts))).dispatch({"deposits": []})
            )
        if time.monotonic() < self._next_at:
            return
        self._next_at = time.monotonic() + _SECONDS_BETWEEN_CALLS
        run = self._chance.choice(self._accounts)
        if self._unsent or not is_ending:
            self._send(run)
        if is_ending:
            self._wind_up()
        elif self._asking.done():
            self._asking.result()
            self._asking = self._thread.submit(self._ask, run, self._chance.uniform(0, 1.5) ** 4)
        with suppress(InvalidTransition):
            queuety.retry_workflow(run)

    @property
    def has_ended(self):
        return len(self._closed) == _ACCOUNTS and len(self._deleted_at) == len(_SCHEDULES)

    def _account(self):
        flow = self._queuety.workflow(LASTING_PREFIX + "account").on_signal("deposit", "lasting.deposit")
        flow = flow.with_priority("urgent").then("lasting.export", "export").wait_for_signal("next", "next")
        return flow.choose(("next", "is_last"), {True: END}, "again").restart(keep=["deposits"], name="again")

    def _send(self, run):
        run, signal_id = self._unsent = self._unsent or (run, uuid4().hex)
        self._queuety.signal(run, "next", {"is_last": False}, signal_id=signal_id)
        self._signals[run] += 1
        self._unsent = None

    def _ask(self, run, timeout):
        """With a patience so varied that many time-outs race with the handler's claim."""
        number = len(self._requests)
        self._requests[number] = "unknown"
        try:
            reply = self._queuety.request(run, "deposit", {"id": number}, timeout=timeout)
            self._requests[number] = "replied" if reply["deposits"][-1] == number else "misdirected"
        except RequestTimeout as error:
            self._requests[number] = "withdrawn" if error.withdrawn else "unknown"
        except InvalidTransition as error:
            self._requests[number] = "withdrawn" if "was withdrawn" in str(error) else "unknown"
        except DatabaseUnavailable:
            pass

    def _wind_up(self):
        self._asking.result()
        for run in set(self._accounts) - self._closed:
            self._queuety.signal(run, "next", {"is_last": True}, signal_id="last")
            self._closed.add(run)
        for one in self._queuety.list_schedules():
            if not one.behind:
                self._deleted_at[one.key] = one.next_at
                with suppress(ScheduleNotFound):
                    self._queuety.delete_schedule(one.key)

    def figures(self):
        ticks = sum(one.name.removeprefix(LASTING_PREFIX) in _SCHEDULES for one in all_runs(self._queuety))
        return {"ticks": ticks, "rounds": self._signals.total(), "requests": Counter(self._requests.values())}

    def violations(self, notes):
        yield from self._of_ticks()
        yield from _of_checkpoints(notes)
        accounts = [self._queuety.workflow_status(run) for run in self._accounts]
        for now in accounts:
            if (now.status, now.round) != ("completed", (sent := self._signals[now.workflow_id]) + 1):
                yield f"rounds: run {now.workflow_id} is {now.status} in round {now.round} of {sent + 1}"
        applied = Counter(number for now in accounts for number in now.state["deposits"])
        begun = {note[1] for note in notes if note[0] == "deposit"}
        if "replied" not in self._requests.values():
            yield "harmless: no request was ever answered"
        for number, told in self._requests.items():
            allowed = {"replied": [1], "withdrawn": [0] * (number not in begun), "unknown": [0, 1]}
            if applied[number] not in allowed.get(told, []):
                yield f"requests: {number} was {told}, and applied {applied[number]} times"

    def _of_ticks(self):
        for name, overlap in _SCHEDULES.items():
            runs = [one for one in all_runs(self._queuety) if one.name == LASTING_PREFIX + name]
            ticks = [self._queuety.workflow_status(one.workflow_id).state["scheduled_for"] for one in runs]
            if {later - earlier for earlier, later in pairwise(ticks)} != {_EVERY}:
                yield f"ticks: {name!r} has lost one, doubled one or changed their order"
            if name not in self._deleted_at or ticks[-1] + _EVERY < self._deleted_at[name]:
                yield f"ticks: {name!r} has not started its last ones"
            yield from (
                f"ticks: run {one.workflow_id} was early"
                for one, tick in zip(runs, ticks, strict=True)
                if one.created_at < tick
            )
            for earlier, later in pairwise(() if overlap else runs):
                if earlier.finished_at - _CLOCK_SLACK > later.created_at:
                    yield f"ticks: run {later.workflow_id} began before the one before had ended"


def _of_checkpoints(notes):
    saved, at_least = defaultdict(int), {}
    for kind, *rest in notes:
        if kind == "saved":
            saved[rest[0]] = max(saved[rest[0]], rest[1])
        elif kind == "reading":
            at_least[rest[1]] = saved[rest[0]]
        elif kind == "read" and rest[1] < at_least[rest[0]]:
            yield f"checkpoints: one went back from {at_least[rest[0]]} to {rest[1]}"
