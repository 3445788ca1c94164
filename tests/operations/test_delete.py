import pytest

from queuety_celery import InvalidTransition, WorkflowNotFound
from tests.support import marked
from tests.support.cli import cli
from tests.support.marked import MARKER, PAYLOAD, tables_with


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_a_deleted_run_leaves_no_value_and_takes_no_other_run_along(bench):
    queuety = bench.queuety
    marked.register(queuety)
    stranger = bench.flow(bench.handler("step")).dispatch({"customer": "somebody else"})
    failed, fanning, waiting, stuck = marked.dispatch_all(queuety)
    late = marked.saga(queuety).idempotency_key("later").dispatch(PAYLOAD)
    bench.drain()
    for run in (fanning, waiting):
        queuety.cancel_workflow(run)
    bench.drain()
    with pytest.raises(InvalidTransition, match="compensation that is failed"):
        queuety.delete_workflow(stuck)
    queuety._registry._by_name["fail"] = queuety._registry.get("step")
    queuety.retry_compensation(stuck)
    bench.drain()
    with pytest.raises(InvalidTransition, match="compensations that never ran"):
        queuety.delete_workflow(failed)
    queuety.dismiss_compensation(failed, reason=MARKER)
    for run in (failed, fanning, waiting, stuck):
        queuety.delete_workflow(run)
    assert "is erased" in cli(bench.site, "delete", late, "--yes").stdout

    assert tables_with(bench.site, MARKER) == set()
    assert [run.workflow_id for run in queuety.list_workflows()] == [stranger]
    with pytest.raises(WorkflowNotFound):
        queuety.delete_workflow(failed)


def test_forks_and_started_runs_keep_their_own_copies(desk):
    queuety = desk.queuety
    run = desk.settled(desk.flow("a").start_workflows("items", desk.flow("b")).wait_for_signal("go"), PAYLOAD)
    fork = queuety.fork_workflow(run)
    started = desk.status(run).state["started_workflow_ids"]
    desk.cancel(run)
    queuety.delete_workflow(run)

    assert [desk.status(one).state["letter"] for one in (fork, *started)] == [PAYLOAD["letter"]] * 4


def test_a_run_that_purge_would_keep_is_refused_and_nothing_goes(desk):
    queuety = desk.queuety
    parent = desk.settled(
        desk.flow("a")
        .parallel([desk.flow("leg")])
        .run_workflow("c", desk.flow("child"), compensate=False)
        .wait_for_signal("go")
    )
    leg, child = parent + 1, parent + 2
    for run, reason in [
        (parent, "it is waiting_for_signal"),
        (leg, f"undone with workflow {parent}"),
        (child, "needs it"),
    ]:
        with pytest.raises(InvalidTransition, match=reason):
            queuety.delete_workflow(run)
    desk.cancel(parent)
    desk.settled(desk.queuety.workflow("waiter").wait_for_signal("go").wait_for_workflow(child))
    with pytest.raises(InvalidTransition, match=f"its child {child} .* needs it"):
        queuety.delete_workflow(parent)

    assert len(queuety.list_workflows()) == 4


def test_a_delete_reads_none_of_the_runs_that_wait_for_another(bench, monkeypatch):
    queuety, read = bench.queuety, []
    unfinished = queuety.workflow("slow").wait_for_signal("never").dispatch()
    free, needed = (bench.flow(name).dispatch() for name in (bench.handler("a"), bench.handler("b")))
    flow = queuety.workflow("waiter").wait_for_workflows("others")
    for others in [[unfinished]] * 20 + [[unfinished, needed]]:
        flow.dispatch({"others": others})
    bench.drain()
    view = bench.engine.view
    monkeypatch.setattr(bench.engine, "view", lambda run: read.append(run) or view(run))

    queuety.delete_workflow(free)
    assert 0 < len(read) <= 2  # one for each definition
    with pytest.raises(InvalidTransition, match="needs it"):
        queuety.delete_workflow(needed)
