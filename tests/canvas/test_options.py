"""Celery's options are honoured or refused, on a signature, a task or a route."""

from datetime import timedelta

import pytest
from celery import Task, chain, chord, exceptions, group
from kombu.common import Broadcast

from queuety_celery import DefinitionError


def test_the_signature_outranks_the_task_and_the_task_its_route(shop):
    shop.app.conf.task_routes = {"*": {"queue": "routed", "priority": 1}}
    a, b = shop.echo("a"), shop.echo("b", queue="own", priority=2)

    shop.ended(a.s() | b.s() | b.s().set(queue="set", priority=3))

    assert [(one.queue, one.priority) for one in shop.sent] == [("routed", "1"), ("own", "2"), ("set", "3")]


def test_maps_and_chunks_go_where_their_task_is_routed(shop):
    shop.app.conf.task_routes = {"a": "routed"}
    a = shop.echo("a")

    shop.ended(a.map(n for n in range(1)) | a.starmap([(1,)]) | a.chunks([(1,), (2,)], 1))

    assert [one.queue for one in shop.sent] == ["routed"] * 4


def test_options_of_a_call_go_to_a_chains_first_task_and_all_through_a_chord(shop):
    a = shop.echo("a")

    shop.ended(a.s() | a.s(), queue="first")
    shop.ended(chord([a.s(), a.s()], a.s()), queue="all")

    assert [one.queue for one in shop.sent] == ["first", "celery", "all", "all", "all"]
    assert {one.priority for one in shop.sent} == {"none"}


def test_a_priority_is_inherited_if_the_app_says_so(shop):
    shop.app.conf.task_inherit_parent_priority = True
    a = shop.echo("a")

    shop.ended(a.s().set(priority=3) | a.s() | group(a.s(), a.s()))

    assert [one.priority for one in shop.sent] == ["3"] * 4


def test_a_router_sees_the_result_of_the_task_before_and_its_error_fails_only_that_task(shop):
    shop.app.conf.task_routes = [
        lambda name, args, kwargs, options, task=None: {"x": "qx", "a": "qa"}[args[0]]
    ]
    a, b = shop.echo("a"), shop.echo("b")

    result = shop.ended(a.s("x") | b.s() | a.s())

    assert [one.queue for one in shop.sent] == ["qx", "qa"]
    assert (type(result.result), shop.status(result.workflow_id).current_step_name) == (KeyError, "a#2")


def test_a_countdown_runs_from_the_tasks_turn_and_an_eta_is_a_moment(shop):
    a, began = shop.echo("a"), shop.now

    shop.ended(
        a.s().set(countdown=3600) | a.s().set(countdown=3600) | a.s().set(eta=began + timedelta(days=30))
    )

    assert [round((one.at - began) / timedelta(hours=1)) for one in shop.sent] == [1, 2, 720]


def test_the_countdowns_of_a_large_group_run_together(shop, monkeypatch):
    monkeypatch.setattr("queuety_celery.engine.visits.fan_out._DEFAULT_WINDOW", 2)
    monkeypatch.setattr("queuety_celery.engine.visits.fan_out._LEAST_WINDOW_OF_BATCHES", 2)
    a, began = shop.echo("a"), shop.now

    shop.ended(group(a.s() for _ in range(5)), countdown=3600)

    assert [round((one.at - began) / timedelta(hours=1)) for one in shop.sent] == [1] * 5


@pytest.mark.parametrize("expires", [60, "moment"])
def test_a_task_that_has_expired_is_revoked_and_calls_no_errback(shop, expires):
    late = shop.echo("a").s().set(countdown=120, expires=shop.now if expires == "moment" else expires)

    result = shop.ended(late.on_error(shop.echo("e").s()) | shop.echo("b").s())

    assert (result.state, shop.seen) == ("REVOKED", [])
    with pytest.raises(exceptions.TaskRevokedError):
        result.get()


@pytest.mark.parametrize(("rate", "seconds"), [("1/m", 180), ("0.5/s", 6), ("2.5/h", 4320)])
def test_a_rate_limit_holds(shop, rate, seconds):
    a = shop.echo("a", rate_limit=rate)

    shop.ended(group(a.s() for _ in range(4)))

    assert (shop.sent[-1].at - shop.sent[0].at).total_seconds() >= seconds - 0.1
    assert [limit.name for limit in shop.queuety.list_limits()] == ["task:a"]


def test_the_request_has_the_id_the_headers_and_the_stamps(shop):
    @shop.task(bind=True)
    def look(self):
        request = self.request
        return [
            request.id,
            request.headers,
            request.tenant,
            request.stamps,
            request.is_eager,
            request.called_directly,
        ]

    signature = look.s().set(task_id="mine", headers={"own": 1})
    signature.stamp(batch="7")

    assert shop.ended(signature, headers={"tenant": "acme"}).get() == [
        "mine",
        {"tenant": "acme", "own": 1},
        "acme",
        {"batch": "7"},
        False,
        False,
    ]


class SendsItself(Task):
    def apply_async(self, *args, **kwargs):
        return super().apply_async(*args, **kwargs)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda shop, a: a.s() | a.s().set(colour="red"), "'colour'"),
        (lambda shop, a: a.s() | a.s().set(priority="high"), "priority"),
        (lambda shop, a: a.s() | a.s().set(eta=5), "eta"),
        (lambda shop, a: a.s() | a.s().set(countdown="soon"), "countdown"),
        (lambda shop, a: a.s() | a.s().set(queue="everyone"), "broadcast"),
        (lambda shop, a: a.s() | shop.echo("b", base=SendsItself).s(), "apply_async"),
        (lambda shop, a: chord([a.s()]), "no body"),
        (lambda shop, a: chain(), "empty chain"),
        (lambda shop, a: a, "a signature"),
        (lambda shop, a: (a.s() | a.s()).set(compensate=a.s()), "compensate="),
        (lambda shop, a: a.s().set(compensate=a.s() | a.s()), "one task"),
        (lambda shop, a: a.s().set(link=a.s().set(compensate=a.s())), "link="),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_anything_runs(shop, make, named):
    shop.app.conf.task_queues = [Broadcast("everyone")]

    with pytest.raises(DefinitionError, match=named):
        shop.durable(make(shop, shop.echo("a"))).delay()

    assert shop.queuety.list_workflows() == []


def test_wrong_arguments_and_a_task_id_are_refused_by_the_call(shop):
    @shop.app.task(shared=False)
    def typed(number):
        return number

    with pytest.raises(TypeError, match="number"):
        shop.durable(typed.s()).delay()
    with pytest.raises(DefinitionError, match="idempotency_key"):
        shop.durable(typed.s(1)).apply_async(task_id="mine")
    with pytest.raises(DefinitionError, match="first argument"):
        shop.durable(typed.s(1).set(compensate=typed.s(1))).delay()


def test_nesting_past_the_limit_is_refused(shop):
    a = shop.echo("a")
    canvas = a.s()
    canvas.link(canvas)

    with pytest.raises(DefinitionError, match="20 deep"):
        shop.durable(canvas).delay()
