"""An upgrade is applied truly to what the run has done already, or it is refused."""

import pytest

from queuety_celery import DefinitionError
from tests.support.tills import declined, states_of


@pytest.mark.parametrize("new_name", ["charge", "renamed"])
def test_a_completed_step_cannot_move_ahead_of_the_run(desk, new_name):
    run = desk.settled(desk.flow("charge").wait_for_approval(name="gate"))

    with pytest.raises(DefinitionError, match="step 'charge' has completed, and would come again"):
        desk.queuety.upgrade_workflow(
            run, desk.flow().wait_for_approval(name="gate").then("charge", new_name)
        )


def test_a_refund_that_is_added_to_a_completed_step_is_owed(desk):
    run = desk.settled(desk.flow("charge", "ship").wait_for_approval(name="gate"))

    for _ in range(2):
        new = desk.flow("ship", after=desk.flow("charge", undoable=True)).wait_for_approval(name="gate")
        desk.queuety.upgrade_workflow(run, new)

    assert desk.cancel(run).compensation == "completed"
    assert states_of(desk, "undo_charge") == [{"charge": True, "last": "charge"}]


def test_an_upgrade_can_have_a_completed_child_undone(desk):
    def parent(**options):
        return (
            desk.flow()
            .run_workflow("pay", desk.flow("charge", undoable=True), **options)
            .wait_for_approval(name="gate")
        )

    run = desk.settled(parent(compensate=False))

    desk.queuety.upgrade_workflow(run, parent())

    assert (desk.cancel(run).compensation, len(desk.keys("undo_charge"))) == ("completed", 1)


def paying(desk, items_key="payees", **options):
    return desk.flow().for_each(items_key, desk.step("pay", declined), name="pay", **options)


@pytest.mark.parametrize(
    "options", [{"mode": "all_settled"}, {"mode": "quorum", "quorum": 1}, {"items_key": "others"}]
)
def test_a_fan_out_that_has_begun_keeps_its_rule(desk, options):
    run = desk.settled(paying(desk), {"payees": [1, 2], "others": [3, 4]})

    with pytest.raises(DefinitionError, match="has begun its branches, and would have another"):
        desk.queuety.upgrade_workflow(run, paying(desk, **options))


def test_a_new_max_concurrency_counts_at_once(desk):
    run = paying(desk, max_concurrency=1).dispatch({"payees": [1, 2, 3, 4]})

    desk.queuety.upgrade_workflow(run, paying(desk, max_concurrency=3))

    assert desk.queuety._inspector.run(run).branches.in_flight == 3


@pytest.mark.parametrize("as_leg", [False, True])
def test_a_compensation_that_started_children_would_not_get_is_refused(desk, as_leg):
    def flow(undoable):
        child = desk.flow("charge", undoable=undoable)
        start = desk.flow().parallel([child], "pay") if as_leg else desk.flow().run_workflow("pay", child)
        return start.wait_for_signal("go", name="wait")

    run = desk.settled(flow(False))

    with pytest.raises(DefinitionError, match="would not get the new compensation of 'charge'"):
        desk.queuety.upgrade_workflow(run, flow(True))
