"""What every step kind owes its run. A new kind needs only a row in ``KINDS``."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from queuety_celery import END, NEXT, InvalidTransition
from queuety_celery.steps.base import Step
from queuety_celery.steps.canvas import Group, Task
from tests.app import basic, fanning, nesting, order
from tests.engine.test_deadlines import expire_when, retry_until_completed
from tests.support.registration import name_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")


@dataclass(frozen=True)
class Work:
    """Calls a handler that the gate and the fault "charge" steer."""

    add: Callable
    charges = 1
    finishes_after_a_stop = True

    def build(self, site, flow, *, held=False, failing=False):
        """The flow with the step added, and its payload. A held step lasts until ``let_go``."""
        if held:
            site.gates.hold("charge")
        if failing:
            site.faults.inject("charge", permanent=True)
        return self.add(flow), {"items": ["charge"]}

    def is_held(self, site, run):
        return site.effects.of(run, "charge")

    def let_go(self, site, run):
        site.gates.release_all()
        site.faults.mend("charge")


class Child(Work):
    charges = 0
    finishes_after_a_stop = False

    def build(self, site, flow, **how):
        child = site.queuety.workflow("child").then(order.charge)
        return Work(lambda flow: self.add(flow, child)).build(site, flow, **how)

    def is_held(self, site, run):
        details = site.status(run).wait_details
        return details and site.effects.of(int(details["remaining"][0]), "charge")


@dataclass(frozen=True)
class Wait:
    """Ends by something from outside, and fails by its timeout."""

    add: Callable
    signals: tuple = ()
    charges = 0
    finishes_after_a_stop = False

    def build(self, site, flow, *, held=False, failing=False):
        other = site.queuety.workflow("other").wait_for_signal("go").dispatch()
        return self.add(flow, timeout=0.05 if failing else 3600), {"other": other}

    def is_held(self, site, run):
        return site.status(run).status.startswith("waiting_for")

    def let_go(self, site, run):
        status = site.status(run)
        site.queuety.signal(status.state["other"], "go")
        site.finish(status.state["other"])
        is_over = status.status == "cancelled" or status.compensation is not None
        for name in self.signals:
            with pytest.raises(InvalidTransition) if is_over else nullcontext():
                site.queuety.signal(run, name)


@dataclass(frozen=True)
class Unattended:
    """Nothing outside can hold it up or make it fail, so the step before it is held instead."""

    add: Callable
    charges = 0
    finishes_after_a_stop = False

    def build(self, site, flow, *, held=False):
        if held:
            site.gates.hold("reserve")
        return self.add(flow, site.queuety.workflow("child").then(basic.do_nothing)), {"items": [1]}

    def is_held(self, site, run):
        return site.effects.of(run, "reserve")

    def let_go(self, site, run):
        site.gates.release_all()


KINDS = {
    "then": Work(lambda flow: flow.then(order.charge)),
    "stream": Work(lambda flow: flow.then(nesting.charge_as_stream)),
    "parallel": Work(lambda flow: flow.parallel([order.charge])),
    "for_each": Work(lambda flow: flow.for_each("items", fanning.shout)),
    "task": Work(lambda flow: flow._add(Task, None, handler=name_of(order.charge))),
    "group": Work(lambda flow: flow._add(Group, "items", shapes=[name_of(fanning.shout)])),
    "repeat": Work(lambda flow: flow.repeat_until("reserve", condition=nesting.charge_as_condition)),
    "run_workflow": Child(lambda flow, child: flow.run_workflow("1", child)),
    "choose": Work(lambda flow: flow.choose(order.charge, {"never": END}, otherwise=NEXT)),
    "goto": Unattended(lambda flow, _: flow.goto(NEXT)),
    "delay": Unattended(lambda flow, _: flow.delay(0.02)),
    "start_workflows": Unattended(lambda flow, child: flow.start_workflows("items", child)),
    "signal": Wait(lambda flow, **wait: flow.wait_for_signal("a", **wait), ("a",)),
    "signals": Wait(lambda flow, **wait: flow.wait_for_signals(["a", "b"], **wait), ("a", "b")),
    "approval": Wait(lambda flow, **wait: flow.wait_for_approval(**wait), ("approval",)),
    "input": Wait(lambda flow, **wait: flow.wait_for_input(**wait), ("input",)),
    "decision": Wait(lambda flow, **wait: flow.wait_for_decision(**wait), ("rejected",)),
    "workflows": Wait(lambda flow, **wait: flow.wait_for_workflow("other", **wait)),
}


def every_kind(but=()):
    rows = {name: kind for name, kind in KINDS.items() if not isinstance(kind, but)}
    return pytest.mark.parametrize("kind", rows.values(), ids=list(rows))


def saga(site, kind, **how):
    """Reserve, the step under test, and ship. The step is undone by ``refund``."""
    flow = site.queuety.workflow("contract").then(order.reserve, "reserve").compensate_with(order.release)
    flow, payload = kind.build(site, flow, **how)
    flow = flow.compensate_with(order.refund).then(order.ship).compensate_with(order.recall)
    return flow.on_cancel(order.apologise), payload


def start_held(site, kind, flow, payload):
    run = flow.dispatch(payload)
    wait_for(lambda: kind.is_held(site, run))
    return run


def up_to_the_step(kind):
    return ["reserve", *["charge"] * kind.charges]


def undone_after_a_stop(kind):
    return [*up_to_the_step(kind), *["refund"] * kind.finishes_after_a_stop, "release"]


def compensation_after_a_stop(kind):
    """The child has charged, and has no refund of its own. It did not complete, so its parent's is held."""
    return "failed" if isinstance(kind, Child) else "completed"


