"""``restart``, and the purging of rounds."""

import dataclasses

import pytest
from sqlalchemy import func, select

from queuety_celery import DefinitionError, InvalidTransition, Limit
from queuety_celery.dashboard import create_app
from queuety_celery.store.tables import schema
from tests.support.tills import raising

LONG = "x" * 2000


def monthly(desk, **options):
    return desk.flow("charge", undoable=True).wait_for_signal("next", "got", name="wait").restart(**options)


def go(desk, run, times=1):
    for _ in range(times):
        desk.queuety.signal(run, "next")
        desk.drain()
    return desk.status(run)


def rows(engine):
    tables = [table for table in schema.metadata.sorted_tables if "run_id" in table.c or table is schema.runs]
    counts = engine.database.run(
        lambda db: [db.scalar(select(func.count()).select_from(one)) for one in tables]
    )
    return {table.name: count for table, count in zip(tables, counts, strict=True) if count}


def test_a_cancel_undoes_only_the_present_round(desk):
    run = desk.settled(monthly(desk).idempotency_key("ada"))
    assert (desk.status(run).round, go(desk, run, 2).round) == (1, 3)

    assert desk.cancel(run).compensation == "completed"
    assert desk.names(run) == ["charge"] * 3 + ["undo_charge"]
    assert (len(set(desk.keys("charge"))), desk.queuety.find_workflow("desk", "ada")) == (3, run)


def test_children_of_earlier_rounds_are_settled_and_their_keys_never_come_again(desk):
    child = desk.flow("leg", undoable=True, after=desk.queuety.workflow("leg"))
    flow = desk.queuety.workflow("parent").for_each("items", child).run_workflow("child", child)
    run = desk.settled(flow.wait_for_signal("next", "got").restart(keep=["items"]), {"items": [1]})
    go(desk, run, 2)
    desk.cancel(run)

    assert (len(set(desk.keys("leg"))), len(desk.keys("undo_leg"))) == (6, 2)
    desk.queuety.delete_workflow(run)
    assert desk.queuety.list_workflows() == []


def test_it_keeps_the_named_keys_those_of_searches_and_limits_and_its_slot(desk):
    flow = (
        monthly(desk, keep=["plan", "absent"])
        .search_by("customer")
        .with_limit(Limit("one", concurrency=1, per="tenant"))
    )
    payload = {"plan": "gold", "customer": 7, "tenant": "t", "other": 1}
    run, behind = desk.settled(flow, payload), desk.settled(flow, {**payload, "customer": 8})
    go(desk, run)

    assert desk.calls[-1].state == {"plan": "gold", "customer": 7, "tenant": "t"}
    assert [one.workflow_id for one in desk.queuety.list_workflows(where={"customer": 7})] == [run]
    assert desk.status(behind).wait_type == "limit"


def test_signals_that_came_early_are_kept_and_an_answer_is_not(desk):
    gate = desk.queuety.workflow("detour").wait_for_approval(name="gate")
    run = desk.settled(
        desk.flow("charge")
        .wait_for_signal("next", "got")
        .choose("never", {True: gate}, "again")
        .restart(name="again"),
        {"never": False},
    )
    desk.queuety.pause_workflow(run)
    for _ in range(3):
        desk.queuety.signal(run, "next")
    desk.queuety.resume_workflow(run)

    assert desk.finish(run).round == 4
    with pytest.raises(InvalidTransition, match="in a loop"):
        desk.queuety.approve_workflow(run)


@pytest.mark.parametrize("step", ["handler", "delay", "time-out"])
@pytest.mark.slow
def test_a_flood_of_signals_does_not_prevent_the_next_round(desk, step):
    def echo(state, data):
        if desk.status(run).round < 3:
            desk.queuety.signal(run, "note")
        return {"notes": state.get("notes", 0) + 1}

    flow = {
        "handler": desk.flow("work"),
        "delay": desk.flow().delay(0.001),
        "time-out": desk.flow().wait_for_signal("never", timeout=0.001, on_timeout="decide"),
    }[step].then(
        desk.step("decide", lambda state: {"_next_step": "end" if desk.status(run).round == 3 else None}),
        "decide",
    )
    run = flow.restart().goto("__end__", name="end").on_signal("note", desk.step("note", echo)).dispatch()
    desk.max_steps = 2000
    desk.queuety.signal(run, "note")
    ended = desk.finish(run)

    assert (ended.status, ended.round) == ("completed", 3)
    assert ended.state["notes"] == len(desk.queuety.workflow_signals(run))


