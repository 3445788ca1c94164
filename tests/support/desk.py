"""The real engine in this process, with handlers that are made on the spot and note their calls."""

import time
from collections import namedtuple

from celery import Celery

from queuety_celery import Queuety, step_context
from queuety_celery.testing import WorkflowKit

Call = namedtuple("Call", "run name state key")


class Desk(WorkflowKit):
    def __init__(self):
        super().__init__(Queuety(Celery("desk", set_as_current=False)))
        self.app, self.calls = self.queuety.app, []
        self._interruptions = {}

    def step(self, name, output=None):
        """``output`` is a value, or a function of the handler's arguments."""

        def handle(state, *arguments):
            context = step_context()
            self.calls.append(Call(context.workflow_id, name, dict(state), context.idempotency_key))
            self._interruptions.pop(name, lambda run: None)(context.workflow_id)
            return output(state, *arguments) if callable(output) else output

        if self.queuety._registry.get(name) is None:
            self.queuety.handler(name=name, max_attempts=1)(handle)
        return name

    def flow(self, *names, undoable=False, after=None):
        """Step "a" returns ``{"a": True, "last": "a"}``, and is compensated by "undo_a"."""
        flow = after or self.queuety.workflow("desk")
        for name in names:
            flow = flow.then(self.step(name, {name: True, "last": name}), name)
            if undoable:
                flow = flow.compensate_with(self.step(f"undo_{name}"))
        return flow

    def during(self, name, action):
        """Call ``action(run)`` once, while this handler is in flight."""
        self._interruptions[name] = action

    def names(self, run):
        return [call.name for call in self.calls if call.run == run]

    def keys(self, name):
        return [call.key for call in self.calls if call.name == name]

    def status(self, run):
        return self.queuety.workflow_status(run)

    def settled(self, flow, payload=None):
        """Dispatch, and run what is due without letting time pass."""
        run = flow.dispatch(payload)
        self.drain()
        return run

    def cancel(self, run):
        self.queuety.cancel_workflow(run)
        return self.finish(run)


def overrun(seconds):
    """Ends as a handler does that is interrupted at a shorter timeout, also where pytest has the alarm."""
    time.sleep(seconds)
    raise RuntimeError("no answer")
