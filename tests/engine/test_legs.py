"""A saga as a tree: legs, and children with ``compensate=True``."""

import json

import pytest

from queuety_celery import NEXT, InvalidTransition, PermanentError, RetryAfter, step_context
from queuety_celery.operations import replaying

SELLERS = {"sellers": ["ann", "bob", "cy"]}


class Frozen(Exception):
    pass


@pytest.fixture
def frozen():
    """The sellers whose ``notify`` fails."""
    return set()


@pytest.fixture
def payout(desk, frozen):
    def notify(state):
        if state["item"] in frozen:
            raise Frozen(state["item"])
        return {"told": True}

    flow = desk.queuety.workflow("payout").then(desk.step("transfer", lambda state: {"sent": state["item"]}))
    return (
        flow.compensate_with(desk.step("claw_back"))
        .then(desk.step("notify", notify))
        .compensate_with(desk.step("retract"))
    )


def order(desk, leg, **options):
    return desk.flow("charge", undoable=True).for_each("sellers", leg, "paid", name="pay", **options)


def story(desk, item):
    return [call.name for call in desk.calls if call.state.get("item") == item]


def names(desk):
    return [call.name for call in desk.calls]


def legs(desk, run):
    return sorted(
        (leg for leg in desk.queuety.list_workflows(limit=999) if leg.parent_workflow_id == run),
        key=lambda leg: leg.workflow_id,
    )


def test_a_leg_starts_with_the_state_and_gives_back_what_its_steps_returned(desk):
    leg = desk.queuety.workflow("leg").then(
        desk.step("look", lambda state: {"same": state["same"], "who": state["seller"]})
    )
    payload = {**SELLERS, "same": "x" * 600}

    run = desk.run(desk.flow().for_each("sellers", leg, "paid", item_key="seller"), payload)

    assert desk.calls[0].state == {"same": "x" * 600, "seller": "ann"}
    assert run.state["paid"]["results"][1] == {
        "index": 1,
        "item": "bob",
        "output": {"same": "x" * 600, "who": "bob"},
    }
    assert run.compensation is None


def test_parallel_merges_legs_and_handlers_in_their_order(desk):
    slow = desk.flow("a", after=desk.flow().delay(days=1))
    run = desk.run(
        desk.flow().on_queue("orders").parallel([slow, desk.step("plain", {"last": "plain"})], overwrite=True)
    )

    assert run.state == {"a": True, "last": "plain"}
    assert desk.queuety._engine.view(legs(desk, run.workflow_id)[0].workflow_id).lane(None)[0] == "orders"


def test_completed_legs_are_undone_before_the_step_and_the_steps_before_it(desk, payout):
    flow = desk.flow("ship", undoable=True, after=order(desk, payout).compensate_with(desk.step("unpay")))
    run = desk.settled(flow.wait_for_signal("never"), SELLERS)
    del desk.calls[:]

    assert desk.cancel(run).compensation == "completed"

    assert [names(desk)[0], *names(desk)[-2:]] == ["undo_ship", "unpay", "undo_charge"]
    assert [story(desk, seller) for seller in SELLERS["sellers"]] == [["retract", "claw_back"]] * 3
    assert {(leg.status, leg.compensation) for leg in legs(desk, run)} == {("cancelled", "completed")}


def test_a_tree_is_undone_from_its_leaves_and_they_know_why(desk, payout):
    seen = []
    desk.replace("claw_back", lambda state: seen.append(step_context().error["step"]))
    child = desk.flow("open", undoable=True).for_each("sellers", payout)
    flow = desk.flow("first", undoable=True).run_workflow("child", child, compensate=True)
    flow = flow.run_workflow("kept", desk.flow("kept", undoable=True), compensate=False)
    desk.fail(desk.step("last"))

    desk.run(desk.flow("last", after=flow).compensate_on_failure(), SELLERS)

    assert names(desk)[-6:] == ["kept", *["retract"] * 3, "undo_open", "undo_first"]
    assert seen == ["last"] * 3


