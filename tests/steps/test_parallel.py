from collections import Counter

from tests.app import basic, failing
from tests.app.order import SHIPPED
from tests.support.fans import BRANCHES, add_fan, wait_for_recorded_branches


def test_branches_see_the_earlier_state_and_merge_in_declared_order(site):
    site.gates.hold("reserve")
    flow = add_fan(site.queuety.workflow("group").then(basic.increment), "parallel")
    run = flow.then(basic.look).dispatch()
    wait_for_recorded_branches(site, run, 2)
    assert site.status(run).state == {"count": 1}
    site.gates.release("reserve")

    assert site.finish(run).state == {"count": 1, **SHIPPED}
    assert [site.effects.of(run, name)[0].details["state"] for name in BRANCHES] == [{"count": 1}] * 3
    assert [effect.details["state"] for effect in site.effects.of(run, "look")] == [{"count": 1, **SHIPPED}]


def test_a_branch_may_be_a_class_return_nothing_or_return_private_keys(site):
    branches = [basic.Doubler, basic.do_nothing, basic.return_private_key, basic.meddle]
    run = site.queuety.workflow("mixed").parallel(branches).dispatch({"count": 2, "basket": []})

    assert site.finish(run).state == {"count": 4, "basket": [], "public": {"_nested": 2}, "meddled": True}


def test_a_branch_retries_by_itself(site):
    run = site.queuety.workflow("uneven").parallel([failing.succeed_third_time, basic.increment]).dispatch()

    assert site.finish(run).state == {"succeeded_on": 3, "count": 1}
    assert Counter(site.effects.names(run)) == {"succeed_third_time": 3, "increment": 1}


def test_one_handler_listed_twice_runs_twice_with_different_keys(site):
    run = site.queuety.workflow("twins").parallel([basic.increment, basic.increment]).dispatch()

    assert site.finish(run).state == {"count": 1}
    assert len({effect.idempotency_key for effect in site.effects.of(run)}) == 2
