"""Targets, detours, ``goto`` and ``choose``."""

import enum

import pytest

from queuety_celery import CANCEL, END, NEXT, DefinitionError
from queuety_celery.inspection.graph import mermaid


def detour(desk, name, *steps, **options):
    return desk.flow(*steps, after=desk.queuety.workflow(name), **options)


def handler(desk, name):
    return desk.queuety._registry.get(desk.step(name)).target


def done(desk, run):
    return [
        event.step_name for event in desk.queuety.workflow_timeline(run) if event.kind == "step_completed"
    ]


@pytest.mark.parametrize(
    ("value", "steps", "status"),
    [
        ("name", ["b"], "completed"),
        (1, ["a", "b"], "completed"),
        (False, [], "completed"),
        (None, ["undo_first", "hook"], "cancelled"),
        ("handler", ["link", "a", "b"], "completed"),
        ("builder", ["pack", "ship", "a", "b"], "completed"),
    ],
)
def test_each_kind_of_target(desk, value, steps, status):
    cases = {"name": "b", 1: NEXT, False: END, None: CANCEL, "handler": handler(desk, "link")}
    flow = desk.flow("first", undoable=True).on_cancel(desk.step("hook"))
    flow = flow.choose(("order", "way"), {**cases, "builder": detour(desk, "parcel", "pack", "ship")})

    run = desk.run(desk.flow("a", "b", after=flow), {"order": {"way": value}})

    assert (run.status, desk.names(run.workflow_id)) == (status, ["first", *steps])


@pytest.mark.parametrize(
    ("payload", "words"), [({"way": True}, "for True"), ({"way": 1.0}, "for 1.0"), ({}, "is missing")]
)
def test_a_value_without_a_case_fails_the_run(desk, payload, words):
    run = desk.run(desk.flow().choose("way", {1: NEXT}), payload)
    assert run.error.startswith("InvalidState: step 'choose'")
    assert words in run.error


def test_a_handler_chooses_and_otherwise_takes_the_rest(desk):
    size = enum.IntEnum("Size", "SMALL LARGE")
    on = desk.queuety.handler(name="size")(lambda state: size(state["size"]))
    flow = desk.flow().choose(on, {size.SMALL: detour(desk, "small", "a")}, detour(desk, "rest", "b"))

    assert [desk.run(flow, {"size": number}).state["last"] for number in (1, 2)] == ["a", "b"]


def test_one_builder_serves_twice_and_its_steps_are_undone_with_the_run(desk):
    extra = detour(desk, "extra", "x", undoable=True)
    flow = (
        desk.flow()
        .goto(extra, "one")
        .choose("way", {1: extra, 2: extra}, name="two")
        .wait_for_signal("never")
    )
    run = desk.settled(flow, {"way": 2})

    desk.cancel(run)

    assert done(desk, run) == ["one", "one.extra.x", "two", "two.extra.x"]
    assert desk.names(run) == ["x", "x", "undo_x", "undo_x"]
    assert len(set(desk.keys("x"))) == 2


def test_a_jump_looks_in_its_detour_first_and_then_outwards(desk):
    jump = desk.step("jump", {"_next_step": "last"})
    inner = desk.queuety.workflow("inner").then(jump, "jump").then(desk.step("skipped"))
    inner = inner.then(desk.step("inner_last"), "last").goto("outer_only")
    outer = desk.flow(after=desk.queuety.workflow("outer").goto(inner, "in")).then("skipped")
    outer = outer.then(desk.step("outer"), "outer_only")

    run = desk.run(desk.flow("last", after=desk.flow().goto(outer, "out")))

    assert desk.names(run.workflow_id) == ["jump", "inner_last", "outer", "last"]
    assert (run.current_step, run.current_step_name) == (run.total_steps, None)


