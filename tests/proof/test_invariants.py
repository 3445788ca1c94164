"""The invariants can fail. Each test makes the engine do what a faulty one would have done.

Breaking the engine takes its own parts. ``test_false_histories.py`` has the cases that need none.
"""

import math
from contextlib import closing

import pytest

from queuety_celery import Limit
from queuety_celery.engine import wakeups
from queuety_celery.engine.limits.locked import LockedAllowances
from queuety_celery.errors import DatabaseUnavailable
from queuety_celery.store.queries import events, jobs, tickets, timeline
from queuety_celery.store.tables import schema
from queuety_celery.worker import faults
from tests.proof import workload
from tests.proof.invariants import Halt
from tests.proof.workload import Part, Recipe
from tests.proof.world import LEASE_SECONDS, RELAY_CRASH_POINTS, TASK_CRASH_POINTS, World


@pytest.fixture
def world():
    with closing(World()) as world:
        yield world


def dispatch(world, kind="work", inner=()):
    with world.process():
        return workload.build(world.queuety, Recipe((Part(kind, inner=inner),))).dispatch(workload.PAYLOAD)


def start_handler(world):
    world.deliver(world.messages.pop())
    return world.in_flight[-1]


def job(world):
    return world.database.run(lambda db: db.execute(schema.jobs.select()).one())


def alter_job(world, **values):
    world.database.run(lambda db: db.execute(schema.jobs.update().values(**values)))


def history_of(world, run, kind):
    return world.database.run(lambda db: timeline.read(db, run, only=[kind]))


def alter_event(world, run, event, **details):
    event.details.update(details)
    world.database.run(lambda db: events.rewrite(db, run, event))


def lose_lease(world):
    world.jump(LEASE_SECONDS + 1)
    world.relay_pass()


def broken_at_the_end(world, run, halts=None):
    for _ in range(20):
        while world.in_flight:
            world.proceed(world.in_flight[0])
        if world.messages:
            world.deliver(world.messages.pop())
        else:
            world.jump(1)
            world.relay_pass()
    assert world.queuety.workflow_status(run).status == "completed"
    return broken_now(world, halts)


def broken_now(world, halts=None):
    return {line.partition(":")[0] for line in world.evidence({}, halts).violations()}


@pytest.mark.parametrize("fence_holds", [True, False])
@pytest.mark.parametrize("only_worker", [None, "world"])
def test_a_result_from_a_lease_that_was_lost_before_a_retry_is_found(world, fence_holds, only_worker):
    world.only_worker = only_worker
    run = dispatch(world, "broken")
    stale, its_claim = start_handler(world), job(world).claim
    lose_lease(world)
    world.proceed(start_handler(world))
    world.mended.add(run)
    with world.process():
        world.queuety.retry_workflow(run)
    start_handler(world)
    assert job(world).attempt == 1  # as the stale worker's is
    if not fence_holds:
        alter_job(world, claim=its_claim)
    world.proceed(stale)

    # The rightful worker's result is then the one that is refused.
    broken = {"takes_nothing_from_a_lost_lease", "records_each_claim_once", "has_a_whole_timeline"}
    assert broken_at_the_end(world, run) == (set() if fence_holds else broken)


@pytest.mark.parametrize("fence_holds", [True, False])
def test_a_result_from_a_batch_that_was_lost_is_found(world, fence_holds):
    run = dispatch(world, "batched")
    stale, claimed = start_handler(world), job(world)
    lose_lease(world)
    if not fence_holds:
        world.database.run(lambda db: db.execute(schema.jobs.insert().values(**claimed._mapping)))
    while stale in world.in_flight:
        world.proceed(stale)

    assert ("takes_nothing_from_a_lost_lease" in broken_now(world)) != fence_holds
    assert not fence_holds or broken_at_the_end(world, run) == set()


