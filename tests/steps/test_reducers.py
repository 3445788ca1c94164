from collections import Counter

from tests.app import basic, fanning


def test_classes_work_as_branch_and_as_reducer(site):
    flow = site.queuety.workflow("classes").for_each("items", fanning.Scaler, reducer=fanning.Summer)
    state = site.finish(flow.dispatch({"items": [1, 2, 3], "factor": 10})).state

    assert [result["output"] for result in state["0_results"]["results"]] == [10, 21, 32]
    assert state["sum"] == 73


def test_the_reducer_runs_for_an_empty_list(site):
    flow = site.queuety.workflow("empty").for_each("items", fanning.shout, reducer=fanning.gather)

    assert site.finish(flow.dispatch({"items": []})).state["outputs"] == []


def test_results_left_out_of_the_state_still_reach_the_reducer(site):
    flow = site.queuety.workflow("lean")
    flow = flow.for_each("items", fanning.shout, "out", reducer=fanning.gather, keep_results=False)
    run = flow.dispatch({"items": ["a", "b"]})
    state = site.finish(run).state
    aggregate = site.effects.of(run, "gather")[0].details["aggregate"]

    assert state["outputs"] == ["A", "B"]
    assert len(aggregate.pop("results")) == 2
    assert state["out"] == aggregate


def test_a_failing_reducer_uses_its_own_attempts_and_reruns_no_branch(site):
    site.faults.inject("gather")
    flow = site.queuety.workflow("fragile").for_each("items", fanning.shout, reducer=fanning.gather)
    run = flow.dispatch({"items": ["a", "b"]})
    assert "gather is down" in site.finish(run).error
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert site.finish(run).state["outputs"] == ["A", "B"]
    assert Counter(site.effects.names(run)) == {"a": 1, "b": 1, "gather": 4}


def test_a_reducer_chooses_the_next_step(site):
    flow = site.queuety.workflow("steered").for_each("items", fanning.echo, reducer=fanning.steer)
    flow = flow.then(basic.look).then(basic.increment, "last")
    jumping, ending, lost = (flow.dispatch({"items": [1], "target": to}) for to in ("last", None, "nowhere"))

    assert (site.finish(jumping).status, site.effects.names(jumping)) == ("completed", ["increment"])
    assert (site.finish(ending).status, site.effects.names(ending)) == ("completed", [])
    assert site.finish(lost).status == "failed"
    assert "'nowhere'" in site.status(lost).error
