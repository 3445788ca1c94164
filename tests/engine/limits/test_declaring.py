import pytest

from queuety_celery import DefinitionError, Limit, QueuetyError

ONE = Limit("one", concurrency=1)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({}, "limits nothing"),
        ({"concurrency": 0}, "at least 1"),
        ({"concurrency": True}, "whole number"),
        *(({"rate": rate}, "such as") for rate in ("10/d", "0/s", "-1/s", "2.5/s", "ten", "", True, "1e9/s")),
        ({"concurrency": 1, "per": ""}, "per must be"),
        ({"concurrency": 1, "fair_by": ()}, "fair_by must be"),
    ],
)
def test_a_wrong_option_is_named(options, says):
    with pytest.raises(DefinitionError, match=says):
        Limit("wrong", **options)


@pytest.mark.parametrize("rate", ["10/s", "10", 10, " 10 / s "])
def test_a_rate_is_spelled_as_celery_spells_it(rate):
    assert Limit("a", rate=rate).rate == "10/s"


def test_two_declarations_of_one_name_must_agree(desk):
    queuety = desk.queuety
    queuety.handler(name="a", limits=[Limit("one", concurrency=1, per=("shop",))])(print)
    queuety.workflow("same").with_limit(Limit("one", concurrency=1, per="shop"))

    with pytest.raises(DefinitionError, match="declared twice"):
        queuety.handler(name="b", limits=[ONE])(repr)
    with pytest.raises(DefinitionError, match="declared twice"):
        queuety.workflow("other").with_limit(ONE)
    assert queuety._registry.get("b") is None


def test_task_step_takes_a_handlers_options_once(desk):
    queuety = desk.queuety

    @queuety.app.task(name="add", shared=False)
    def task(x):
        return x + 1

    step = queuety.task_step(task, "y", limits=[ONE], max_attempts=7)

    assert queuety.task_step(task, "y", max_attempts=7, limits=(ONE,)) is step
    for others in ({}, {"limits": [ONE]}):
        with pytest.raises(DefinitionError, match="other options"):
            queuety.task_step(task, "y", **others)
    with pytest.raises(DefinitionError, match="no handler option"):
        queuety.task_step(task, "z", limit=ONE)
    queuety.set_limit("one", concurrency=0)
    run = desk.settled(queuety.workflow("sum").then(step), {"x": 1})
    assert desk.status(run).waiting_for == ["one"]
    queuety.set_limit("one")
    assert desk.finish(run).state["y"] == 2


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda flow: flow.with_limit(Limit("r", rate="1/s"), "skip"), "needs a concurrency"),
        (lambda flow: flow.with_limit(ONE, "drop"), "when_full must be"),
        (lambda flow: flow.with_limit("one"), "must be a Limit"),
        (
            lambda flow: flow.with_limit(ONE, "skip").with_limit(Limit("b", concurrency=1), "replace"),
            "Only one",
        ),
        (lambda flow: flow.run_workflow("child", flow.with_limit(ONE, "skip")), "only a dispatch"),
        (lambda flow: flow.for_each("items", flow.debounce("k", 1)), "only a dispatch"),
        (lambda flow: flow.goto(flow.with_limit(ONE)), "sets with_limit"),
        (lambda flow: flow.debounce("k", 1).idempotency_key("k"), "cannot have both"),
        (lambda flow: flow.debounce(7, 1), "key must be text"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(desk, build, says):
    with pytest.raises(DefinitionError, match=says):
        build(desk.flow("a"))


def test_a_run_whose_own_work_needs_its_limit_is_refused_at_dispatch(desk):
    queuety = desk.queuety
    queuety.handler(name="inner", limits=[ONE])(print)
    outer, child = desk.flow("a").with_limit(ONE), desk.flow("b").with_limit(ONE)
    nested = [
        outer.then("inner"),
        outer.compensate_with("inner"),
        outer.run_workflow("child", child),
        outer.for_each("items", desk.flow("b").run_workflow("grandchild", child)),
        outer.parallel([queuety.workflow("leg").then("inner")]),
        outer.start_agents("items", child).wait_for_agents(),
    ]

    for flow in nested:
        with pytest.raises(DefinitionError, match=r"'one'.* for ever"):
            flow.dispatch({"items": [1]})
    assert queuety.list_workflows() == []
    started = desk.run(outer.start_workflows("items", child), {"items": [1]}).state["started_workflow_ids"]
    assert desk.finish(started[0]).status == "completed"


def test_set_limit_names_the_limits_that_there_are(desk):
    desk.flow("a").with_limit(ONE)

    with pytest.raises(QueuetyError, match=r"No limit is named 'won'.*: one"):
        desk.queuety.set_limit("won", concurrency=1)
    with pytest.raises(QueuetyError, match="at least 0"):
        desk.queuety.set_limit("one", concurrency=-1)