def test_budgets_and_the_deadline_start_again(desk):
    run = (
        desk.flow("work")
        .delay(days=1)
        .restart()
        .max_transitions(3)
        .max_cost_units(1)
        .must_complete_within(100_000)
        .dispatch()
    )
    desk.skip(days=5.5)

    assert (desk.status(run).status, desk.status(run).round) == ("running", 6)


def test_it_takes_the_newest_registered_definition(desk):
    old = (
        desk.flow("x", "y", "z")
        .parallel([desk.step("a"), desk.step("b")], name="both")
        .wait_for_signal("next", "got")
        .restart()
    )
    run = desk.settled(old)
    assert go(desk, run).definition_hash == old._definition.hash
    desk.queuety.register_workflow(monthly(desk).version("2").with_limit(Limit("new", concurrency=1)))

    now = go(desk, run)
    assert (now.definition_version, now.current_step_name, desk.names(run)[-1]) == ("2", "wait", "charge")
    assert desk.queuety.list_limits()[0].running == 1
    assert [event.note for event in desk.queuety.workflow_timeline(run) if event.kind == "restarted"] == [
        "round 2",
        "round 3",
    ]
    assert create_app(desk.queuety, token="t").test_client().get(f"/runs/{run}").status_code == 200


def test_a_rewind_and_an_upgrade_stay_within_the_round(desk):
    flow = desk.flow("a").wait_for_signal("next", "got", name="wait").then(desk.step("b"), "b")
    run = desk.settled(flow.restart(name="again"))
    go(desk, run)

    with pytest.raises(InvalidTransition, match="in this round"):
        desk.queuety.rewind_workflow(run, "b")
    desk.queuety.rewind_workflow(run, "a")
    desk.queuety.upgrade_workflow(run, flow.compensate_with(desk.step("undo_b")).restart(name="again"))
    assert (desk.cancel(run).round, desk.keys("undo_b")) == (2, [])


def in_doubt(desk):
    flow = desk.queuety.workflow("doubtful").then(desk.step("charge", raising(TimeoutError())), "charge")
    return flow.compensate_with(desk.step("refund")).on_error(TimeoutError, "__next__")


@pytest.mark.parametrize("where", ["own step", "branch", "child", "leg that cannot be undone"])
def test_it_fails_in_doubt_until_a_person_has_settled_that(desk, where):
    leg = desk.flow("paid", after=desk.queuety.workflow("leg")).compensate_with(
        desk.step("undo", raising(KeyError()))
    )
    first = {
        "own step": in_doubt(desk),
        "branch": desk.flow().for_each("items", "charge", mode="all_settled").compensate_with("refund"),
        "child": desk.flow().run_workflow("child", in_doubt(desk)),
        "leg that cannot be undone": desk.flow().for_each(
            "items", leg.then(desk.step("fail", raising(KeyError()))), mode="all_settled"
        ),
    }[where]
    run = desk.settled(first.then(desk.step("last")).restart().compensate_on_failure(), {"items": [1]})
    failed = desk.status(run)
    assert (failed.status, failed.round, "InDoubt: " in failed.error) == ("failed", 1, True)
    assert "dismiss_compensation" in desk.queuety.explain_workflow(run).actions
    desk.queuety.retry_workflow(run)
    assert desk.finish(run).status == "failed"

    desk.queuety.dismiss_compensation(run, reason="refunded by hand")
    desk.queuety.retry_workflow(run)
    assert (desk.finish(run).round, desk.keys("refund")) == (2, [])