def test_every_registered_kind_has_a_row():
    # Nothing follows a restart, and nothing before it is undone, so it has the tests of rounds instead.
    assert set(Step._kinds) - set(KINDS) == {"restart"}


@every_kind()
def test_a_later_failure_compensates_the_step_with_its_snapshot(site, kind):
    site.faults.inject("ship", permanent=True)
    flow, payload = saga(site, kind, held=True)
    run = start_held(site, kind, flow.compensate_on_failure(), payload)
    kind.let_go(site, run)
    status = site.finish(run)

    assert (status.status, status.compensation) == ("failed", "completed")
    assert site.effects.names(run) == [*up_to_the_step(kind), "ship", "refund", "release"]
    [ship], [refund] = site.effects.of(run, "ship"), site.effects.of(run, "refund")
    if kind is KINDS["for_each"]:
        assert refund.details["state"]["1_results"].pop("in_doubt") == []
    assert refund.details["state"] == ship.details["state"]


@every_kind()
def test_a_pause_holds_back_the_next_step_and_resuming_repeats_nothing(site, kind):
    run = start_held(site, kind, *saga(site, kind, held=True))
    site.queuety.pause_workflow(run)
    site.queuety.resume_workflow(run)
    site.queuety.pause_workflow(run)
    kind.let_go(site, run)
    site.wait_until_idle(run)
    assert site.status(run).status == "paused"
    assert not site.effects.of(run, "ship")
    site.queuety.resume_workflow(run)
    status = site.finish(run)

    assert (status.status, status.budget["transitions"]) == ("completed", 3)
    assert site.effects.names(run) == [*up_to_the_step(kind), "ship"]


@every_kind(but=Unattended)
def test_a_retry_goes_on_from_the_failed_step(site, kind):
    flow, payload = saga(site, kind, failing=True)
    run = flow.dispatch(payload)
    failed = site.finish(run)
    kind.let_go(site, run)
    site.queuety.retry_workflow(run)

    assert (failed.status, failed.current_step, failed.compensation) == ("failed", 1, None)
    assert site.finish(run).status == "completed"
    assert site.effects.names(run) == ["reserve", *["charge"] * kind.charges * 2, "ship"]


@every_kind()
def test_cancelling_undoes_what_was_done_and_goes_no_further(site, kind):
    run = start_held(site, kind, *saga(site, kind, held=True))
    site.queuety.cancel_workflow(run)
    kind.let_go(site, run)
    status = site.finish(run)

    assert (status.status, status.compensation) == ("cancelled", compensation_after_a_stop(kind))
    assert site.effects.names(run) == [*undone_after_a_stop(kind), "apologise"]


@every_kind()
def test_a_deadline_fails_the_run_and_compensates(site, kind):
    flow, payload = saga(site, kind, held=True)
    run = expire_when(site, flow.compensate_on_failure(), lambda run: kind.is_held(site, run), payload)
    kind.let_go(site, run)
    status = site.finish(run)

    assert (status.status, status.compensation) == ("failed", compensation_after_a_stop(kind))
    assert site.effects.names(run) == undone_after_a_stop(kind)


@every_kind()
def test_a_retry_after_a_deadline_repeats_nothing(site, kind):
    flow, payload = saga(site, kind, held=True)
    run = expire_when(site, flow, lambda run: kind.is_held(site, run), payload)
    kind.let_go(site, run)

    assert retry_until_completed(site, run).budget["transitions"] == 3
    assert site.effects.names(run) == [*up_to_the_step(kind), "ship"]
