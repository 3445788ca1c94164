"""``on_error``, the attempts before it, and the hooks of a run that fails or completes."""

import pytest

from queuety_celery import END, NEXT, PermanentError, RetryAfter, step_context
from tests.support.desk import Desk, overrun


class Declined(ConnectionError):
    pass


def sorry(desk, name="sorry"):
    return desk.flow(name, after=desk.queuety.workflow(name))


def noting_errors(desk, name, seen):
    return desk.step(name, lambda state: seen.append(step_context().error))


@pytest.mark.parametrize("errors", [Declined, OSError, "Declined", "OSError", (KeyError, "Declined")])
def test_a_class_or_a_name_catches_and_the_first_route_wins(desk, errors):
    flow = desk.flow("charge").on_error(KeyError, END).on_error(errors, sorry(desk), error_key="why")
    desk.fail("charge", Declined("no funds: sorry"))

    run = desk.run(desk.flow("after", after=flow.on_error(Exception, END)))

    assert (run.status, run.error, desk.names(run.workflow_id)) == ("completed", None, ["sorry", "after"])
    assert run.state["why"] == {"type": "Declined", "message": "no funds: sorry", "step": "charge"}
    assert desk.queuety.workflow_state_at(run.workflow_id, "after") == run.state


def test_another_class_of_the_same_name_is_not_caught(desk):
    desk.fail(desk.step("charge"), type("Declined", (Exception,), {"__module__": "elsewhere"})())
    assert desk.run(desk.flow("charge").on_error(Declined, END)).status == "failed"


@pytest.mark.parametrize(
    ("errors", "status"), [((Exception, "Exception"), "failed"), ("StepTimeout", "completed")]
)
def test_a_failure_of_the_engine_is_caught_only_by_its_name(desk, errors, status):
    desk.queuety.handler(name="slow", timeout=0.01, max_attempts=1)(lambda state: overrun(0.02))
    assert desk.run(desk.flow().then("slow").on_error(errors, END)).status == status


def test_budgets_and_faults_of_the_code_are_never_caught(desk):
    everything = (Exception, "DefinitionError")
    lost = desk.flow().then(desk.step("lost", {"_next_step": "nowhere"})).on_error(everything, END)
    large = desk.flow("a").on_error(everything, END).max_state_bytes(3)
    assert [desk.run(flow).error.partition(":")[0] for flow in (lost, large)] == [
        "DefinitionError",
        "BudgetExceeded",
    ]


@pytest.mark.parametrize("partial", [False, True])
def test_the_failed_step_is_undone_only_if_partial_and_only_later(desk, partial):
    flow = (
        desk.flow("charge")
        .on_error(Declined, sorry(desk))
        .compensate_with(desk.step("refund"), partial=partial)
    )
    desk.fail("charge", Declined())
    run = desk.settled(flow.wait_for_signal("go"))
    assert desk.names(run) == ["sorry"]

    desk.cancel(run)

    assert desk.names(run) == ["sorry", *["refund"] * partial]


def test_a_fan_out_is_left_once_its_branches_have_stopped(desk):
    def item(state, item, index):
        if item == "slow":
            desk.drain()  # the next branch fails meanwhile
            assert "sorry" not in desk.names(step_context().workflow_id)
        if item == "bad":
            raise Declined("bad item")
        return item

    flow = (
        desk.flow()
        .for_each("items", desk.step("item", item), "sent", name="fan")
        .on_error(Declined, sorry(desk))
    )
    run = desk.settled(
        flow.compensate_with(desk.step("undo"), partial=True).delay(days=1),
        {"items": ["slow", "bad", "late"]},
    )

    assert desk.cancel(run).state["error"] == {"type": "Declined", "message": "bad item", "step": "fan"}
    assert desk.names(run) == ["item", "item", "sorry", "undo"]
    assert [result["output"] for result in desk.calls[-1].state["sent"]["results"]] == ["slow"]


def test_a_failed_child_is_undone_before_the_route_is_taken(desk):
    child = desk.flow("x", "y", undoable=True)
    desk.fail("y")

    run = desk.run(desk.flow().run_workflow("child", child).on_error("ChildFailed", sorry(desk)))

    assert (run.status, [call.name for call in desk.calls]) == ("completed", ["x", "undo_x", "sorry"])


def test_a_retry_repeats_the_undo_of_a_child_that_kept_the_run_from_its_route(desk):
    flow = desk.flow().run_workflow("child", desk.flow("x", "y", undoable=True)).on_error("ChildFailed", END)
    desk.fail("y")
    desk.fail("undo_x", times=1)
    run = desk.run(flow)
    assert run.error.count("undo_x") == 1

    with desk.queuety._engine.database.pools.single.begin() as db:
        desk.queuety.retry_workflow(run.workflow_id, connection=db)

    assert (desk.finish(run.workflow_id).status, desk.calls[-1].name) == ("completed", "undo_x")