@pytest.mark.parametrize(
    ("index", "broken"), [(1, set()), (2, {"has_a_whole_timeline", "repeats_no_handler_that_returned"})]
)
def test_a_lost_batch_excuses_only_the_calls_of_its_own_items(world, index, broken):
    run = dispatch(world, "batched_flaky")  # the first batch has the items 0 and 1
    world.kill(start_handler(world))
    lost = world.calls[-1]
    lose_lease(world)
    assert broken_at_the_end(world, run) == set()
    own = next(call for call in world.calls if call.index == index)
    world.calls.insert(0, lost._replace(id="new", index=index, key=own.key, stage="returned"))

    assert broken_now(world) == broken


@pytest.mark.parametrize("numbers", [(1, 1), (2, 1), (1, 3), (1, None)])
def test_visits_that_are_not_numbered_in_order_are_found(world, numbers):
    run = dispatch(world)
    assert broken_at_the_end(world, run) == set()
    for event, number in zip(history_of(world, run, "step_completed"), numbers, strict=True):
        alter_event(world, run, event, **{events.VISIT: number})

    assert broken_now(world) == {"commits_each_visit_once"}


def test_a_claim_that_is_recorded_for_two_attempts_is_found(world):
    run = dispatch(world)
    stale, its_claim = start_handler(world), job(world).claim
    world.kill(stale)
    lose_lease(world)
    assert broken_at_the_end(world, run) == set()
    alter_event(world, run, history_of(world, run, "step_completed")[0], claim=its_claim)

    assert broken_now(world) == {"records_each_claim_once"}


@pytest.mark.parametrize(("offset", "broken"), [(2, {"records_each_claim_once"}), (3, set())])
def test_a_lost_batch_ends_a_claim_for_each_of_its_items(world, offset, broken):
    run = dispatch(world, "batched")
    stale, its_claim = start_handler(world), job(world).claim
    world.kill(stale)
    lose_lease(world)
    assert broken_at_the_end(world, run) == set()
    alter_event(world, run, history_of(world, run, "branch_completed")[0], claim=its_claim + offset)

    assert broken_now(world) == broken


def test_an_old_message_that_meets_a_retry_on_the_same_worker_is_another_attempt(world):
    world.only_worker = "world"
    run = dispatch(world, "broken")
    (old,) = world.messages
    world.proceed(start_handler(world))
    world.mended.add(run)
    with world.process():
        world.queuety.retry_workflow(run)
    world.deliver(old)

    assert broken_at_the_end(world, run) == set()
    assert len({(call.attempt, call.task_id) for call in world.calls if call.handler == "broken"}) == 1


@pytest.mark.parametrize("is_blamed", [False, True])
def test_an_outage_that_is_blamed_on_the_handler_is_found(world, monkeypatch, is_blamed):
    if is_blamed:
        monkeypatch.setattr(faults, "of_handler_error", lambda *_, **__: faults.Fault.HANDLER)
    run = dispatch(world)
    with world.process():
        start_handler(world).throw(DatabaseUnavailable("an outage"))

    assert broken_at_the_end(world, run) == ({"uses_no_attempt_on_the_environment"} if is_blamed else set())


def test_an_attempt_that_is_used_without_an_event_is_found(world):
    run = dispatch(world)
    alter_job(world, attempt=1)

    assert broken_at_the_end(world, run) == {"uses_no_attempt_on_the_environment"}


@pytest.mark.parametrize(
    ("halt", "explains"),
    [
        (Halt("world", None, 0, math.inf), True),
        (Halt("another worker", None, 0, math.inf), False),
        (Halt("world", -1, 0, math.inf), False),
        (Halt("world", None, 0, 1), False),
        (Halt("world", None, math.inf, math.inf), False),
    ],
    ids=["its own", "another worker's", "another process's", "an earlier one", "a later one"],
)
def test_a_lost_lease_needs_a_halt_of_its_own_process(world, halt, explains):
    world.only_worker = "world"
    run = dispatch(world)
    start_handler(world)
    lose_lease(world)

    assert broken_at_the_end(world, run, [halt]) == (
        set() if explains else {"uses_no_attempt_on_the_environment"}
    )