def test_max_concurrency_bounds_the_legs_and_their_undoing(desk, payout):
    run = desk.settled(order(desk, payout, max_concurrency=1).wait_for_signal("never"), SELLERS)
    desk.cancel(run)

    assert names(desk) == [
        "charge",
        *["transfer", "notify"] * 3,
        *["retract", "claw_back"] * 3,
        "undo_charge",
    ]
    assert [call.state["item"] for call in desk.calls if call.name == "retract"] == ["cy", "bob", "ann"]


@pytest.mark.parametrize("undoes_itself", [False, True])
def test_a_retry_goes_on_in_a_failed_leg_and_replaces_one_that_was_undone(
    desk, payout, frozen, undoes_itself
):
    frozen.add("bob")
    run = desk.settled(order(desk, payout.compensate_on_failure() if undoes_itself else payout), SELLERS)
    assert desk.status(run).error == "Frozen: bob (in branch 1 of step 'pay')"
    frozen.clear()
    with pytest.raises(InvalidTransition, match="failed"):
        desk.queuety.retry_workflow(legs(desk, run)[1].workflow_id)

    desk.queuety.retry_workflow(run)

    assert desk.finish(run).state["paid"]["succeeded"] == 3
    assert story(desk, "ann") == ["transfer", "notify"]
    assert story(desk, "bob") == ["transfer", "notify", *["claw_back", "transfer"] * undoes_itself, "notify"]


def test_a_retry_waits_for_a_leg_whose_compensation_failed(desk, payout, frozen):
    frozen.add("bob")
    desk.fail("claw_back")
    run = desk.settled(order(desk, payout.compensate_on_failure()), SELLERS)

    assert "retry_workflow" not in desk.queuety.explain_workflow(run).actions
    with pytest.raises(InvalidTransition, match="compensation of its child"):
        desk.queuety.retry_workflow(run)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"mode": "all_settled"}, ["bob", "cy"]),
        ({"mode": "first_success"}, ["bob"]),
        ({"mode": "quorum", "quorum": 2}, ["bob", "cy"]),
    ],
)
def test_a_leg_that_the_step_goes_on_without_is_undone(desk, payout, frozen, options, kept):
    frozen.add("ann")

    run = desk.run(order(desk, payout, **options), SELLERS)

    assert (run.status, run.compensation) == ("completed", None)
    assert [result["item"] for result in run.state["paid"]["results"]] == kept
    assert [seller for seller in SELLERS["sellers"] if "claw_back" not in story(desk, seller)] == kept


def test_the_run_says_so_if_such_a_leg_cannot_be_undone(desk, payout, frozen):
    frozen.add("ann")
    desk.fail("claw_back", times=1)
    run = desk.run(order(desk, payout, mode="all_settled"), SELLERS)
    assert (run.status, run.compensation) == ("completed", "failed")
    assert "“claw_back” failed" in desk.queuety.explain_workflow(run.workflow_id).message

    desk.queuety.retry_compensation(run.workflow_id)

    assert desk.finish(run.workflow_id).compensation is None
    assert story(desk, "ann")[-1] == "claw_back"


def test_an_error_route_starts_once_every_leg_is_undone(desk, payout, frozen):
    frozen.add("bob")
    flow = order(desk, payout).compensate_with(desk.step("unpay"), partial=True).on_error(Frozen, NEXT)

    run = desk.run(desk.flow("after", after=flow), SELLERS)

    assert run.state["error"] == {"type": "Frozen", "message": "bob", "step": "pay"}
    assert names(desk)[-1] == "after"
    assert (names(desk).count("claw_back"), names(desk).count("unpay")) == (3, 0)


def test_the_run_fails_instead_if_a_leg_cannot_be_undone(desk, payout, frozen):
    frozen.add("bob")
    desk.fail("claw_back", PermanentError("closed"), times=1)
    run = desk.run(desk.flow("after", after=order(desk, payout).on_error(Frozen, NEXT)), SELLERS)
    assert (run.status, run.compensation, "after" in names(desk)) == ("failed", "failed", False)
    assert run.error.startswith("CompensationFailed: step 'pay'")

    desk.queuety.retry_workflow(run.workflow_id)

    assert desk.finish(run.workflow_id).status == "completed"
    assert (names(desk).count("transfer"), names(desk).count("claw_back"), names(desk)[-1]) == (3, 3, "after")