def test_a_hook_that_failed_holds_up_neither_a_route_nor_a_later_ending(desk):
    paging = desk.flow("x", "y", undoable=True).on_failure(desk.step("page")).on_complete(desk.step("thank"))
    desk.fail("page")
    desk.fail("y", Declined(), times=2)
    parent = desk.run(desk.flow().parallel([paging]).on_error(Declined, END))
    retried = desk.run(paging).workflow_id
    desk.queuety.retry_workflow(retried)

    assert [(run.status, run.compensation) for run in (parent, desk.finish(retried))] == [
        ("completed", None)
    ] * 2


def test_a_rejection_and_a_time_out_have_routes(desk):
    flow = desk.flow().wait_for_approval(timeout=60).on_error(("Rejected", "WaitTimeout"), NEXT)
    rejected = desk.settled(flow)
    desk.queuety.reject_workflow(rejected)

    assert [run.state["error"]["type"] for run in (desk.finish(rejected), desk.run(flow))] == [
        "Rejected",
        "WaitTimeout",
    ]


def test_no_retry_on_ends_the_attempts_and_a_wait_may_use_none(desk):
    errors = [
        *[RetryAfter(60, use_attempt=False)] * 3,
        KeyError(),
        RetryAfter(60, use_attempt=False),
        Declined(),
    ]
    attempts = []

    @desk.queuety.handler(max_attempts=3, no_retry_on=(OSError,))
    def poll(state):
        attempts.append(step_context().attempt)
        raise errors.pop(0)

    run = desk.run(desk.flow().then(poll))

    assert (run.error, attempts) == ("Declined", [1, 1, 1, 1, 2, 2])
    assert (run.finished_at - run.created_at).total_seconds() > 240


def test_on_failure_runs_for_each_failure_and_leaves_the_run_open_to_a_retry(desk):
    seen = []
    flow = (
        desk.flow("a", "b", undoable=True)
        .on_failure(noting_errors(desk, "page", seen))
        .on_complete(noting_errors(desk, "thank", seen))
    )
    desk.fail("b", Declined("no"), times=2)
    run = flow.dispatch()

    for status in ("failed", "failed", "completed"):
        assert ((found := desk.finish(run)).status, found.compensation) == (status, None)
        if status == "failed":
            desk.queuety.retry_workflow(run)

    assert desk.names(run) == ["a", "page", "page", "b", "thank"]
    assert seen == [{"type": "Declined", "message": "no", "step": "b"}] * 2 + [None]
    assert len(set(desk.keys("page"))) == 2


def test_on_failure_still_knows_its_error_after_a_retry(desk):
    seen = []
    run = desk.settled(desk.flow().wait_for_approval().on_failure(noting_errors(desk, "page", seen)))
    for reason in ("first", "second"):
        desk.queuety.reject_workflow(run, reason)
        desk.queuety.retry_workflow(run)
    desk.drain()

    assert [error["message"].split()[-1] for error in seen] == ["'first'", "'second'"]


def test_on_failure_comes_after_the_compensations_which_know_the_error(desk):
    seen = []
    flow = desk.flow("a").compensate_with(noting_errors(desk, "undo", seen)).delay(days=2, name="nap")
    flow = (
        flow.must_complete_within(days=1)
        .on_deadline(desk.step("late"))
        .on_failure(noting_errors(desk, "page", seen))
    )

    run = desk.run(flow.compensate_on_failure())

    assert desk.names(run.workflow_id) == ["a", "late", "undo", "page"]
    assert [(error["type"], error["step"]) for error in seen] == [("DeadlineExceeded", "nap")] * 2


def test_a_hook_that_fails_can_be_repeated(desk):
    desk.fail(desk.step("thank"), times=1)
    run = desk.run(desk.flow("a").on_complete("thank"))
    assert (run.status, run.compensation) == ("completed", "failed")

    desk.queuety.retry_compensation(run.workflow_id)

    assert desk.finish(run.workflow_id).compensation is None


def test_the_failure_handler_serves_workflows_without_their_own_and_no_legs():
    desk = Desk()
    desk.queuety.app.conf.queuety_failure_handler = desk.step("anyone")
    with desk:
        flow = desk.flow().parallel([desk.flow("a")])
        desk.fail("a", PermanentError())
        plain, own = desk.run(flow), desk.run(flow.on_failure(desk.step("own")))

    assert [(call.run, call.name) for call in desk.calls] == [
        (plain.workflow_id, "anyone"),
        (own.workflow_id, "own"),
    ]


def test_the_context_names_the_workflow_and_the_item(desk):
    seen = []
    look = desk.step(
        "look",
        lambda *_: seen.append(
            (step_context().workflow_name, step_context().definition_version, step_context().item_index)
        ),
    )
    inner = desk.queuety.workflow("inner").then(look)
    flow = (
        desk.flow()
        .version("7")
        .then(look)
        .for_each("items", look)
        .for_each("items", inner)
        .parallel([inner])
        .start_workflows("items", inner)
    )

    desk.settled(flow, {"items": ["a", "b"]})

    pair = [("inner", None, 0), ("inner", None, 1)]
    assert seen == [
        ("desk", "7", None),
        ("desk", "7", 0),
        ("desk", "7", 1),
        *pair,
        ("inner", None, None),
        *pair,
    ]
