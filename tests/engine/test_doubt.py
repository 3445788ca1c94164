"""Steps that did not complete and may have had their effect, and what else a run owes."""

import logging

import pytest

from queuety_celery import END, InvalidPayload, InvalidTransition, WorkflowNotFound, bulk, step_context
from tests.support.tills import charging, declined, raising, states_of


def unanswered(state, *item):
    try:
        raise ConnectionResetError
    except OSError as error:
        raise RuntimeError("the gateway did not answer") from error


DOUBTFUL = {
    "no answer": unanswered,
    "a socket's time-out": raising(TimeoutError()),
    "a refused output": lambda state: {"receipt": {1, 2}},
}


@pytest.mark.parametrize("does", DOUBTFUL.values(), ids=DOUBTFUL)
def test_the_compensation_of_a_step_in_doubt_is_held_and_the_others_go_on(desk, does, caplog):
    run = desk.run(charging(desk, does).compensate_on_failure())

    assert (run.status, run.compensation) == ("failed", "failed")
    assert desk.names(run.workflow_id) == ["reserve", "charge", "undo_reserve"]
    assert run.error.startswith("InDoubt: step 'charge'")
    assert all(remedy in run.error for remedy in ("held=True", "dismiss_compensation", "partial"))
    assert [one.error for one in desk.queuety.list_workflows(compensation="failed")] == [run.error]
    assert any("InDoubt" in one.getMessage() and one.levelno == logging.ERROR for one in caplog.records)
    explanation = desk.queuety.explain_workflow(run.workflow_id)
    assert explanation.cause == "compensation_failed"
    assert {"retry_compensation", "dismiss_compensation"} <= set(explanation.actions)


@pytest.mark.parametrize(
    ("does", "partial", "refunds"),
    [(unanswered, True, 1), (unanswered, False, 0), (declined, True, 1), (declined, None, 0)],
)
def test_partial_decides_in_advance(desk, does, partial, refunds):
    run = desk.run(charging(desk, does, partial=partial).compensate_on_failure())

    assert (run.compensation, len(desk.keys("refund"))) == ("completed", refunds)


def test_one_attempt_without_an_answer_is_enough_and_a_success_ends_the_doubt(desk):
    def charge(state):
        if step_context().attempt == 1:
            raise TimeoutError
        return declined() if state["declines"] else None

    desk.queuety.handler(name="charge", max_attempts=2)(charge)
    flow = charging(desk).wait_for_approval()

    assert desk.cancel(desk.run(flow, {"declines": True}).workflow_id).compensation == "failed"
    assert desk.cancel(desk.run(flow, {"declines": False}).workflow_id).compensation == "completed"
    assert len(desk.keys("refund")) == 1


def test_a_transactional_step_that_gets_no_answer_is_not_in_doubt(desk):
    desk.queuety.handler(name="charge", max_attempts=1, transactional=True)(unanswered)

    assert desk.run(charging(desk).compensate_on_failure()).compensation == "completed"


def test_only_held_runs_a_held_compensation(desk):
    run = desk.run(charging(desk, unanswered).compensate_on_failure()).workflow_id
    desk.queuety.retry_compensation(run)
    assert desk.finish(run).compensation == "failed"
    list(bulk.apply(desk.queuety, bulk.OPERATIONS[1], bulk.Filter(name="order"), bulk.Report([run])))
    assert (desk.finish(run).compensation, desk.keys("refund")) == ("failed", [])

    desk.queuety.retry_compensation(run, held=True)

    status = desk.finish(run)
    assert (status.compensation, len(desk.keys("refund"))) == ("completed", 1)
    assert status.error == "RuntimeError: the gateway did not answer"