def test_a_pause_starts_no_more_legs(desk, payout):
    run = order(desk, payout, max_concurrency=1).dispatch(SELLERS)
    desk.during("transfer", lambda leg: desk.queuety.pause_workflow(run))
    desk.drain()
    assert len(legs(desk, run)) == 1

    desk.queuety.resume_workflow(run)

    assert desk.finish(run).state["paid"]["succeeded"] == 3


def test_a_fan_out_is_explained_by_its_legs_and_cannot_be_rewound_under_them(desk, payout):
    run = desk.settled(order(desk, payout.wait_for_approval()), SELLERS)
    leg = legs(desk, run)[0].workflow_id

    assert desk.queuety.explain_workflow(run).cause == "signal"
    assert desk.status(run).progress == {"total": 3, "succeeded": 0, "failed": 0}
    for one, words in ((run, "has not ended"), (leg, "is a leg")):
        with pytest.raises(InvalidTransition, match=words):
            desk.queuety.rewind_workflow(one, 0)

    desk.queuety.cancel_workflow(leg)
    assert desk.finish(run).error.startswith(f"ChildFailed: the leg {leg} was cancelled")


def test_legs_from_before_a_rewind_stay_owed(desk, payout):
    run = desk.settled(order(desk, payout).wait_for_signal("never"), SELLERS)
    desk.queuety.rewind_workflow(run, "charge")
    desk.drain()
    fork = desk.queuety.fork_workflow(run)
    desk.cancel(fork)
    assert "claw_back" not in names(desk)

    desk.cancel(run)

    assert names(desk).count("claw_back") == names(desk).count("transfer") == 6


def test_a_rewind_waits_until_the_legs_that_are_being_undone_are(desk, payout, frozen):
    frozen.add("ann")
    desk.fail("claw_back", RetryAfter(60, use_attempt=False), times=1)
    run = desk.settled(order(desk, payout).on_error(Frozen, NEXT), SELLERS)

    with pytest.raises(InvalidTransition, match="is not undone yet"):
        desk.queuety.rewind_workflow(run, "charge")


def test_a_replay_notices_a_leg_that_ended_while_it_was_exported(desk):
    source = desk.settled(desk.flow().parallel([desk.flow().wait_for_approval()]))
    run = desk.queuety.export_workflow(source)["run"]
    (link,) = run["links"]
    desk.queuety.approve_workflow(link["target_id"])
    link["run"] = desk.queuety.export_workflow(link["target_id"])["run"]

    copy = desk.queuety._engine.write(lambda tx: replaying.replay(tx, run))

    assert desk.finish(copy).status == "completed"


def test_an_export_carries_the_whole_tree(desk, payout):
    flow = order(desk, payout).run_workflow("child", desk.flow("x", undoable=True), compensate=True)
    source = desk.settled(
        flow.for_each("sellers", desk.flow().delay(days=1)).wait_for_signal("never"), SELLERS
    )
    document = json.dumps(desk.queuety.export_workflow(source))
    del desk.calls[:]

    copy = desk.queuety.replay_workflow(document)
    desk.skip(days=2)
    assert desk.status(copy).status == "waiting_for_signal"
    desk.cancel(copy)

    assert json.loads(document)["version"] == 3
    assert sorted(names(desk)) == sorted(["undo_x", *["retract", "claw_back"] * 3, "undo_charge"])
    assert {leg.status for leg in legs(desk, source)} == {"completed"}


def test_legs_are_purged_only_with_their_root(desk, payout):
    run = desk.settled(order(desk, payout).delay(days=5), SELLERS)
    desk.skip(days=6)
    assert (desk.status(run).status, desk.queuety.purge(3 * 86400)) == ("completed", 0)

    assert desk.queuety.purge(0) == 4


def test_legs_count_as_started_workflows(desk, payout):
    assert "workflows started to 3" in desk.run(order(desk, payout).max_started_workflows(2), SELLERS).error
