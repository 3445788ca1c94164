"""A scene is the runs of one condition, with the calls that steer them. It uses the public API only.

The same code steers a release while it is recorded, and today's code in the tests.
"""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

import sqlalchemy

from tests.released import conditions, later_conditions
from tests.released.plain import plain
from tests.support.effects import EffectLog
from tests.support.switches import Faults, Gates
from tests.support.waiting import wait_for

CONDITIONS = {**conditions.CONDITIONS, **later_conditions.CONDITIONS}
PATIENCE_SECONDS = 90
ALL = 10_000
_first_workflows = cache(conditions.workflows)


def place(status):
    return " ".join(filter(None, map(status.get, ["status", "current_step_name", "compensation"])))


def families(queuety):
    """Every run, oldest first, by its condition: the name of the run at the top, up to any dot."""
    found, names = {}, {}
    for run in reversed(queuety.list_workflows(limit=ALL)):
        name = names[run.workflow_id] = names.get(run.parent_workflow_id) or run.name.partition(".")[0]
        found.setdefault(name, []).append(run)
    return found


class Scene:
    """``run`` is the main run. The argument ``on`` picks the newest other run with that item instead."""

    def __init__(self, queuety, directory, name, run=None, *, kit=None, after=None, earlier_calls=0):
        """A scene of replays is all the runs with an id above ``after``. It ignores ``earlier_calls``."""
        self.queuety, self.name, self.run, self.kit, self.after = queuety, name, run, kit, after
        self.condition = CONDITIONS[name]
        self.effects, self.gates = EffectLog(Path(directory)), Gates(Path(directory))
        self.faults = Faults(Path(directory))
        self.parts = later_conditions.Parts(queuety, name)
        self.earlier_calls, self.notes = earlier_calls, []

    def workflow(self):
        flow = self.condition.flow
        return flow(self.parts) if flow else _first_workflows(self.queuety)[self.name]

    def arrange(self, stage):
        if stage == self.condition.when:
            self.condition.setup(self)
        if stage in self.condition.later:
            self.condition.later[stage](self)
        return self

    def move_on(self):
        condition = self.condition
        then = condition.then if self.after is None or condition.replayed is None else condition.replayed
        if callable(then):
            then(self)
        elif then:
            self.do(*then)

    def family(self):
        if self.after is None:
            return families(self.queuety)[self.name]
        return [run for run in self.queuety.list_workflows()[::-1] if run.workflow_id > self.after]

    def find(self, on):
        def newest():
            others = (run.workflow_id for run in self.family()[::-1] if run.workflow_id != self.run)
            return next((run for run in others if self.status(run).state.get("item") == on), None)

        return self.run if on is None else self.until(newest, f"a run with the item {on}")

    def status(self, run):
        return self.queuety.workflow_status(run)

    def calls(self):
        """Of any run's handlers."""
        return self.effects.all()[self.earlier_calls :]

    def until(self, condition, what):
        def check():
            if self.kit:
                self.kit.drain()
            return condition()

        return wait_for(check, 1 if self.kit else PATIENCE_SECONDS, f"{what} in {self.name}", interval=0.05)

    def dispatch(self, flow=None, *, in_transaction=False, headers=None, **payload):
        with self._options(in_transaction) as options:
            if headers:
                options["headers"] = headers
            return (flow or self.workflow()).dispatch({**self.condition.payload, **payload}, **options)

    @contextmanager
    def _options(self, in_transaction):
        if not in_transaction:
            yield {}
            return
        engine = sqlalchemy.create_engine(self.queuety.app.conf.queuety_url, poolclass=sqlalchemy.NullPool)
        with engine.begin() as connection:
            yield {"connection": connection}

    # Each of the rest returns the scene.

    def start(self, flow=None, **options):
        """The first run to be started is the main one."""
        run = self.dispatch(flow, **options)
        self.run = self.run or run
        return self

    def do(self, method, *args, on=None, in_transaction=False, **kwargs):
        with self._options(in_transaction) as options:
            getattr(self.queuety, method)(self.find(on), *args, **kwargs, **options)
        return self

    def go(self, on=None):
        return self.do(*conditions.GO, on=on)

    def cancel(self, on=None):
        return self.do(*conditions.CANCEL, on=on)

    def retry(self, on=None):
        return self.do(*conditions.RETRY, on=on)

    def reach(self, start_of_place, on=None):
        run = self.find(on)
        self.until(lambda: place(plain(self.status(run))).startswith(start_of_place), start_of_place)
        return self

    def called(self, handler, on=None):
        call = self.find(on), handler
        self.until(
            lambda: call in ((one.workflow_id, one.name) for one in self.calls()), f"a call of {handler}"
        )
        return self

    def has_runs(self, count):
        self.until(lambda: len(self.family()) >= count, f"{count} runs")
        return self

    def finished(self, on=None):
        self.queuety.wait_until_finished(self.find(on), PATIENCE_SECONDS)
        return self

    def hold(self, gate):
        self.gates.hold(gate)
        return self

    def release(self, gate):
        self.gates.release(gate)
        return self

    def note(self, value):
        """Make a value part of the outcome."""
        self.notes.append(value)
        return self

    def fork(self):
        """The copy becomes the main run."""
        self.run = self.queuety.fork_workflow(self.run)
        return self

    def replay(self):
        """The copy becomes the main run."""
        self.run = self.queuety.replay_workflow(self.queuety.export_workflow(self.run))
        return self