@pytest.mark.parametrize("by", ["parent", "leg"])
@pytest.mark.parametrize("action", ["run", "dismiss"])
def test_a_doubt_in_a_leg_of_a_child_reaches_the_root_and_is_settled_from_either_end(
    desk, by, action, caplog
):
    child = desk.queuety.workflow("child").parallel([charging(desk, unanswered, name="leg")])
    root = desk.run(desk.flow("a", undoable=True).run_workflow("child", child).compensate_on_failure())
    (leg,) = desk.queuety.list_workflows(name="leg")
    assert (root.compensation, root.error[:9], desk.names(root.workflow_id)) == (
        "failed",
        "InDoubt: ",
        ["a", "undo_a"],
    )
    assert any(f"Workflow {root.workflow_id} (desk): InDoubt" in one.getMessage() for one in caplog.records)

    run = (root if by == "parent" else leg).workflow_id
    if action == "run":
        desk.queuety.retry_compensation(run, held=True)
    else:
        desk.queuety.dismiss_compensation(run, reason="Refunded by hand")
    desk.drain()

    assert {one.compensation for one in desk.queuety.list_workflows()} == {"completed"}
    assert len(desk.keys("refund")) == (action == "run")


@pytest.mark.parametrize("kind", ["child", "leg"])
def test_a_doubt_that_a_child_cannot_undo_holds_the_compensation_of_its_step(desk, kind):
    child, flow = desk.queuety.workflow("child").then(desk.step("pay", unanswered)), desk.flow()
    flow = flow.run_workflow("pay", child) if kind == "child" else flow.for_each("items", child, name="pay")

    run = desk.run(flow.compensate_with(desk.step("refund")).compensate_on_failure(), {"items": [1]})

    assert run.error.startswith("InDoubt: step 'pay' got no answer")


def test_a_dismissal_names_who_why_and_what(desk):
    run = desk.run(charging(desk, unanswered).compensate_on_failure()).workflow_id
    with pytest.raises(InvalidPayload, match="reason"):
        desk.queuety.dismiss_compensation(run, reason=" ")

    desk.queuety.dismiss_compensation(run, reason="The gateway has no such charge")

    event = desk.queuety.workflow_timeline(run)[-1]
    assert (event.kind, event.note) == ("compensation_dismissed", "The gateway has no such charge")
    assert (event.output, bool(event.actor)) == ({"dismissed": ["charge"]}, True)
    assert (desk.status(run).compensation, desk.keys("refund")) == ("completed", [])
    with pytest.raises(InvalidTransition, match="its compensation is completed"):
        desk.queuety.dismiss_compensation(run, reason="again")


def paying(desk, **options):
    def pay(state, payee, index):
        return {"cy": declined, "dee": unanswered}.get(payee, lambda state: f"T-{payee}")(state)

    return desk.flow().for_each("payees", desk.step("pay", pay), "paid", name="pay", **options)


def items(aggregate, key):
    return [one["item"] for one in aggregate[key]]


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("way_out", ["fails", "is skipped"])
def test_a_fan_out_that_stops_after_paying_some_is_in_doubt(desk, batch_size, way_out):
    flow = paying(desk, batch_size=batch_size).compensate_with(desk.step("claw_back")).wait_for_approval()
    run = desk.run(flow, {"payees": ["ann", "bob", "cy"]}).workflow_id
    if way_out == "is skipped":
        desk.queuety.skip_step(run)

    assert desk.cancel(run).error.startswith("InDoubt: step 'pay' stopped after a branch had succeeded")
    assert "have all run" not in desk.queuety.explain_workflow(run).message
    desk.queuety.retry_compensation(run, held=True)
    assert desk.finish(run).compensation == "completed"
    assert items(states_of(desk, "claw_back")[0]["paid"], "results") == ["ann", "bob"]


@pytest.mark.parametrize(
    ("partial", "outcome"), [(None, "failed"), (True, "completed"), (False, "completed")]
)
def test_a_completed_fan_out_lists_its_branch_in_doubt(desk, partial, outcome):
    flow = paying(desk, mode="all_settled", keep_results=False).compensate_with(
        desk.step("claw_back"), partial=partial
    )
    run = desk.run(flow.wait_for_approval(), {"payees": ["ann", "cy", "dee"]})
    assert items(run.state["paid"], "in_doubt") == ["dee"]

    status = desk.cancel(run.workflow_id)

    (aggregate,) = (state["paid"] for state in states_of(desk, "claw_back"))
    assert (items(aggregate, "results"), items(aggregate, "in_doubt")) == (["ann"], ["dee"])
    assert (status.compensation, (status.error or "").startswith("InDoubt")) == (outcome, partial is None)


