"""``export_workflow`` and ``replay_workflow``."""

import json
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pytest

from queuety_celery import InvalidPayload, InvalidTransition
from tests.app import order
from tests.support.desk import Desk
from tests.support.fans import (
    BRANCHES,
    PAYLOAD,
    add_fan,
    both_kinds,
    branches_shown,
    wait_for_recorded_branches,
)
from tests.support.lab import DATABASES

VERSION_1 = Path(__file__).parents[1] / "released" / "export_version_1.json"


@pytest.fixture
def target(shared_site, database):
    """Another site, with its own broker and worker, on the next kind of database."""
    target = shared_site(DATABASES[DATABASES.index(database) - 1])
    yield target
    target.gates.release_all()


@pytest.fixture
def other():
    with Desk() as other:
        other.flow("a", "b", "work", undoable=True)
        yield other


def move(run, source, target):
    return target.queuety.replay_workflow(json.dumps(source.queuety.export_workflow(run)))


@pytest.mark.all_databases
def test_a_running_run_goes_on_with_the_key_of_the_step_in_flight(site, target):
    payload = {"price": Decimal("9.90"), "odd": "\ud800\0é", "text": "long " * 5000, "big": 2**70}
    site.gates.hold("charge")
    run = order.order_saga(site.queuety).dispatch(payload)
    theirs = site.effects.wait_for(run, "charge")

    moved = move(run, site, target)

    assert target.finish(moved).state == {**payload, **order.SHIPPED}
    charge, ship = target.effects.of(moved)
    assert (charge.name, charge.attempt, charge.idempotency_key) == ("charge", 1, theirs.idempotency_key)
    assert target.queuety.workflow_state_at(moved, "reserve") == {**payload, **order.RESERVED}
    site.gates.release("charge")
    assert site.effects.wait_for(run, "ship").idempotency_key != ship.idempotency_key


@pytest.mark.all_databases
def test_a_sleeping_run_wakes_at_its_time(site, target):
    until = datetime.now(timezone.utc) + timedelta(seconds=0.7)
    run = site.queuety.workflow("nap").delay(until_key="until").then(order.ship).dispatch({"until": until})

    moved = move(run, site, target)

    assert target.finish(moved).status == "completed"
    assert target.effects.wait_for(moved, "ship").time >= until.timestamp()


@pytest.mark.all_databases
def test_a_waiting_run_keeps_the_signals_that_it_has(site, target):
    flow = site.queuety.workflow("gate").wait_for_signals(["paid", "packed"], result_key="got", timeout=600)
    run = flow.then(order.ship).dispatch()
    site.queuety.signal(run, "paid", 30, signal_id="payment")

    moved = move(run, site, target)

    assert target.status(moved).wait_details == {**site.status(run).wait_details, "gate_id": f"{moved}-1"}
    target.queuety.signal(moved, "paid", "a repeated id", signal_id="payment")
    assert len(target.queuety.workflow_signals(moved)) == 1
    target.queuety.signal(moved, "packed", "box")
    assert target.finish(moved).state["got"] == {"paid": 30, "packed": "box"}
    assert site.status(run).status == "waiting_for_signal"


def half_joined(site, kind):
    site.gates.hold("ship")
    run = add_fan(site.queuety.workflow("fan"), kind).dispatch(PAYLOAD)
    wait_for_recorded_branches(site, run, 2)
    return run


@both_kinds
@pytest.mark.all_databases
def test_a_half_joined_run_reruns_no_finished_branch(site, target, kind):
    moved = move(half_joined(site, kind), site, target)

    assert branches_shown(target.finish(moved).state) == BRANCHES
    assert target.effects.names(moved) == ["ship"]


@pytest.mark.databases("mysql")
def test_a_half_joined_run_moves_to_an_empty_database_of_the_same_kind(site, private_site):
    moved = move(half_joined(site, "for_each"), site, private_site)
    private_site.start_worker("--pool=solo")

    assert branches_shown(private_site.finish(moved).state) == BRANCHES
    assert private_site.effects.names(moved) == ["ship"]


@pytest.mark.all_databases
def test_a_child_moves_with_its_parent(site, target):
    site.gates.hold("charge")
    run = site.queuety.workflow("parent").run_workflow("child", order.order_saga(site.queuety)).dispatch()
    (child,) = site.wait_for_status(run, status="waiting_for_workflows").waiting_for
    site.effects.wait_for(int(child), "charge")

    moved = move(run, site, target)

    assert target.finish(moved).state == order.SHIPPED
    (copy,) = [one for one in target.queuety.list_workflows() if one.parent_workflow_id == moved]
    assert target.effects.names(copy.workflow_id) == ["charge", "ship"]


