import sys

import pytest

from queuety_celery import DefinitionError, Priority, QueuetyError, step_context
from tests.app import basic, order
from tests.app.order import order_saga

PRINT_HASH = """
from tests.app.order import order_saga
from tests.support.site_app import queuety

print(queuety.workflow_status(order_saga(queuety).on_queue("unserved").dispatch()).definition_hash)
"""

WRONG_CALLS = {
    "duplicate name": lambda flow: flow.then(basic.look, "a").then(basic.look, "a"),
    "name of an unnamed step": lambda flow: flow.then(basic.look).then(basic.look, "0"),
    "no handler": lambda flow: flow.then(42),
    "nothing to compensate": lambda flow: flow.compensate_with(order.refund),
    "no attempts": lambda flow: flow.max_attempts(0),
    "unknown priority": lambda flow: flow.with_priority("soon"),
    "empty queue": lambda flow: flow.on_queue(""),
    "empty key": lambda flow: flow.idempotency_key(""),
    "no steps": lambda flow: flow.dispatch(),
}


@pytest.mark.parametrize("mistake", WRONG_CALLS)
def test_a_wrong_call_is_refused_at_once(offline_queuety, mistake):
    with pytest.raises(DefinitionError):
        WRONG_CALLS[mistake](offline_queuety.workflow("wrong"))


def test_an_unregistered_handler_is_named_with_the_remedy(offline_queuety):
    def forgotten(state):
        pass

    with pytest.raises(DefinitionError, match=r"forgotten.*@queuety\.handler"):
        offline_queuety.workflow("wrong").then(forgotten)


@pytest.mark.parametrize(
    ("option", "value"),
    [("max_attempts", 0), ("backoff", "sometimes"), ("backoff", []), ("timeout", -1), ("priority", "soon")],
)
def test_a_wrong_handler_option_is_named(offline_queuety, option, value):
    with pytest.raises(DefinitionError, match=option):
        offline_queuety.handler(**{option: value})(lambda state: None)


def test_two_handlers_cannot_share_a_name(offline_queuety):
    with pytest.raises(DefinitionError, match=r"greetings\.hello"):
        offline_queuety.handler(name="greetings.hello")(lambda state: None)


def test_a_registered_handler_stays_callable(offline_queuety):
    @offline_queuety.handler
    def double(state):
        return {"count": state["count"] * 2}

    assert double({"count": 2}) == {"count": 4}


def test_there_is_no_step_context_outside_a_handler():
    with pytest.raises(QueuetyError, match="inside a handler"):
        step_context()


def test_every_call_leaves_the_builder_as_it_was(site):
    flow = site.queuety.workflow("immutable").then(basic.increment)
    longer = flow.then(basic.increment).version("2")
    keyed = flow.idempotency_key("immutable").dispatch()
    plain = site.finish(flow.dispatch())

    assert plain.workflow_id != keyed
    assert (plain.state, plain.definition_version, plain.idempotency_key) == ({"count": 1}, None, None)
    assert site.finish(longer.dispatch()).state == {"count": 2}


def test_a_run_keeps_the_definition_it_was_dispatched_with(site):
    first = site.queuety.workflow("release").then(basic.look)
    site.gates.hold("look")
    site.queuety.register_workflow(first.then(basic.increment).version("1"))
    old = site.queuety.run_workflow("release", {"count": 5})
    site.queuety.register_workflow(first.then(basic.Doubler).then(basic.increment).version("2"))
    new = site.queuety.run_workflow("release", {"count": 5})
    site.gates.release("look")

    assert (site.finish(old).state, site.status(old).definition_version) == ({"count": 6}, "1")
    assert (site.finish(new).state, site.status(new).definition_version) == ({"count": 11}, "2")


def test_an_unknown_template_is_named(offline_queuety):
    with pytest.raises(QueuetyError, match="absent"):
        offline_queuety.run_workflow("absent")


@pytest.mark.databases("mariadb")
def test_the_hash_covers_the_whole_definition_but_not_the_key(private_site):
    def hash_of(flow):
        return private_site.status(flow.dispatch()).definition_hash

    empty = private_site.queuety.workflow("hashed")
    flow = empty.then(basic.look)
    variants = [
        flow,
        private_site.queuety.workflow("renamed").then(basic.look),
        empty.then(basic.increment),
        empty.then(basic.look, "named"),
        flow.then(basic.look),
        flow.compensate_with(order.refund),
        flow.compensate_with(order.refund, partial=True),
        flow.compensate_on_failure(),
        flow.on_cancel(order.apologise),
        flow.on_queue("other"),
        flow.with_priority(Priority.HIGH),
        flow.max_attempts(9),
        flow.version("2"),
    ]

    assert len({hash_of(variant) for variant in variants}) == len(variants)
    assert len(bytes.fromhex(hash_of(flow))) == 32
    assert hash_of(flow.idempotency_key("k")) == hash_of(flow)
    assert hash_of(empty.then("tests.app.basic.look")) == hash_of(flow)
    assert hash_of(flow.with_priority("high")) == hash_of(flow.with_priority(Priority.HIGH))


@pytest.mark.databases("sqlite")
def test_the_hash_is_equal_across_processes(site):
    here = site.status(order_saga(site.queuety).on_queue("unserved").dispatch()).definition_hash

    assert site.run(sys.executable, "-c", PRINT_HASH).stdout.strip() == here
