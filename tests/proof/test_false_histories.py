"""The invariants can fail. Each case takes a sound history, and alters what was read of it."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import pytest

from queuety_celery import WorkflowSignal
from tests.chaos.audit import outcomes
from tests.proof import internals, invariants, workload
from tests.proof.reference import fault_free_state
from tests.proof.workload import Part, Recipe
from tests.proof.world import World

WORK, GATE = Part("work"), Part("signal", None)


class Story(NamedTuple):
    """A run of these parts goes as far as it can. Then the operator does one thing, and it goes on."""

    parts: tuple
    then: str | None = None
    listens: bool = False


PLAIN = Story((WORK, Part("pay"), Part("all")))
WAITING = Story((GATE,))
WAITING_FOR_CHILD = Story((Part("child", "whole", (WORK, GATE)),))
ANSWERED = Story((GATE,), "answer", listens=True)
UNDONE = Story((WORK, WORK, GATE), "cancel")
UNDONE_IN_STEP = Story((Part("broken", "partial"),), "cancel")
UNDONE_IN_CHILD = Story((WORK, Part("child", None, (WORK, GATE))), "cancel")
FAILED_IN_CHILD = Story((Part("child", None, (Part("broken"),)),))
LEGS = Story((WORK, Part("legs", "whole", (WORK,)), WORK, GATE))
LEGS_UNDONE = LEGS._replace(then="cancel")
LEGS_CAUGHT = Story((Part("caught_legs", None, (WORK,)),))
OWNED_CHILD_UNDONE = Story((Part("owned_child", None, (WORK,)), WORK, GATE), "cancel")
LOOP_UNDONE = Story((Part("loop", None, (Part("legs", "whole", (WORK,)),)), GATE), "cancel")


def play(world, story):
    def go_on():
        while world.in_flight or world.messages:
            world.proceed(world.in_flight[0]) if world.in_flight else world.deliver(world.messages.pop(0))

    recipe = Recipe(story.parts, listens=story.listens)
    with world.process():
        run = workload.build(world.queuety, recipe).dispatch(workload.PAYLOAD)
        for _ in range(2 * story.listens):
            workload.send_note(world.queuety, run)
    go_on()
    with world.process():
        if story.then == "cancel":
            world.queuety.cancel_workflow(run)
        elif story.then == "answer":
            workload.answer(world.queuety, world.queuety.workflow_status(run))
    go_on()
    return {run: fault_free_state(story.parts)}


@pytest.fixture(scope="module")
def evidence_of():
    """Read afresh for each case, of a story that is played once."""
    worlds = []

    @cache
    def played(story):
        worlds.append(world := World())
        read = partial(world.evidence, play(world, story))
        assert read().violations() == []
        return read

    yield lambda story: played(story)()
    for world in worlds:
        world.close()


def status(of=lambda run: run, **values):
    def alter(run, _):
        of(run).now = replace(of(run).now, **values)

    return alter


def first_child(run):
    return run.children[0]


def place_of(run, kind, step):
    return next(n for n, one in enumerate(run.events) if one.kind == kind and step in (None, one.step_name))


def without_event(kind, step=None):
    return lambda run, _: run.events.pop(place_of(run, kind, step))


def event_twice(kind, step=None):
    return lambda run, _: run.events.insert(place_of(run, kind, step), run.events[place_of(run, kind, step)])


def without_effects(action, step=None):
    def alter(run, _):
        run.effects = [
            (order, one) for order, one in run.effects if one.action != action or step not in (None, one.step)
        ]

    return alter


def moved(action, step, to, of=lambda run: run):
    """The step's first such call is given another place in the log."""

    def alter(run, _):
        effects = of(run).effects
        place = next(n for n, (_, one) in enumerate(effects) if (one.action, one.step) == (action, step))
        effects[place] = (to, effects[place][1])
        effects.sort()

    return alter


def undo_with_another_state(run, _):
    run.effects = [(n, one._replace(trail=[]) if one.action == "undo" else one) for n, one in run.effects]


def another_call(**values):
    return lambda run, _: run.calls.update(new=next(iter(run.calls.values()))._replace(id="new", **values))