@pytest.mark.parametrize("in_flight", ["refund", "apologise"])
@pytest.mark.all_databases
def test_compensation_goes_on_with_the_same_snapshots_and_keys(site, target, in_flight):
    site.gates.hold(in_flight)
    run = order.order_saga(site.queuety).wait_for_signal("never").dispatch()
    site.wait_for_status(run, status="waiting_for_signal")
    site.queuety.cancel_workflow(run)
    site.effects.wait_for(run, in_flight)

    moved = move(run, site, target)
    site.gates.release(in_flight)

    assert (target.finish(moved).compensation, site.finish(run).compensation) == ("completed",) * 2
    ours, theirs = (
        [(effect.name, effect.details, effect.idempotency_key) for effect in effects]
        for effects in (target.effects.of(moved), site.effects.of(run))
    )
    assert ours == theirs[site.effects.names(run).index(in_flight) :]


def test_a_childs_failed_compensation_can_be_retried_through_the_replayed_parent(desk, other):
    child = desk.flow("work", undoable=True).wait_for_signal("never")
    run = desk.settled(desk.flow("a", undoable=True).run_workflow("child", child))
    desk.fail("undo_work")
    assert desk.cancel(run).compensation == "failed"

    moved = move(run, desk, other)
    other.drain()
    assert (other.status(moved).compensation, other.calls) == ("failed", [])
    other.queuety.retry_compensation(moved)

    assert other.finish(moved).compensation == "completed"
    assert [call.name for call in other.calls] == ["undo_work"]


def test_a_step_that_was_in_flight_counts_as_started(desk, other):
    exports = []
    desk.during("a", lambda run: exports.append(desk.queuety.export_workflow(run)))
    desk.settled(desk.flow("a").compensate_with(desk.step("undo_a"), partial=True))

    moved = other.queuety.replay_workflow(exports[0])
    other.cancel(moved)

    assert other.names(moved) == ["undo_a"]


@pytest.mark.parametrize("status", ["paused", "failed", "completed"])
def test_a_run_that_stands_still_is_replayed_as_it_stands(desk, other, status):
    flow = desk.flow("a", "b")
    if status == "paused":
        desk.during("a", desk.queuety.pause_workflow)
    elif status == "failed":
        desk.fail("b")
    run = desk.settled(flow)
    desk.queuety.put_artifact(run, "note", b"\xff")

    moved = move(run, desk, other)

    assert (other.drain(), other.status(moved).status) == (0, status)
    assert other.queuety.workflow_timeline(moved)[:-1] == desk.queuety.workflow_timeline(run)
    assert other.queuety.workflow_artifacts(moved) == desk.queuety.workflow_artifacts(run)
    if status != "completed":
        (other.queuety.resume_workflow if status == "paused" else other.queuety.retry_workflow)(moved)
        assert (other.finish(moved).status, other.names(moved)) == ("completed", ["b"])


def test_a_deadline_keeps_its_time(desk, other):
    run = desk.settled(desk.flow().wait_for_signal("never").must_complete_within(hours=1))

    moved = move(run, desk, other)

    assert other.status(moved).budget["deadline"] == desk.status(run).budget["deadline"]
    assert "DeadlineExceeded" in other.finish(moved).error


def test_the_runs_key_moves_with_it_unless_it_is_taken(desk, other):
    flow = desk.flow("a").idempotency_key("order 1")
    run = flow.dispatch()

    first, second = move(run, desk, other), move(run, desk, other)
    third = move(second, other, other)

    assert [other.finish(one).idempotency_key for one in (first, second, third)] == ["order 1", None, None]
    assert len(other.keys("a")) == 3
    assert len(set(other.keys("a"))) == 1


def test_a_run_that_waits_for_others_is_replayed_only_beside_them(desk, other):
    flow = desk.flow().start_agents("items", desk.flow().wait_for_signal("go")).delay(hours=1)
    run = desk.settled(flow.wait_for_agents().delay(days=1), {"items": [1]})
    strangers = [other.settled(other.flow("a")) for _ in range(2)]

    for _ in ("before the wait", "at the wait"):
        with pytest.raises(
            InvalidPayload, match=f"for workflow {strangers[1]}, which is not in this database"
        ):
            move(run, desk, other)
        desk.skip(hours=1)
    beside = move(run, desk, desk)
    desk.queuety.signal(run + 1, "go")
    desk.drain()

    after_the_wait = move(run, desk, other)
    assert other.finish(after_the_wait).state == desk.finish(beside).state == desk.finish(run).state


