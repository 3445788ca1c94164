from contextlib import closing

import pytest
from celery import Celery

from queuety_celery import DefinitionError, InvalidPayload, Queuety
from tests.app import basic, costly, looping, order
from tests.support.registration import name_of


def assert_over_budget(site, run, budget, started):
    status = site.finish(run)
    assert status.status == "failed"
    assert budget in status.error
    assert site.effects.names(run) == started


def test_every_kind_of_step_is_a_transition_and_the_one_too_many_does_not_start(site):
    flow = site.queuety.workflow("counted").then(looping.poll, "poll").delay(0)
    flow = flow.repeat_until("poll", "ready").then(basic.look)

    assert site.finish(flow.max_transitions(7).dispatch({"needed": 2})).status == "completed"
    run = flow.max_transitions(6).dispatch({"needed": 2})
    assert_over_budget(site, run, "max_transitions", ["poll1", "poll2"])


def test_max_transitions_stops_a_step_that_jumps_to_itself_and_a_retry_buys_no_more(site):
    run = (
        site.queuety.workflow("spin").then(basic.jump, "spin").max_transitions(3).dispatch({"target": "spin"})
    )
    assert_over_budget(site, run, "max_transitions", ["jump"] * 3)
    site.queuety.retry_workflow(run)

    assert_over_budget(site, run, "max_transitions", ["jump"] * 3)


def test_max_for_each_items_is_checked_before_any_item_starts(site):
    flow = site.queuety.workflow("priced").for_each("items", costly.price_item).max_for_each_items(2)

    assert site.finish(flow.dispatch({"items": [1, 2]})).status == "completed"
    assert_over_budget(site, flow.dispatch({"items": [1, 2, 3]}), "max_for_each_items", [])


def test_an_output_past_max_state_bytes_fails_the_run_without_another_attempt(site):
    flow = site.queuety.workflow("book").then(costly.write_page).then(costly.write_page).then(basic.look)
    run = flow.max_state_bytes(1500).dispatch({"page_size": 1000})

    assert_over_budget(site, run, "max_state_bytes", ["write_page"] * 2)
    assert set(site.status(run).state) == {"page_size", "pages", "page1"}


def test_a_payload_past_max_state_bytes_is_refused_and_leaves_no_run(site):
    flow = site.queuety.workflow("oversized").then(basic.look).max_state_bytes(500)

    with pytest.raises(InvalidPayload, match="500"):
        flow.dispatch({"text": "x" * 600})
    assert site.queuety.list_workflows(name="oversized") == []


def test_handlers_cost_one_unit_unless_they_say_otherwise_and_delays_nothing(site):
    flow = site.queuety.workflow("metered").then(basic.look).then(costly.read_cache).delay(0)
    flow = flow.then(costly.ask_model)
    status = site.finish(flow.max_cost_units(6).dispatch())

    assert (status.status, status.budget["cost_units"]) == ("completed", 6)
    assert_over_budget(site, flow.max_cost_units(5).dispatch(), "max_cost_units", ["look", "read_cache"])


def test_every_pass_of_a_loop_is_paid_for(site):
    flow = site.queuety.workflow("agent").then(costly.ask_model, "ask").repeat_until("ask", "never_set")

    assert_over_budget(site, flow.max_cost_units(14).dispatch(), "max_cost_units", ["ask_model"] * 2)


def test_costs_hold_when_the_dispatcher_knows_handlers_only_by_name(site):
    with closing(Celery("web", set_as_current=False)) as app:
        app.conf.update(site.settings)
        ask_model = name_of(costly.ask_model)
        flow = Queuety(app).workflow("by_name").then(ask_model).then(ask_model)
        none, one, both = (flow.max_cost_units(units).dispatch() for units in (4, 9, 10))

    assert_over_budget(site, none, "max_cost_units", [])
    assert_over_budget(site, one, "max_cost_units", ["ask_model"])
    assert site.finish(both).status == "completed"


def test_attempts_and_retries_use_up_no_budget(site):
    site.faults.inject("charge")
    run = site.queuety.workflow("tight").then(order.charge).max_cost_units(1).max_transitions(1).dispatch()
    assert "charge is down" in site.finish(run).error
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).status == "completed"


@pytest.mark.parametrize("budget", ["max_transitions", "max_cost_units"])
def test_a_spent_budget_does_not_stop_compensation(site, budget):
    flow = getattr(order.order_saga(site.queuety).compensate_on_failure(), budget)(2)

    assert_over_budget(site, flow.dispatch(), budget, ["reserve", "charge", "refund", "release"])


@pytest.mark.parametrize(
    "option",
    ["max_transitions", "max_for_each_items", "max_state_bytes", "max_cost_units", "prune_state_after"],
)
def test_a_limit_must_be_a_count(offline_queuety, option):
    for wrong in (-1, 1.5, "3"):
        with pytest.raises(DefinitionError, match=option):
            getattr(offline_queuety.workflow("wrong"), option)(wrong)