def another_signal(consumed):
    return lambda run, _: run.signals.append(WorkflowSignal("go", {}, None, run.now.created_at, consumed))


def child_that_has_ended(run, _):
    run.status_of = lambda _: "completed"


def one_step_swapped(run, _):
    place = place_of(run, "step_completed", "work0")
    run.events[place] = replace(run.events[place], step_name="last")


def paid_twice(run, evidence):
    evidence.payments[run.id] *= 2


def slot_of_no_run(_, evidence):
    evidence.limits[0] = replace(evidence.limits[0], running=1)


def leg_listed_as(noted):
    return lambda run, evidence: evidence.legs_noted.update({first_child(run).id: noted})


def rows_in(tables):
    return lambda run, evidence: evidence.tables[run.id].update(tables)


def link_left(noted):
    return lambda run, evidence: evidence.links[run.id].add(noted)


def one_visit_further(run, _):
    run.numbering.visit += 1


def one_claim_for_all(run, _):
    run.numbering.claims = dict.fromkeys(run.numbering.claims, range(1))


LAST, FIRST = 1000, -1
CASES = {
    "ends_or_waits_for_a_reason": [
        (UNDONE, status(compensation="running"), "still compensating"),
        (PLAIN, status(status="running"), "is stuck"),
        (WAITING, another_signal(consumed=False), "a signal that it has"),
        (WAITING_FOR_CHILD, child_that_has_ended, "runs that have ended"),
    ],
    "has_a_whole_timeline": [
        (PLAIN, without_event("dispatched"), "has a gap"),
        (PLAIN, without_event("completed"), "does not end so"),
        (ANSWERED, without_event("signal_received"), "signals, and recorded"),
        (PLAIN, lambda run, _: run.calls.popitem(), "a call that nobody made"),
        (UNDONE, without_event("hook_completed"), "has no event for attempt"),
    ],
    "commits_each_visit_once": [
        (ANSWERED, event_twice("step_completed", "signal0"), "transitions"),
        (ANSWERED, without_event("step_completed", "signal0"), "visited last"),
        (PLAIN, one_visit_further, "committed the visits"),
        (PLAIN, one_step_swapped, "visited last"),
        (PLAIN, event_twice("branch_completed"), "a branch twice"),
        (PLAIN, another_call(key="new"), "2 idempotency keys"),
        (LEGS, lambda run, _: run.children.pop(), "has 1 children"),
    ],
    "takes_nothing_from_a_lost_lease": [
        (PLAIN, event_twice("step_completed"), "for a claim ended"),
        (UNDONE, event_twice("compensation_completed"), "for a claim ended"),
        (ANSWERED, event_twice("signal_handled"), "for a claim ended"),
    ],
    "records_each_claim_once": [(PLAIN, one_claim_for_all, "for a claim ended")],
    "uses_no_attempt_on_the_environment": [(UNDONE_IN_STEP, lambda run, _: run.calls.clear(), "used an")],
    "repeats_no_handler_that_returned": [(PLAIN, another_call(), "again after attempt 1")],
    "has_the_fault_free_state": [
        (PLAIN, status(state={"trail": []}), "ended with"),
        (UNDONE, status(state={"trail": ["work1"]}), "took the steps"),
    ],
    "consumes_each_signal_once": [
        (ANSWERED, another_signal(consumed=True), "consumed 4"),
        (ANSWERED, lambda run, _: run.signals.pop(), "consumed 2"),
    ],
    "undoes_newest_first": [
        (UNDONE, status(status="completed"), "is completed, and undid"),
        (UNDONE, moved("undo", "work0", FIRST), "and owed"),
        (UNDONE, without_effects("undo", "work1"), "and owed"),
        (UNDONE, undo_with_another_state, "and owed"),
        (UNDONE, without_effects("hook"), "never ran on_cancel"),
        (UNDONE_IN_STEP, without_effects("undo"), "the step that it stopped in"),
    ],
    "undoes_its_child_first": [(UNDONE_IN_CHILD, moved("undo", "work0", LAST, first_child), "its child")],
    "undoes_the_legs_that_it_must": [
        (LEGS, status(first_child, status="cancelled"), "which is cancelled"),
        (LEGS_UNDONE, status(first_child, status="completed"), "which is completed"),
        (LEGS_UNDONE, status(first_child, compensation="failed"), "compensation failed"),
        (LEGS_CAUGHT, status(first_child, status="failed"), "which is failed"),
        (LEGS, leg_listed_as("open"), "listed as open"),
        (LEGS_UNDONE, leg_listed_as("counted"), "listed as counted"),
        (OWNED_CHILD_UNDONE, status(first_child, status="completed"), "which is completed"),
    ],
    "compensates_each_step_once": [
        (UNDONE, event_twice("compensation_completed"), "recorded"),
        (UNDONE, without_event("compensation_completed"), "recorded"),
        (UNDONE, lambda run, evidence: evidence.undos_noted[run.id].update(["signal2"]), "signal2"),
    ],
    "undoes_legs_in_their_place": [
        (LEGS_UNDONE, moved("undo", "work0", LAST, first_child), "went on before"),
        (LEGS_UNDONE, moved("undo", "work0", FIRST, first_child), "before the steps that followed"),
        (LEGS_CAUGHT, moved("do", "caught_legs0.sorry.amends", FIRST), "went on before"),
        (OWNED_CHILD_UNDONE, moved("undo", "work0", FIRST, first_child), "before the steps that followed"),
        (LOOP_UNDONE, moved("undo", "work0", FIRST, first_child), "before the steps that followed"),
    ],
    "handles_each_signal_once_and_in_order": [
        (ANSWERED, lambda run, _: run.signals.reverse(), "was sent the notes"),
        (ANSWERED, lambda run, _: run.now.state[f"noise{run.id}"].pop(), "was sent the notes"),
    ],
    "runs_a_hook_for_each_ending": [
        (ANSWERED, without_event("hook_completed"), "ran on_complete 0"),
        (ANSWERED, event_twice("hook_completed"), "ran on_complete 2"),
    ],
    "writes_transactionally_once": [
        (PLAIN, paid_twice, "2 payments"),
        (PLAIN, lambda _, evidence: evidence.payments.clear(), "0 payments"),
    ],
    "leaves_no_rows_behind": [
        (PLAIN, rows_in(internals.KEPT_UNLESS_COMPLETED), "still has rows"),
        (UNDONE_IN_CHILD, link_left("open"), "still follows a child"),
        (UNDONE_IN_CHILD, link_left("awaited"), "still awaits"),
        (FAILED_IN_CHILD, link_left("awaited"), "is failed, and still awaits"),
    ],
    "lost": [(PLAIN, lambda run, evidence: evidence.runs.pop(run.id), "does not exist")],
    "leak": [(PLAIN, slot_of_no_run, "of no run")],
}


