from contextvars import ContextVar

import pytest

from queuety_celery import DefinitionError, PermanentError


def test_it_surrounds_every_handler_call_in_order_and_ends_before_the_step_is_recorded(desk):
    story = []

    def named(name):
        def around(context):
            story.append(f"{name} enters {context.task_name}")
            yield
            kinds = [event.kind for event in desk.queuety.workflow_timeline(context.workflow_id)]
            story.append(f"{name} leaves after {kinds.count('step_completed')}")

        return around

    desk.queuety.middleware(named("outer"))
    desk.queuety.middleware(named("inner"))
    desk.cancel(desk.settled(desk.flow("a", undoable=True).wait_for_signal("never")))

    assert story[:4] == [
        "outer enters desk.a",
        "inner enters desk.a",
        "inner leaves after 0",
        "outer leaves after 0",
    ]
    assert story[4] == "outer enters desk.a.compensate"


@pytest.mark.parametrize("as_task", [False, True])
def test_it_sees_the_handlers_error_and_cannot_hide_it(desk, as_task):
    seen = []

    @desk.queuety.middleware
    def swallow(context):
        try:
            yield
        except ValueError as error:
            seen.append(str(error))

    def fail(state=None):
        raise ValueError("declined")

    handler = (
        desk.queuety.task_step(desk.queuety.app.task(fail, shared=False))
        if as_task
        else desk.queuety.handler(fail)
    )
    status = desk.run(desk.queuety.workflow("failing").max_attempts(2).then(handler))

    assert (status.error, seen) == ("ValueError: declined", ["declined"] * (1 if as_task else 2))


def test_its_own_error_fails_the_attempt(desk):
    @desk.queuety.middleware
    def commit(context):
        yield
        if context.attempt == 1:
            raise ConnectionError("could not commit")

    run = desk.run(desk.queuety.workflow("flow").then(desk.queuety.handler(name="a")(lambda state: None)))
    events = desk.queuety.workflow_timeline(run.workflow_id)
    assert [(event.kind, event.error) for event in events if event.attempt] == [
        ("attempt_failed", "ConnectionError: could not commit"),
        ("step_completed", None),
    ]


def test_what_it_sets_reaches_async_handlers_and_streams(desk):
    tenant = ContextVar("tenant")

    @desk.queuety.middleware
    def enter(context):
        token = tenant.set(context.headers["tenant"])
        yield
        tenant.reset(token)

    async def read(state):
        return {"read": tenant.get()}

    def stream(state):
        yield tenant.get()

    flow = desk.queuety.workflow("flow").then(desk.queuety.handler(read)).then(desk.queuety.handler(stream))
    assert desk.finish(flow.dispatch(headers={"tenant": "acme"})).state == {
        "read": "acme",
        "1_chunks": ["acme"],
    }


@pytest.mark.parametrize("yields", [0, 2])
def test_one_that_does_not_yield_once_is_named(desk, yields):
    @desk.queuety.middleware
    def odd(context):
        yield from range(yields)

    assert "odd must yield exactly once" in desk.run(desk.flow("a")).error


def test_only_a_generator_is_taken(desk):
    def refuse(context):
        raise PermanentError

    with pytest.raises(DefinitionError, match="yields once"):
        desk.queuety.middleware(refuse)