@pytest.mark.all_databases
@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_branch_that_succeeds_late_is_in_the_snapshot(bench, has_moved_on):
    def pay(payee):
        if payee == "ann":
            bench.work_on(next(job for job in bench.released() if job.kind == "branch"))
            if has_moved_on:
                bench.drain()
        return f"T-{payee}"

    flow = bench.flow().for_each("payees", bench.item_handler("pay", pay), "paid", mode="first_success")
    run = (
        flow.compensate_with(bench.handler("claw_back"))
        .wait_for_approval()
        .dispatch({"payees": ["ann", "bob"]})
    )
    bench.work_on(min(bench.released(), key=lambda job: job.id))
    bench.drain()
    assert items(bench.status(run).state["paid"], "results") == ["bob"]

    bench.queuety.cancel_workflow(run)
    bench.drain()

    assert [one["output"] for one in bench.calls[-1].state["paid"]["results"]] == ["T-ann", "T-bob"]
    assert bench.status(run).compensation == "completed"


@pytest.mark.parametrize(
    ("options", "has_own", "undos"),
    [
        ({}, False, ["refund"]),
        ({}, True, ["undo_all"]),
        ({"compensate": False}, False, []),
        ({"compensate": True}, True, ["refund", "undo_all"]),
    ],
)
def test_a_completed_child_is_undone_with_its_parent(desk, options, has_own, undos):
    child = desk.queuety.workflow("child").then(desk.step("charge")).compensate_with(desk.step("refund"))
    flow = desk.flow().run_workflow("pay", child, **options)
    flow = flow.compensate_with(desk.step("undo_all")) if has_own else flow

    desk.run(flow.then(desk.step("ship", declined)).compensate_on_failure())

    assert [call.name for call in desk.calls] == ["charge", "ship", *undos]


def test_a_mend_does_not_change_who_is_refunded(desk):
    run = desk.run(charging(desk, declined, partial=True), {"payee": "ann", "amount": 100}).workflow_id
    desk.queuety.update_state(run, {"payee": "bob", "amount": 5, "extra": 1})

    desk.cancel(run)

    assert states_of(desk, "refund") == states_of(desk, "charge")


def test_a_refund_follows_the_last_attempt(desk):
    run = desk.run(charging(desk, declined, partial=True), {"payee": "ann"}).workflow_id
    desk.queuety.update_state(run, {"payee": "bob"})
    desk.queuety.retry_workflow(run)
    desk.finish(run)
    desk.queuety.update_state(run, {"payee": "cy"})

    desk.cancel(run)

    assert [state["payee"] for state in states_of(desk, "refund")] == ["bob"]


@pytest.mark.parametrize("kind", ["step", "branch"])
@pytest.mark.parametrize("then", ["retry", "cancel"])
def test_a_handler_that_returned_early_is_undone_or_runs_again(desk, kind, then):
    rows = []

    def export(state, *item):
        rows.append(8 if step_context().cancelled else 60)
        return {"rows": rows[-1]}

    def pass_the_deadline(run):
        desk.skip(11)

    flow, step = desk.flow().must_complete_within(10), desk.step("export", export)
    flow = flow.then(step) if kind == "step" else flow.parallel([step])
    desk.during("export", pass_the_deadline)
    run = desk.run(flow.compensate_with(desk.step("unpublish"), partial=kind == "branch" or None)).workflow_id

    if then == "retry":
        desk.queuety.retry_workflow(run)
        assert (desk.finish(run).state, rows) == ({"rows": 60}, [8, 60])
    else:
        assert (desk.cancel(run).compensation, states_of(desk, "unpublish")) == ("completed", [{"rows": 8}])