@pytest.mark.parametrize(
    ("name", "story", "alter", "words"),
    [
        pytest.param(name, *case, id=f"{name}-{number}")
        for name, cases in CASES.items()
        for number, case in enumerate(cases)
    ],
)
def test_a_false_history_is_found(evidence_of, name, story, alter, words):
    evidence = evidence_of(story)
    alter(evidence.runs[1], evidence)

    found = evidence.violations()
    assert any(line.startswith(f"{name}:") and words in line for line in found), found


def test_every_invariant_has_a_case():
    assert {check.__name__ for check in invariants.CHECKS} <= CASES.keys()


def failed_and_retried(run, _):
    run.events.insert(1, replace(run.events[0], kind="failed"))


@pytest.mark.parametrize(
    ("alter", "dispatched", "listens", "names"),
    [
        (status(), 1, False, []),
        (status(), 2, False, ["dispatch"]),
        (status(status="paused"), 1, False, ["unfinished"]),
        (status(compensation="failed"), 1, False, ["unfinished"]),
        (status(status="cancelled"), 1, False, ["outcome"]),
        (failed_and_retried, 1, False, ["outcome"]),
        (status(), 1, True, ["held signals"]),
    ],
)
def test_the_chaos_audit_finds_a_wrong_outcome(evidence_of, alter, dispatched, listens, names):
    run = evidence_of(PLAIN).runs[1]
    alter(run, None)

    found = outcomes([run], dispatched, {run.id: Recipe(PLAIN.parts, listens=listens)}, cancelled=())
    assert [line.partition(":")[0] for line in found] == names
