"""Generated workflows under generated faults. QUEUETY_SEED, _EXAMPLES and _STORMS widen the search."""

import os
import random
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from queuety_celery import InvalidTransition
from tests.proof import workload
from tests.proof.reference import fault_free_state
from tests.proof.workload import NESTING_KINDS, SIMPLE_KINDS, Part, Recipe
from tests.proof.world import RELAY_CRASH_POINTS, TASK_CRASH_POINTS, World

SEED = int(os.environ.get("QUEUETY_SEED", "1"))
STORM_MOVES = 300
LONGEST_TIMER = 25_000
JUMPS = (1, 1, 100, 100, 400, 700, 700, LONGEST_TIMER, -30)
OPERATIONS = ("pause", "resume", "resume", "resume", "retry", "retry", "cancel")
undos = st.sampled_from(["whole", "partial", None])
simple_parts = st.builds(Part, st.sampled_from(SIMPLE_KINDS), undos)


def sequences(parts, most, least=1):
    return st.lists(parts, min_size=least, max_size=most).map(tuple)


def nesting(parts):
    return st.builds(Part, st.sampled_from(NESTING_KINDS), undos, sequences(parts, 2))


parts = st.one_of(
    simple_parts, simple_parts.map(lambda part: part), nesting(simple_parts | nesting(simple_parts))
)
recipes = st.builds(
    Recipe,
    sequences(parts, 4, least=2),
    st.booleans(),
    st.sampled_from([None, None, 20_000]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
picks = st.integers(0, 7)
crash_points = st.none() | st.integers(0, TASK_CRASH_POINTS - 1)


def pick(among, number):
    return among[number % len(among)]


class Deployment(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.queuety = self.world.queuety
        self.expected, self.flows, self.stragglers = {}, {}, []

    def runs(self, **filters):
        return [run.workflow_id for run in self.queuety.list_workflows(limit=1000, **filters)]

    @initialize(recipe=recipes, crash_at=crash_points)
    def dispatch(self, recipe, crash_at):
        key = f"order {len(self.expected)}"
        flow = workload.build(self.queuety, recipe).idempotency_key(key)
        self.flows[key] = flow
        for crash in (crash_at, None):
            with self.world.process(crash):
                self.expected[flow.dispatch(workload.PAYLOAD)] = fault_free_state(recipe.parts)
        assert len(self.runs(idempotency_key=key)) == 1

    @rule(moves=st.integers(1, 12), order=picks)
    def work(self, moves, order):
        """Healthy progress in any order, so that faults also strike deep inside a run."""
        world, chance = self.world, random.Random(order)
        for _ in range(moves):
            ready = [worker for worker in world.in_flight if worker not in self.stragglers]
            if world.messages and (not ready or chance.random() < 0.7):
                world.deliver(world.messages.pop(chance.randrange(len(world.messages))))
            elif ready:
                world.proceed(chance.choice(ready))
            elif not self.answer_gates():
                world.jump(100)
                world.relay_pass()

    @rule(which=picks)
    def straggle(self, which):
        """One handler hangs while the rest goes on, and the one that hung before wakes up."""
        self.stragglers = [pick(self.world.in_flight, which)] if self.world.in_flight else []

    @rule(which=picks, crash_at=crash_points, duplicate=st.booleans())
    def deliver(self, which, crash_at, duplicate):
        if self.world.messages:
            message = pick(self.world.messages, which)
            if not duplicate:
                self.world.messages.remove(message)
            self.world.deliver(message, crash_at)

    @rule(which=picks, everything=st.booleans())
    def lose(self, which, everything):
        if everything or not self.world.messages:
            self.world.messages.clear()
        else:
            self.world.messages.remove(pick(self.world.messages, which))

    @rule(which=picks, crash_at=crash_points, killed=st.booleans())
    def end_handler(self, which, crash_at, killed):
        if self.world.in_flight and killed:
            self.world.kill(pick(self.world.in_flight, which))
        elif self.world.in_flight:
            self.world.proceed(pick(self.world.in_flight, which), crash_at)

    @rule(seconds=st.sampled_from(JUMPS), crash_at=st.none() | st.integers(0, RELAY_CRASH_POINTS - 1))
    def pass_time(self, seconds, crash_at):
        """Past back-offs, the republish interval, delays, leases and deadlines; or back."""
        self.world.jump(seconds)
        self.world.relay_pass(crash_at)

    @rule(
        which=picks, name=st.sampled_from(["go", "also", "approval"]), signal_id=st.none() | st.just("same")
    )
    def signal(self, which, name, signal_id):
        with self.world.process(), suppress(InvalidTransition):
            self.queuety.signal(pick(self.runs(), which), name, workload.SIGNAL_DATA, signal_id=signal_id)

    @rule(which=picks, cancels=st.sampled_from([False, False, False, True]), crash_at=crash_points)
    def note(self, which, cancels, crash_at):
        with self.world.process(crash_at), suppress(InvalidTransition):
            workload.send_note(self.queuety, pick(self.unfinished() or self.runs(), which), cancels)

    @rule(
        which=picks,
        operation=st.sampled_from(OPERATIONS),
        crash_at=crash_points,
    )
    def operate(self, which, operation, crash_at):
        run = pick((operation != "retry" and self.unfinished()) or self.runs(), which)
        with self.world.process(crash_at), suppress(InvalidTransition):
            getattr(self.queuety, f"{operation}_workflow")(run)

    def storm(self, weather, may_abandon):
        """Hypothesis favours short, similar sequences. This mixes the same rules densely, over many runs."""
        chance = random.Random(weather)
        # A cancel or a deadline also ends a run that was stuck, and would hide it.
        operations, deadline = (OPERATIONS, 20_000) if may_abandon else (OPERATIONS[:-1], None)
        for _ in range(STORM_MOVES):
            if not (self.world.in_flight or self.world.messages) and len(self.unfinished()) < 3:
                self.dispatch(workload.random_recipe(chance, deadline), None)
            which, crash_at = chance.randrange(8), chance.choice([None, *range(TASK_CRASH_POINTS)])
            relay_crash_at = chance.choice([None, chance.randrange(RELAY_CRASH_POINTS)])
            yes = chance.random() < 0.3
            self.work(chance.randint(1, 3), chance.randrange(1000))
            move, *arguments = chance.choice(
                [
                    *[(self.straggle, which)] * 4,
                    *[(self.operate, which, chance.choice(operations), crash_at)] * 3,
                    *[(self.deliver, which, crash_at, yes)] * 2,
                    *[(self.lose, which, yes)] * 2,
                    (self.pass_time, chance.choice(JUMPS), relay_crash_at),
                    (self.end_handler, which, crash_at, yes),
                    (self.signal, which, "go", None),
                    *[(self.note, which, may_abandon and yes, crash_at)] * 2,
                ]
            )
            move(*arguments)

    def unfinished(self):
        runs = self.queuety.list_workflows(limit=12)
        return [run.workflow_id for run in runs if run.status not in ("completed", "cancelled", "failed")]

    def answer_gates(self):
        """Once each. A run whose signal handler's message was lost takes its answer only as time passes."""
        queuety, waiting, has_answered = self.queuety, self.runs(status="waiting_for_signal"), False
        with self.world.process():
            for status in map(queuety.workflow_status, waiting):
                unused = {
                    one.name for one in queuety.workflow_signals(status.workflow_id) if not one.consumed
                }
                if status.wait_details["remaining"][0] not in unused:
                    workload.answer(queuety, status)
                    has_answered = True
        return has_answered

    def recover(self):
        """The faults are over. An operator resumes, retries twice and then cancels, and time passes."""
        world, retries = self.world, {}
        for _ in range(2000):
            if world.in_flight:
                world.proceed(world.in_flight[-1])
            elif world.messages:
                world.deliver(world.messages.pop(0))
            elif not (self.attend(retries) or self.answer_gates()):
                if (seconds := world.seconds_to_next_timer()) is None or seconds > LONGEST_TIMER:
                    return
                world.jump(max(seconds, 0) + 1)
                world.relay_pass()

    def attend(self, retries):
        self.world.mended.update(self.runs())
        with self.world.process():
            for run in self.runs(status="paused"):
                self.queuety.resume_workflow(run)
                return True
            for run in self.runs(status="failed"):
                retries[run] = retries.get(run, 0) + 1
                if retries[run] <= 3:
                    with suppress(InvalidTransition):
                        (self.queuety.retry_workflow if retries[run] < 3 else self.queuety.cancel_workflow)(
                            run
                        )
                    return True
        return False

    def teardown(self):
        try:
            self.recover()
            assert self.world.evidence(self.expected).violations() == []
            assert self.world.excesses == []
        finally:
            self.world.close()


def test_no_interleaving_of_faults_breaks_an_invariant():
    run_state_machine_as_test(
        seed(SEED)(Deployment),
        settings=settings(
            max_examples=int(os.environ.get("QUEUETY_EXAMPLES", "20")),
            stateful_step_count=30,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate, Phase.shrink] if "QUEUETY_EXAMPLES" in os.environ else [Phase.generate],
        ),
    )


@pytest.mark.parametrize("storm", range(int(os.environ.get("QUEUETY_STORMS", "2"))))
@pytest.mark.slow
def test_no_storm_of_faults_breaks_an_invariant(storm):
    deployment = Deployment()
    deployment.storm(f"{SEED}.{storm}", may_abandon=storm % 2)
    deployment.teardown()