def test_it_waits_for_a_leg_that_is_being_undone(desk):
    leg = desk.flow("paid", after=desk.queuety.workflow("leg")).compensate_with("undo")
    desk.queuety.handler(name="undo", backoff=[60])(lambda state: None)
    desk.fail("undo", times=1)
    legs = desk.flow().for_each("items", leg.then(desk.step("fail", raising(KeyError()))), mode="all_settled")
    run = desk.settled(legs.restart(keep=[]), {"items": [1]})
    assert (desk.status(run).round, desk.queuety.explain_workflow(run).cause) == (1, "compensating")

    desk.skip(61)
    assert desk.status(run).round == 2


def test_only_a_run_of_its_own_can_restart(desk):
    endless = desk.flow().wait_for_signal("next").restart()
    for build in (
        lambda: desk.flow().run_workflow("child", endless),
        lambda: desk.flow().for_each("items", endless),
        lambda: desk.flow().run_workflow("child", desk.flow().goto(endless)),
        lambda: endless.compensate_with(desk.step("undo")),
        lambda: desk.flow().restart(keep="plan"),
    ):
        with pytest.raises(DefinitionError):
            build()
    assert desk.run(desk.flow().start_workflows("items", endless), {"items": [1]}).status == "completed"


def test_an_export_goes_on_in_its_round(desk):
    run = desk.settled(monthly(desk))
    go(desk, run)
    desk.queuety.pause_workflow(run)
    copy = desk.queuety.replay_workflow(desk.queuety.export_workflow(run))
    desk.queuety.resume_workflow(copy)

    assert go(desk, copy).round == 3
    desk.queuety.purge(0)
    assert desk.queuety.workflow_timeline(copy)[0].note == "round 3"


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_purge_keeps_an_endless_runs_rows_bounded(bench):
    queuety = bench.queuety
    grow = bench.handler(
        "grow", does=lambda state: {"count": state["count"] + 1, "text": f"{state['count']}{LONG}"}
    )
    child = queuety.workflow("child").then(bench.handler("inner")).compensate_with("inner")
    flow = queuety.workflow("endless").then(grow).compensate_with("inner").run_workflow("child", child)
    run = (
        flow.start_workflows("items", child)
        .wait_for_signal("go", "got")
        .restart()
        .dispatch({"count": 0, "kept": LONG, "items": [1]})
    )
    queuety.signal(run, "unheard", LONG)
    sizes = []
    for _ in range(2):
        for _ in range(3):
            bench.go(run)
        queuety.purge(3600)
        before = rows(bench.engine)
        queuety.purge(0)
        sizes.append(rows(bench.engine))
        assert before["queuety_events"] > 2 * sizes[-1]["queuety_events"]

    assert sizes[0] == sizes[1]
    assert (bench.status(run).state["kept"], [one.name for one in queuety.workflow_signals(run)]) == (
        LONG,
        ["unheard"],
    )
    assert queuety.workflow_timeline(run)[1].kind == "restarted"
    assert queuety.workflow_state_at(run, 0)["count"] == 7


def test_a_signals_id_outlasts_its_round_for_as_long_as_keys_do(desk):
    run = desk.settled(monthly(desk))

    def pay():
        desk.queuety.signal(run, "next", signal_id="payment 1")
        desk.drain()
        desk.queuety.purge(0)
        return desk.status(run).round

    assert (pay(), pay()) == (2, 2)
    desk.skip(days=401)
    go(desk, run)
    desk.queuety.purge(0)
    assert pay() == 4


@dataclasses.dataclass
class Basket:
    plan: str
    items: list = dataclasses.field(default_factory=list)


def test_a_round_starts_with_the_defaults_of_its_state_class(desk):
    run = desk.settled(
        desk.flow("a", after=desk.queuety.workflow("typed", state=Basket))
        .wait_for_signal("next", "got")
        .restart(keep=["plan"]),
        {"plan": "gold", "items": [1]},
    )
    go(desk, run)

    assert desk.calls[-1].state == {"plan": "gold", "items": []}