def test_a_result_that_is_thrown_away_is_found(world):
    run = dispatch(world)
    start_handler(world)
    claimed = job(world)
    world.database.run(lambda db: jobs.unclaim(db, run, claimed.id, claimed.claim))

    assert broken_at_the_end(world, run) == {"repeats_no_handler_that_returned", "has_a_whole_timeline"}


def test_a_worker_can_die_between_its_claim_and_its_handler(world):
    dispatch(world)
    world.deliver(world.messages.pop(), crash_at=1)

    assert (job(world).status, world.calls, world.in_flight) == ("running", [], [])


def test_the_crash_points_reach_the_end_of_a_task_and_of_a_relay_pass(world):
    dispatch(world, "pay")
    world.deliver(world.messages.pop(), crash_at=TASK_CRASH_POINTS)
    assert len(world.messages) == 1

    start_handler(world)
    world.jump(LEASE_SECONDS + 1)
    world.relay_pass(crash_at=RELAY_CRASH_POINTS)
    assert len(world.messages) == 1


@pytest.mark.parametrize("kind", ["ship", "metered", "takes_turns"])
def test_a_limit_that_is_exceeded_is_found(world, monkeypatch, kind):
    monkeypatch.setattr(LockedAllowances, "has_room", lambda *_: True)
    monkeypatch.setattr(workload, "METER", Limit("meter", rate="2/h"))  # however slowly the test runs
    recipe = Recipe((Part("work" if kind == "takes_turns" else kind),), takes_turns=kind == "takes_turns")
    with world.process():
        runs = [workload.build(world.queuety, recipe).dispatch(workload.PAYLOAD) for _ in range(3)]
    while world.messages:
        world.deliver(world.messages.pop(0))
        if kind == "metered":
            world.proceed(world.in_flight[0])  # one at a time, so that only the rate is exceeded

    assert broken_at_the_end(world, runs[0]) == {"limit"}
    assert bool(world.excesses) == (kind == "ship")


def test_a_slot_that_is_not_freed_is_found(world, monkeypatch):
    monkeypatch.setattr(tickets, "delete", lambda *_: 0)

    assert broken_at_the_end(world, dispatch(world, "metered")) == {"leak"}


def test_a_link_to_an_awaited_run_that_is_not_deleted_is_found(world, monkeypatch):
    monkeypatch.setattr(wakeups, "stop_awaiting", lambda _: None)
    run = dispatch(world, "agents", (Part("work"),))

    assert broken_at_the_end(world, run) == {"leaves_no_rows_behind"}


def test_a_delay_that_has_lost_its_job_is_found(world):
    dispatch(world, "delay")
    assert broken_now(world) == set()
    world.database.run(lambda db: db.execute(schema.jobs.delete()))

    assert broken_now(world) == {"ends_or_waits_for_a_reason"}


def test_an_event_that_is_missing_is_found(world):
    run = dispatch(world)
    with world.process():
        world.queuety.pause_workflow(run)
        world.queuety.resume_workflow(run)
    world.database.run(lambda db: db.execute(schema.events.delete().where(schema.events.c.kind == "paused")))

    assert broken_at_the_end(world, run) == {"has_a_whole_timeline"}


def test_a_last_event_that_is_missing_is_found(world):
    run = dispatch(world)
    with world.process():
        world.queuety.pause_workflow(run)
    assert broken_now(world) == set()
    world.database.run(lambda db: db.execute(schema.events.delete().where(schema.events.c.kind == "paused")))

    assert broken_now(world) == {"has_a_whole_timeline"}


@pytest.mark.parametrize(("owner", "broken"), [(1, "leaves_no_rows_behind"), (2, "orphan rows")])
def test_a_row_is_found_even_in_a_table_that_the_invariants_have_not_heard_of(world, owner, broken):
    run = dispatch(world)
    world.database.run(lambda db: db.exec_driver_sql(f"CREATE TABLE queuety_new AS SELECT {owner} AS run_id"))

    assert broken_at_the_end(world, run) == {broken}
