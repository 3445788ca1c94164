from tests.app import basic, costly, order


def test_pruning_keeps_the_payload_and_what_the_last_two_steps_wrote(site):
    status = site.finish(order.order_saga(site.queuety).prune_state_after().dispatch({"order": 7}))

    assert status.state == {"order": 7, "payment": "P-1", "parcel": "S-1", "stage": "shipped"}


def test_a_payload_key_that_a_step_overwrote_is_kept_with_its_new_value(site):
    flow = site.queuety.workflow("pruned").then(order.reserve).then(basic.look).prune_state_after(1)

    assert site.finish(flow.dispatch({"stage": "new"})).state == {"stage": "reserved"}


def test_pruning_does_not_change_snapshots(site):
    site.faults.inject("look", permanent=True)
    flow = order.order_saga(site.queuety).then(basic.look).prune_state_after(1).compensate_on_failure()
    run = flow.dispatch()

    assert site.finish(run).state == {"parcel": "S-1", "stage": "shipped"}
    assert site.effects.wait_for(run, "release").details["state"] == order.RESERVED
    assert site.effects.wait_for(run, "refund").details["state"] == order.CHARGED


def test_a_retried_step_sees_the_same_pruned_state(site):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order.order_saga(site.queuety).prune_state_after(1).dispatch()).workflow_id
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).status == "completed"
    seen = [effect.details["state"] for effect in site.effects.of(run, "ship")]
    assert seen == [{"payment": "P-1", "stage": "charged"}] * 2


def test_pruning_keeps_a_loop_within_max_state_bytes(site):
    flow = site.queuety.workflow("book").then(costly.write_page, "write").repeat_until("write", "pages", 5)
    status = site.finish(flow.prune_state_after(2).max_state_bytes(2500).dispatch({"page_size": 1000}))

    assert status.status == "completed"
    assert set(status.state) == {"page_size", "pages", "page5"}