def test_a_rewind_of_a_copy_never_takes_a_strangers_result(desk, other):
    flow = desk.flow("a").start_agents("items", desk.flow("work"), name="start").wait_for_agent_group()
    document = desk.queuety.export_workflow(desk.settled(flow, {"items": [1]}))
    for name in ("stranger", "stranger", "work"):
        other.settled(other.flow(name))
    near, far = (place.queuety.replay_workflow(document) for place in (desk, other))

    with pytest.raises(InvalidTransition, match="workflow 2 of another database"):
        other.queuety.rewind_workflow(far, "start")

    desk.queuety.rewind_workflow(near, "start")
    assert list(desk.finish(near).state["agent_results"]) == ["2"]
    for to_step in ("a", "start"):  # the second time, the group is its own
        other.queuety.rewind_workflow(far, to_step)
        assert list(other.finish(far).state["agent_results"]) == [str(far + 1)]


def test_a_fork_of_a_copy_never_takes_a_strangers_result(desk, other):
    awaited = desk.settled(desk.flow().wait_for_signal("never"))
    source = desk.settled(desk.flow().wait_for_workflow(awaited))
    desk.cancel(source)
    assert other.settled(other.flow("stranger")) == awaited
    copy = other.queuety.replay_workflow(desk.queuety.export_workflow(source))

    with pytest.raises(InvalidTransition, match=f"workflow {awaited} of another database"):
        other.queuety.fork_workflow(copy)


def test_a_wait_that_a_loop_leads_back_to_is_still_ahead(desk, other):
    flow = desk.flow().wait_for_workflow("id", name="wait").delay(days=1).repeat_until("wait", "done")
    run = desk.settled(flow, {"id": desk.settled(desk.flow("a"))})

    with pytest.raises(InvalidPayload, match="not in this database"):
        move(run, desk, other)


def edited(document, **changes):
    return {**document, "run": {**document["run"], **changes}}


def without(document, key):
    return {name: value for name, value in document.items() if name != key}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: json.dumps(good)[:-200], r"not whole JSON .*char \d+"),
        (lambda good: b"", "not whole JSON"),
        (lambda good: b"\x89PNG\r\n\x1a\n", "not whole JSON"),
        (lambda good: None, "not an export"),
        (lambda good: [good], "not an export"),
        (lambda good: good["run"], "not an export"),
        (lambda good: {**good, "format": "other"}, "not an export"),
        (lambda good: {**good, "version": 4}, "has version 4, and this release reads up to version 3"),
        (lambda good: without(good, "run"), "truncated or edited"),
        (lambda good: without(good, "checksum"), "truncated or edited"),
        (lambda good: edited(good, snapshots=[]), "truncated or edited"),
        (
            lambda good: edited(good, child=edited({"run": good["run"]["child"]}, step=0)),
            "truncated or edited",
        ),
        (lambda good: edited(good, state={"price": Decimal(1)}), "truncated or edited"),
    ],
)
def test_a_bad_export_is_refused_whole(desk, spoil, message):
    with pytest.raises(InvalidPayload, match=message):
        desk.queuety.replay_workflow(spoil(json.loads(VERSION_1.read_bytes())))
    assert desk.queuety.list_workflows() == []


def test_a_refusal_half_way_through_leaves_nothing(desk, other):
    child = desk.flow().start_agents("items", desk.flow().wait_for_signal("go")).wait_for_agents()
    run = desk.settled(desk.flow().run_workflow("child", child), {"items": [1]})

    with pytest.raises(InvalidPayload, match="not in this database"):
        move(run, desk, other)
    assert (other.queuety.list_workflows(), other.drain()) == ([], 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_of_version_1_still_opens(other, encoding):
    """Never make this file again: every later release must go on from it as it is."""
    other.step("double", lambda state, item, index: item * 2)
    saved = VERSION_1.read_text("ascii").replace("\n", "\r\n").encode(encoding)

    run = other.queuety.replay_workflow(saved)
    other.queuety.resume_workflow(run + 1)

    status = other.finish(run)
    assert (status.status, status.idempotency_key) == ("waiting_for_signal", "order 1")
    assert [result["output"] for result in status.state["doubled"]["results"]] == [2, 4, 6]
    assert (status.state["price"], status.state["paid"]) == (Decimal("9.90"), 30)
    assert list(other.queuety.stream_chunks(run, "greet")) == ["Hello"]
    assert other.queuety.workflow_artifact(run, "note").content == "fragile"
    other.cancel(run)
    assert [(call.name, call.key) for call in other.calls] == [
        ("double", "e73b20e6-2ee7-5335-a5c6-dccb56c8a56b"),
        ("undo_a", "9a02be71-e783-5d17-bff8-ea619c03c91e"),
    ]