@pytest.mark.parametrize(("output", "refunds"), [({"receipt": "by hand"}, ["by hand"]), (None, [])])
def test_a_step_that_is_skipped_with_an_output_has_completed(desk, output, refunds):
    run = desk.run(charging(desk, declined).wait_for_approval()).workflow_id
    desk.queuety.skip_step(run, output)

    assert desk.cancel(run).compensation == "completed"
    assert [state["receipt"] for state in states_of(desk, "refund")] == refunds


def test_a_deadline_hook_does_not_say_completed_while_a_refund_is_owed(desk):
    run = desk.run(charging(desk).wait_for_approval().must_complete_within(5).on_deadline(desk.step("alert")))

    assert (run.status, run.compensation, len(desk.keys("alert"))) == ("failed", None, 1)


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("settled_by", ["cancel_workflow", "dismiss_compensation"])
def test_a_failed_run_that_owes_a_refund_is_neither_purged_nor_deleted(desk, depth, settled_by):
    flow = charging(desk, declined)
    for level in range(depth):
        flow = desk.queuety.workflow(f"level {level}").parallel([flow])
    run = desk.run(flow).workflow_id
    owes_nothing = desk.run(desk.flow().then("charge")).workflow_id

    assert desk.queuety.purge(0) == 1
    with pytest.raises(WorkflowNotFound):
        desk.status(owes_nothing)
    with pytest.raises(InvalidTransition, match="compensations that never ran"):
        desk.queuety.delete_workflow(run)

    getattr(desk.queuety, settled_by)(run, **({"reason": "written off"} if "dismiss" in settled_by else {}))
    assert desk.finish(run).compensation == "completed"
    assert len(desk.keys("undo_reserve")) == (settled_by == "cancel_workflow")
    with pytest.raises(InvalidTransition):
        desk.queuety.retry_workflow(run)
    assert desk.queuety.purge(0) == depth + 1


def test_a_failed_root_stays_while_a_leg_of_its_leg_is_live(desk):
    waiting = desk.queuety.workflow("inner").wait_for_approval()
    leg = desk.queuety.workflow("outer").parallel([waiting, desk.step("refuse", declined)])
    run = desk.run(desk.flow().parallel([leg]))

    assert (run.status, desk.queuety.purge(0)) == ("failed", 0)
    with pytest.raises(InvalidTransition, match="still at work"):
        desk.queuety.dismiss_compensation(run.workflow_id, reason="too early")


def test_an_exception_named_like_a_failure_of_the_engine_is_the_handlers_own(desk):
    class DeadlineExceeded(Exception):
        pass

    flow = desk.flow().must_complete_within(60).on_deadline(desk.step("alert"))
    flow = flow.then(desk.step("call", raising(DeadlineExceeded("of the RPC"))))

    assert (desk.run(flow).compensation, desk.keys("alert")) == (None, [])
    assert desk.run(flow.on_error(DeadlineExceeded, END)).status == "completed"


@pytest.mark.parametrize("as_leg", [False, True])
@pytest.mark.parametrize("work", ["a step", "a branch", "a grandchild", "none"])
def test_a_half_done_child_without_compensations_puts_its_step_in_doubt(desk, work, as_leg):
    pay = desk.step("pay", lambda state, item, index: item == "cy" and declined())
    half_done = desk.flow("charge").then(desk.step("ship", declined))
    child = {
        "a step": half_done,
        "a branch": desk.flow().for_each("payees", pay, max_concurrency=1),
        "a grandchild": desk.flow().run_workflow("inner", half_done),
        "none": desk.flow().delay(1).then("ship"),
    }[work]
    flow = desk.flow().parallel([child]) if as_leg else desk.flow().run_workflow("child", child)
    run = desk.run(flow.compensate_with(desk.step("refund")), {"payees": ["ann", "cy"]}).workflow_id
    desk.skip(1)

    assert bool(desk.queuety.purge(0)) is (work == "none")
    if work != "none":
        assert desk.cancel(run).error.startswith("InDoubt")
