"""What a canvas returns and raises, and the values that pass through it."""

import json
import math
import sys
from datetime import datetime, timezone
from decimal import Decimal

import pydantic
import pytest
from celery import chain, chord, exceptions, group
from kombu.exceptions import EncodeError

from queuety_celery import IdempotencyConflict, InvalidPayload, QueuetyError, WorkflowNotFound
from tests.canvas.conftest import Declined


class OutOfStock(LookupError):
    def __init__(self, sku, *, left):
        super().__init__(f"{sku} is sold out")
        self.left = left


def test_a_result_answers_as_an_async_result_does(shop):
    result = shop.durable(shop.echo("a").s() | shop.echo("b").s()).delay()
    assert (result.state, result.ready(), result.result, result.id) == ("PENDING", False, None, "1")

    assert result.get(timeout=5) == "b"

    for same in (result, shop.queuety.durable_result(result.id), shop.queuety.durable_result(1)):
        assert (same.state, same.ready(), same.successful(), same.failed()) == ("SUCCESS", True, True, False)
        assert same.result == "b"
    result.revoke()
    assert (result.state, shop.status(1).name) == ("SUCCESS", "a")


def test_get_gives_up_with_celerys_timeout_and_pythons(shop):
    result = shop.durable(shop.echo("a").s()).apply_async(countdown=60)

    with pytest.raises(exceptions.TimeoutError) as caught:
        result.get(timeout=0.01)

    assert isinstance(caught.value, TimeoutError)


def test_get_raises_the_tasks_error_with_its_attributes_from_any_depth(shop):
    @shop.task
    def pick(*_):
        raise OutOfStock("A-1", left=Decimal(0))

    @shop.task(bind=True)
    def hand_on(self):
        raise self.replace(group(pick.s(), shop.echo("a").s()))

    result = shop.ended(chord([shop.echo("b").si() | hand_on.si()], shop.echo("c").s()))

    with pytest.raises(OutOfStock, match=r"^A-1 is sold out$") as caught:
        result.get()
    assert caught.value.left == Decimal(0)
    assert (result.state, result.failed()) == ("FAILURE", True)
    assert type(result.result) is type(result.get(propagate=False)) is OutOfStock


def test_a_class_that_this_process_lacks_is_made_on_its_nearest_base(shop):
    lost = type("Gone", (KeyError,), {"__module__": "elsewhere"})

    @shop.task
    def fail():
        raise lost("key")

    result = shop.ended(fail.s())
    lost.__qualname__ = "Other"

    assert (type(result.result).__name__, type(result.result).__bases__) == ("Gone", (KeyError,))


def test_a_failed_group_gives_each_members_ending_and_goes_on_from_the_failed_ones(shop):
    a, b, c = map(shop.echo, "abc")
    shop.broken = {"b"}

    result = shop.ended(group(b.s(), a.s(), a.s() | b.s() | c.s(), c.s()))

    assert [type(one) if isinstance(one, Exception) else one for one in result.get(propagate=False)] == [
        Declined,
        "a",
        Declined,
        "c",
    ]
    shop.broken, shop.seen = set(), []
    shop.queuety.retry_workflow(result.workflow_id)
    assert result.get() == ["b", "a", "c", "c"]
    assert sorted(shop.seen) == [("b",), ("b", "a"), ("c", "b")]


def test_values_come_as_json_delivers_them(shop):
    @shop.task
    def same(value):
        return value

    moment = datetime(2027, 1, 1, tzinfo=timezone.utc)
    given = {
        1: (moment, Decimal("1.10"), b"\xff"),
        "$type": math.inf,
        "_next_step": '{"__canvas__": "ignored"}',
    }

    result = shop.ended(same.s(given) | same.s() | same.s())

    assert result.get() == {"1": list(given[1]), "$type": math.inf, "_next_step": given["_next_step"]}
    assert shop.seen == [("same", result.get())] * 3


def test_a_value_that_json_lacks_is_refused_at_dispatch(shop):
    with pytest.raises(InvalidPayload, match=r"task a .* set is not JSON"):
        shop.durable(shop.echo("b").s() | shop.echo("a").s({1})).delay()

    assert shop.queuety.list_workflows() == []


def test_a_value_that_only_another_serializer_keeps_is_refused(shop):
    pickled = shop.echo("a", serializer="pickle")

    assert shop.ended(pickled.s([1])).get() == "a"
    with pytest.raises(InvalidPayload, match="pickle"):
        shop.durable(pickled.s((1,))).delay()


def test_a_result_that_json_lacks_matters_only_to_a_task_that_takes_it(shop):
    @shop.task
    def module():
        return sys

    assert shop.ended(module.s() | shop.echo("a").si()).get() == "a"
    assert shop.ended(module.s()).get() is None
    with pytest.raises(EncodeError, match="returned a module"):
        shop.ended(module.s() | shop.echo("b").s()).get()
    assert "b" not in shop.called


def test_canvases_of_one_shape_share_a_definition(shop):
    a, b = shop.echo("a"), shop.echo("b")

    runs = [
        shop.durable(chord((a.s(n) | b.s() for n in range(size)), b.s().set(countdown=size))).delay(size)
        for size in (2, 30)
    ]

    assert len({shop.status(one.workflow_id).definition_hash for one in runs}) == 1


def test_a_key_starts_one_run_and_conflicts_with_other_arguments_or_tasks(shop):
    a, b = shop.echo("a"), shop.echo("b")

    def start(canvas):
        return shop.durable(canvas, "named").apply_async(idempotency_key="k").workflow_id

    assert start(a.s(1) | a.s()) == start(a.s(1) | a.s()) == shop.queuety.find_workflow("named", "k")
    for other in (a.s(2) | a.s(), a.s(1) | b.s()):
        with pytest.raises(IdempotencyConflict):
            start(other)


def test_the_signature_is_left_as_it_was_and_can_be_started_again(shop):
    a = shop.echo("a")
    canvas = chain(a.s(), chord([a.s(n) for n in range(3)], a.s()))
    before = json.dumps(canvas)

    for _ in range(2):
        shop.ended(canvas, 1, countdown=1, link=a.s())

    assert json.dumps(canvas) == before
    assert len(shop.seen) == 12


def test_only_a_canvas_has_a_result(shop):
    run = shop.flow("a").dispatch()

    with pytest.raises(QueuetyError, match="no canvas"):
        shop.queuety.durable_result(run).get()
    with pytest.raises(WorkflowNotFound):
        shop.queuety.durable_result("seven")


def test_the_kit_fails_and_replaces_a_task(shop):
    a, b = shop.echo("a"), shop.echo("b")
    shop.replace(a, lambda number: number + 1)
    shop.fail(b, Declined("no"))

    assert shop.ended(a.s(1) | a.s()).get() == 3
    with pytest.raises(Declined, match="no"):
        shop.ended(b.s()).get()
    assert shop.seen == []


def test_an_error_that_cannot_be_made_again_keeps_its_name_its_text_and_its_base(shop):
    @shop.task
    def validate():
        pydantic.TypeAdapter(int).validate_python("seven")

    # The second is made while the class that stands in for the first is still alive.
    errors = [shop.ended(validate.s().on_error(shop.echo("errback").si())).result for _ in range(2)]

    for error in errors:
        assert (type(error).__name__, isinstance(error, ValueError)) == ("ValidationError", True)
        assert "valid integer" in str(error)
    assert shop.called == ["validate", "errback"] * 2
