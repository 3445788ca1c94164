import pytest

from tests.app import basic, fanning
from tests.app.order import SHIPPED
from tests.support.fans import BRANCHES, PAYLOAD, add_fan
from tests.support.waiting import wait_for


@pytest.mark.parametrize("backend", ["redis", "database", "rpc", "none"])
@pytest.mark.slow
def test_results_are_the_same_and_only_redis_joins_through_the_chord(lab, tmp_path, backend):
    urls = {"database": f"db+sqlite:///{tmp_path / 'results.db'}", "rpc": "rpc://", "none": None}
    # The relay must not step in for a chord's body that is merely slow.
    settings = {"queuety_republish_seconds": 60}
    if backend in urls:
        settings["result_backend"] = urls[backend]
    site = lab.site("mariadb", settings=settings)
    site.start_worker("--task-events")
    site.faults.inject("b", permanent=True)
    flow = add_fan(site.queuety.workflow("shop"), "parallel")
    flow = flow.for_each("items", fanning.echo, name="window", max_concurrency=2)
    flow = flow.for_each("letters", fanning.shout, name="mixed", mode="all_settled", reducer=fanning.gather)
    flow = flow.for_each("letters", fanning.shout, name="race", mode="first_success", max_concurrency=1)
    flow = flow.for_each("letters", fanning.shout, name="vote", mode="quorum", quorum=2)
    with site.record_events() as events:
        run = flow.then(basic.increment, "last").dispatch({**PAYLOAD, "letters": list("abc")})
        state = site.finish(run).state
        wait_for(lambda: events.tasks("shop.last"))

    def outputs(step):
        return [result["output"] for result in state[f"{step}_results"]["results"]]

    assert state.items() >= {**SHIPPED, "outputs": ["A", "C"], "count": 1}.items()
    assert [outputs(step) for step in ("window", "race", "vote")] == [BRANCHES, ["A"], ["A", "C"]]
    assert [failure["item"] for failure in state["mixed_results"]["failures"]] == ["b"]
    for step in ("fan", "window", "mixed"):
        branch_ids = [task.id for task in events.tasks(f"shop.{step}")]
        (join,) = events.tasks(f"shop.{step}.join")
        assert len(branch_ids) == 3
        assert join.parent_id in (branch_ids if backend == "redis" else [None]), step
