"""``check()`` finds each kind of planted mistake, and nothing in a correct workflow."""

import functools
import random
from contextlib import ContextDecorator, nullcontext

import pytest
from celery import Celery

from queuety_celery import END, Limit, Queuety
from tests.proof import money, workload
from tests.support.cli import cli


@pytest.fixture
def queuety():
    return Queuety(Celery("checked", set_as_current=False))


class Atomic(nullcontext, ContextDecorator): ...


def no_arguments(): ...
def one(state): ...
def two(state, data): ...
def three(state, item, index): ...
def needs_a_keyword(state, *, currency): ...


@Atomic()
def wrapped(order, amount): ...


def streams(state):
    yield "word"


def misspells(state):
    if state["rush"]:
        return {"_next_step": "shipp" if state["paid"] else END}
    return None


def always_jumps(state):
    return {"_next_step": "ship"}


class Handles:
    def handle(self, state): ...


class NeedsAClient:
    def __init__(self, client): ...
    def handle(self, state): ...


def problems(queuety, *builds):
    for target in (
        no_arguments,
        one,
        two,
        three,
        needs_a_keyword,
        wrapped,
        streams,
        misspells,
        always_jumps,
        Handles,
        NeedsAClient,
    ):
        queuety.handler(target)
    for number, build in enumerate(builds):
        queuety.register_workflow(
            build(queuety.workflow(f"flow{number}"), queuety.workflow("inner")).then(one, "last")
        )
    return queuety.check()


@pytest.mark.parametrize(
    ("build", "step", "words"),
    [
        (lambda flow, _: flow.then(no_arguments, "a"), "a", "called with (state)"),
        (lambda flow, _: flow.then(needs_a_keyword, "a"), "a", "'currency'"),
        (lambda flow, _: flow.then(wrapped, "a"), "a", "'amount'"),
        (lambda flow, _: flow.for_each("items", one, name="a"), "a", "(state, item, index)"),
        (lambda flow, _: flow.for_each("items", three, reducer=one, name="a"), "a", "(state, aggregate)"),
        (lambda flow, _: flow.parallel([one, three], "a"), "a", "As a branch"),
        (lambda flow, _: flow.then(one, "a").compensate_with(two), "a", "As a compensation"),
        (lambda flow, _: flow.wait_for_signal("go", name="a", reminders={5: two}), "a", "As a reminder"),
        (lambda flow, _: flow.on_signal("go", one), None, "(state, data)"),
        (lambda flow, _: flow.on_failure(two), None, "on_failure"),
        (lambda flow, _: flow.choose(two, {1: END}, "last", name="a"), "a", "As a condition"),
        (lambda flow, _: flow.for_each("items", Handles, name="a"), "a", "handle_item(state, item, index)"),
        (lambda flow, _: flow.then(NeedsAClient, "a"), "a", "'client'"),
        (lambda flow, _: flow.parallel([streams], "a"), "a", "cannot stream"),
        (lambda flow, _: flow.then(misspells, "a").then(one, "ship"), "a", "unknown step 'shipp'"),
        (lambda flow, _: flow.parallel([always_jumps], "a").then(one, "ship"), "a", "a branch cannot jump"),
        (lambda flow, _: flow.then(f"{__name__}.thre", "a"), "a", f"Did you mean {__name__}.three?"),
        (lambda flow, inner: flow.parallel([inner.then(two, "b")]), "b", "In 'inner'"),
        (
            lambda flow, inner: flow.then(one, "a").on_error(KeyError, inner.then(two, "b")),
            "a.inner.b",
            "(state)",
        ),
    ],
)
def test_a_planted_mistake_is_found_once(queuety, build, step, words):
    (problem,) = problems(queuety, build)

    assert (problem.workflow, problem.step) == ("flow0", step)
    assert words in problem.message


def test_a_limit_that_would_wait_for_itself_is_found(queuety):
    limit = Limit("bank", concurrency=1)
    queuety.handler(name="limited", limits=[limit])(lambda state: None)

    (problem,) = problems(queuety, lambda flow, _: flow.then("limited").with_limit(limit))

    assert "'bank'" in problem.message


def test_a_shared_handlers_jump_counts_where_it_may_be_taken(queuety):
    found = problems(
        queuety,
        lambda flow, _: flow.then(misspells).then(always_jumps).then(one, "shipp").then(one, "ship"),
        lambda flow, _: flow.then(misspells, "sometimes").then(always_jumps, "always"),
    )

    assert [(one.workflow, one.step) for one in found] == [("flow1", "always")]


def test_unusual_handlers_and_other_code_bases_names_raise_no_alarm(queuety):
    def injecting(function):
        return functools.wraps(function)(lambda state: function(state, "client"))

    @injecting
    def injected(state, client):
        def inner():
            return {"_next_step": "nowhere"}

        return {"note": inner(), "nested": {"_next_step": "nowhere"}}

    class Streams:
        def stream(self, state, chunks):
            yield "word"

    class Static:
        handle = staticmethod(one)
        handle_item = classmethod(lambda cls, state, item, index: None)

    class Callable:
        def __call__(self, state, extra=None): ...

    @queuety.app.task(shared=False)
    def task(item): ...

    targets = [
        injected,
        Streams,
        Static,
        Callable(),
        functools.partial(two, data=1),
        lambda *any_number: None,
        dict.copy,
    ]
    names = [f"unusual{number}" for number in range(len(targets))]
    for name, target in zip(names, targets, strict=True):
        queuety.handler(name=name)(target)

    def build(flow, _):
        for name in (*names, "billing.charge", "charge"):
            flow = flow.then(name)
        return flow.then(streams).for_each("items", Static).for_each("items", queuety.task_step(task))

    assert problems(queuety, build) == []


def test_the_generated_workflows_raise_no_alarm(queuety):
    chance = random.Random(1)
    workload.register(queuety, None)
    money.register(queuety, None)
    for number in range(100):
        queuety.register_workflow(workload.build(queuety, workload.random_recipe(chance, None)))
        queuety.register_workflow(money.build(queuety, money.random_recipe(chance, number, overruns=True)))

    assert queuety.check() == []


def test_the_command_prints_them_and_exits_with_1(queuety):
    cli(queuety, "check")
    problems(queuety, lambda flow, _: flow.then(two, "a"))

    assert cli(queuety, "check", expect=1).output.startswith("flow0, step 'a': As a step")
