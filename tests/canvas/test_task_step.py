"""``task_step`` calls its task as a canvas does, and drops nothing unasked."""

import pytest
from celery import Task, exceptions

from queuety_celery import DefinitionError
from tests.canvas.conftest import Declined
from tests.canvas.test_tasks import paying


def flow(shop, task, *key, **options):
    return shop.queuety.workflow("steps").then(shop.queuety.task_step(task, *key, **options))


def test_retries_are_celerys(shop):
    paid = []
    automatic, shop.broken = shop.task(autoretry_for=(Declined,))(lambda: None), {"<lambda>"}

    assert shop.run(flow(shop, paying(shop, paid)), {"remaining": list("abcdef")}).status == "completed"
    assert shop.run(flow(shop, automatic)).status == "failed"

    assert (paid, shop.called.count("<lambda>")) == (list("abcdef"), 4)


def test_args_fill_by_position_and_kwargs_fill_the_rest(shop):
    @shop.task
    def price(net, *more, rate, **options):
        return 80

    state = {"order": {"net": 5}, "tip": 1, "rate": 2, "currency": "JPY", "other": 0}

    status = shop.run(flow(shop, price, args=[("order", "net"), "tip"], kwargs=["currency"]), state)
    shop.run(flow(shop, price, args=["tip"], kwargs=[]), state)

    assert shop.seen == [("price", 5, 1, {"rate": 2, "currency": "JPY"}), ("price", 1, {"rate": 2})]
    assert status.state["price"] == 80
    assert "state['tip']" in shop.run(flow(shop, price, args=["tip"], kwargs=[]), {"rate": 2}).error


def test_a_for_each_task_must_get_its_item(shop):
    @shop.task
    def load(shard=0):
        return shard

    workflow = shop.queuety.workflow("shards")
    with pytest.raises(DefinitionError, match=r'args=\["item"\]'):
        workflow.for_each("shards", shop.queuety.task_step(load))

    shop.run(workflow.for_each("shards", shop.queuety.task_step(load, args=["item"])), {"shards": [4, 5]})

    assert shop.seen == [("load", 4), ("load", 5)]


@pytest.mark.parametrize(
    ("body", "options", "named"),
    [
        (lambda *parts: None, {}, r"\*parts"),
        (lambda **options: None, {}, r"\*\*options"),
        (lambda one: None, {"args": ["a", "b"]}, "2 paths"),
        (lambda one: None, {"args": "a"}, "a list"),
        (lambda one: None, {"kwargs": ["other"]}, "'other'"),
    ],
)
def test_parameters_that_would_be_lost_are_refused(shop, body, options, named):
    with pytest.raises(DefinitionError, match=named):
        shop.queuety.task_step(shop.task(body), **options)


def test_a_result_that_cannot_be_stored_is_dropped_only_if_nobody_asked_for_it(shop):
    task = shop.task(lambda: object())  # noqa: PLW0108

    assert shop.run(flow(shop, task)).state == {}
    assert shop.run(flow(shop, task, "wanted")).status == "failed"


def test_the_rate_limit_the_priority_and_the_hooks_apply(shop):
    failures = []

    class Reporting(Task):
        def on_failure(self, exc, *_):
            failures.append(type(exc))

    task, shop.broken = shop.task(base=Reporting, rate_limit="1/m", priority=3)(lambda: None), {"<lambda>"}

    for _ in range(2):
        shop.run(flow(shop, task))

    first, second = shop.sent
    assert (failures, second.priority) == ([Declined] * 2, "3")
    assert (second.at - first.at).total_seconds() > 59


def test_a_replacement_gives_the_steps_or_the_branchs_result(shop):
    @shop.task
    def double(number):
        return number * 2

    @shop.task(bind=True)
    def plan(self, item):
        return self.replace(double.s(item) | double.s())

    step = shop.queuety.task_step(plan)
    workflow = flow(shop, plan, "total").then(step).for_each("items", step, "each", batch_size=2)

    state = shop.run(workflow, {"item": 1, "items": [2, 3]}).state

    assert (state["total"], state["plan"], [one["output"] for one in state["each"]["results"]]) == (
        4,
        4,
        [8, 12],
    )
    assert state.keys() == {"item", "items", "total", "plan", "each"}


@pytest.mark.parametrize(("is_saga", "status"), [(False, "completed"), (True, "cancelled")])
def test_ignore_ends_the_run_and_undoes_a_saga(shop, is_saga, status):
    @shop.task
    def ignore():
        raise exceptions.Ignore

    workflow = shop.flow("b", after=shop.flow("a", undoable=True).then(shop.queuety.task_step(ignore)))

    ended = shop.run(workflow.compensate_on_failure() if is_saga else workflow)

    assert (ended.status, shop.names(ended.workflow_id)) == (status, ["a", "undo_a"] if is_saga else ["a"])


def test_a_correction_to_the_state_outranks_the_arguments_of_a_retry(shop):
    @shop.task(bind=True)
    def pay(self, card, payees):
        if card == "bad" and self.request.retries:
            raise Declined
        return self.retry(kwargs={"card": card, "payees": payees[1:]}) if payees[1:] else None

    run = shop.run(flow(shop, pay), {"card": "bad", "payees": ["ann", "bob"]}).workflow_id
    shop.queuety.update_state(run, {"card": "good"})
    shop.queuety.retry_workflow(run)

    assert shop.finish(run).status == "completed"
    assert shop.seen[-1] == ("pay", {"card": "good", "payees": ["bob"]})