def test_a_loop_inside_a_detour_and_a_rewind_into_it(desk):
    count = desk.step("count", lambda state: {"n": state.get("n", 0) + 1})
    loop = desk.queuety.workflow("loop").then(count, "count").repeat_until("count", "n", 3, max_iterations=2)
    run = desk.run(desk.flow("b", after=desk.flow().goto(loop, "go"))).workflow_id

    desk.queuety.rewind_workflow(run, "go.loop.count")

    assert desk.finish(run).status == "completed"
    assert desk.names(run) == ["count"] * 3 + ["b", "b"]


def test_a_fork_of_a_run_that_chose_cancel_does_not_go_on_past_that(desk):
    run = desk.run(desk.flow("ship", after=desk.flow("a", undoable=True).goto(CANCEL, "stop")))
    fork = desk.finish(desk.queuety.fork_workflow(run.workflow_id))

    assert [(one.status, one.current_step_name) for one in (run, fork)] == [("cancelled", "stop")] * 2
    assert [call.name for call in desk.calls] == ["a", "undo_a"]


def test_a_wait_times_out_into_a_detour_and_a_handler_cancels(desk):
    expire = desk.queuety.workflow("expire").then(desk.step("give_up", {"_next_step": CANCEL}))
    flow = desk.flow("a", undoable=True).wait_for_approval(timeout=60, on_timeout=expire)

    run = desk.run(desk.flow("b", after=flow))

    assert (run.status, desk.names(run.workflow_id)) == ("cancelled", ["a", "give_up", "undo_a"])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda flow, side: flow.goto("nowhere", "lost"), "step 'lost' goes"),
        (lambda flow, side: flow.goto(side.goto("nowhere", "lost"), "go"), "step 'go.side.lost' goes"),
        (lambda flow, side: flow.goto(END).goto(side), "step '2' can never be reached"),
        (
            lambda flow, side: flow.goto(side.goto(END).goto(side), "go"),
            "step 'go.side.2' can never be reached",
        ),
        (lambda flow, side: flow.goto(side.on_queue("other")), "sets on_queue"),
        (lambda flow, side: flow.goto(side.idempotency_key("k")), "sets idempotency_key"),
        (lambda flow, side: flow.goto(7), "goto's target must be"),
        (lambda flow, side: flow.choose("way", {1.5: END}), "cases must be"),
        (lambda flow, side: flow.choose((), {1: END}), "on must be"),
        (
            lambda flow, side: flow.on_error(OSError, END).on_error(ConnectionError, side),
            "of step 'a' can never be reached",
        ),
        (lambda flow, side: flow.on_error("BudgetExceeded", END), "at step 'a' cannot catch"),
        (lambda flow, side: flow.on_error(ValueError("x"), END), "at step 'a' must be"),
        (lambda flow, side: flow.goto(END, "go").on_error(OSError, END), "Step 'go' is a goto"),
        (
            lambda flow, side: flow.on_signal("x").goto(side.wait_for_signal("x", name="w"), "go"),
            "'go.side.w' waits",
        ),
        (lambda flow, side: flow.on_signal("x").on_signal("x"), "already has on_signal"),
        (lambda flow, side: flow.for_each("items", "a", item_key="seller"), "only a leg uses"),
    ],
)
def test_a_mistake_is_refused_when_the_definition_is_built(desk, build, words):
    with pytest.raises(DefinitionError, match=words):
        build(desk.flow("a"), detour(desk, "side", "x")).dispatch()


def test_on_error_needs_a_step_before_it(desk):
    with pytest.raises(DefinitionError, match="has none yet"):
        desk.flow().on_error(OSError, END)


def test_the_graph_draws_detours_error_routes_and_legs(desk):
    flow = desk.flow("a").on_error(OSError, detour(desk, "sorry", "x").goto(CANCEL))
    graph = mermaid(flow.for_each("items", detour(desk, "payout", "y"))._definition)

    for line in (
        "s0 --> s1",
        's0 -.->|"OSError"| s2',
        "s1 --> s4",
        "s2 --> s3",
        's3 -.->|"goto"| sx(("cancel"))',
        's1 -.->|"leg"| s1l0s0',
    ):
        assert line in graph
    assert "s3 -->" not in graph
