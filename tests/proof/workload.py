"""Workflows made from a list of parts. Every step leaves its name in ``trail``, so a step that is lost,
doubled or out of order changes the final state. What may rightly differ between runs goes under ``noise``."""

import inspect
import itertools
import os
import random
import time
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from hashlib import sha256
from typing import NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary
from zlib import crc32

import sqlalchemy

from queuety_celery import CANCEL, NEXT, Limit, PermanentError, RetryAfter, step_context
from tests.proof import outline

PAYLOAD = {"trail": [], "items": [1, 2, 3]}
CHUNKS = ["one", "two", "three"]
SIGNAL_DATA = {"ok": True}
_note_numbers = itertools.count()
BULK_BYTES = 24_000
"""How much of a bulky step's output is left, at least, after compression."""

CARRIER = Limit("carrier", concurrency=2, fair_by="trail")
ACCOUNT = Limit("account", concurrency=1, per="item")
METER = Limit("meter", rate="2/s")
RUNS_AT_ONCE = 2
LIMITS = {"ship": [CARRIER], "unship": [CARRIER], "crowd": [CARRIER, ACCOUNT], "metered": [METER, CARRIER]}
"""By handler."""
ASIDES = ("undo", "unship", "hook", "tell", "note")
"""The handlers that do no step's own work."""
OUTLINES = {}
"""Of every workflow that this process has built, by name."""
_call_id = ContextVar("call_id")
_choosers = WeakKeyDictionary()

payments = sqlalchemy.Table(
    "payments",
    sqlalchemy.MetaData(),
    sqlalchemy.Column("run_id", sqlalchemy.BigInteger),
    sqlalchemy.Column("request", sqlalchemy.String(36)),
    sqlalchemy.Column("call_id", sqlalchemy.String(32)),
)


class Effect(NamedTuple):
    """One call of a handler, logged outside the database before it does anything else."""

    run_id: int
    action: str
    step: str
    key: str
    trail: list


class Call(NamedTuple):
    """Logged outside the database when a handler is entered, and again when it is left."""

    id: str
    run_id: int
    key: str
    handler: str
    step: str
    item: int | None
    index: int | None
    attempt: int
    task_id: str | None
    worker: str | None
    pid: int
    entered_at: float
    claimed_at: float | None
    """Only under a rate. It is on the database's clock, plus a constant."""
    stage: str = "entered"
    """And then perhaps "returned", "declined" (its own error) or "interrupted"."""


class Outside:
    """The world beyond the database, as the handlers meet it."""

    def now(self):
        """On the database's clock."""
        return time.time()

    def task(self):
        """The id of the task that is calling a handler, and the name of its worker."""
        return None, None

    def moment_of_claim(self):
        """For ``Call.claimed_at``."""

    def happen(self, effect):
        """Log the effect. Any fault may strike before this returns."""

    def note(self, call):
        """Log the call."""

    def post(self, entry):
        """Add an entry to the account. Any fault may strike before this returns."""

    def pay(self, row):
        """Store a payment in the step's own transaction."""
        step_context().connection.execute(payments.insert(), row)

    def is_broken(self, run_id):
        return False


def _logging_calls(name, handler, outside):
    @contextmanager
    def logged(_state, *others):
        step = step_context()
        item, index = others if len(others) == 2 else (None, None)
        work = (step.workflow_id, step.idempotency_key, name, step.step_name, item, index, step.attempt)
        claimed_at = outside.moment_of_claim() if name == "metered" else None
        call = Call(uuid4().hex, *work, *outside.task(), os.getpid(), outside.now(), claimed_at)
        _call_id.set(call.id)
        outside.note(call)
        try:
            yield
        except BaseException as error:
            is_own = isinstance(error, _Declined | RetryAfter)
            outside.note(call._replace(stage="declined" if is_own else "interrupted"))
            raise
        outside.note(call._replace(stage="returned"))

    def function(*arguments):
        with logged(*arguments):
            return handler(*arguments)

    def generator(*arguments):
        with logged(*arguments):
            return (yield from handler(*arguments))

    return wraps(handler)(generator if inspect.isgeneratorfunction(handler) else function)


class _Declined(PermanentError):
    """Unlike its base class, the engine never raises this inside a handler."""


def register(queuety, outside, without=()):
    def perform(action, state):
        step = step_context()
        outside.happen(Effect(step.workflow_id, action, step.step_name, step.idempotency_key, state["trail"]))

    def marked(state, *notes):
        return {"trail": [*state["trail"], "/".join(map(str, [step_context().step_name, *notes]))]}

    def work(state):
        perform("do", state)
        return marked(state)

    def flaky(state):
        perform("do", state)
        if step_context().attempt == 1:
            raise RetryAfter(0.3)
        return marked(state)

    def broken(state):
        perform("do", state)
        if outside.is_broken(step_context().workflow_id):
            raise _Declined("declined")
        return marked(state)

    def pay(state):
        step = step_context()
        outside.pay({"run_id": step.workflow_id, "request": step.idempotency_key, "call_id": _call_id.get()})
        perform("pay", state)
        return marked(state)

    def bulky(state):
        perform("do", state)
        return {**marked(state), "bulk": random.Random(0).randbytes(BULK_BYTES).hex()}

    def stream(state):
        for chunk in CHUNKS[len(step_context().chunks) :]:
            perform("do", state)
            yield chunk
        return marked(state, *step_context().chunks)

    def side(state):
        perform("branch", state)
        return {"side": marked(state)["trail"]}

    def item(state, item, index):
        perform("branch", state)
        return f"{step_context().step_name}-{len(state['trail'])}-{item}"

    def picky(state, item_, index):
        if index == 1:
            raise _Declined("bad item")
        return item(state, item_, index)

    def flaky_item(state, item_, index):
        output = item(state, item_, index)
        if index == 0 and step_context().attempt == 1:
            raise RetryAfter(0.3)
        return output

    def reduce(state, aggregate):
        perform("branch", state)
        outputs = [result["output"] for result in aggregate["results"]]
        # Which branches win a race is open, but they must be this pass's.
        exact = aggregate["mode"] in ("all", "all_settled")
        return marked(
            state, *(outputs if exact else sorted({output.rpartition("-")[0] for output in outputs}))
        )

    def plan(state):
        return {**marked(state), "tasks": ["a", "b"]}

    def gather(state):
        return marked(state, sorted(result["trail"][-1] for result in state["noise"].values()))

    def count(state):
        perform("do", state)
        key = step_context().step_name
        passes = state.get(key, 0) + 1
        return {**marked(state), key: passes, "again": passes % 2 == 1}

    def undo(state):
        perform("undo", state)

    def hook(state):
        perform("hook", state)

    def refuse(state):
        perform("do", state)
        raise _Declined("refused")

    def pick(state):
        perform("do", state)
        return len(state["trail"]) % 2

    def join_legs(state, aggregate):
        perform("branch", state)
        return marked(state, *sorted({result["output"]["trail"][-1] for result in aggregate["results"]}))

    def note(state, data):
        perform("note", state)
        key = f"noise{step_context().workflow_id}"
        return {key: [*state.get(key, []), data["number"]], "_next_step": CANCEL if data["cancels"] else None}

    def tell(state):
        perform("tell", state)

    steps = (
        refuse,
        pick,
        join_legs,
        note,
        tell,
        work,
        flaky,
        broken,
        pay,
        bulky,
        stream,
        plan,
        gather,
        count,
    )
    for handler in (*steps, side, item, picky, flaky_item, reduce, undo, hook):
        if handler.__name__ not in without:
            add = queuety.handler(name=handler.__name__, transactional=handler is pay, backoff=[0.3])
            registered = add(_logging_calls(handler.__name__, handler, outside))
            if handler is pick:
                _choosers[queuety] = registered  # choose() takes a string for a path in the state
    for name, handler in {"ship": flaky, "unship": undo, "crowd": item, "metered": work}.items():
        queuety.handler(name=name, limits=LIMITS[name], backoff=[0.3])(_logging_calls(name, handler, outside))


@dataclass(frozen=True)
class Part:
    kind: str
    undo: str | None = "whole"
    """None, "whole" or "partial". The default, which holds a step in doubt, is for ``money``."""
    inner: tuple = ()
    """The parts of a child or of a loop's body."""


@dataclass(frozen=True)
class Recipe:
    parts: tuple
    compensate_on_failure: bool = False
    deadline: float | None = None
    listens: bool = False
    """Whether it has ``on_signal``, ``on_failure`` and ``on_complete``, which the first release lacks."""
    takes_turns: bool = False
    """Whether it and its children have ``with_limit``."""
    inlines: bool = False


SIMPLE_KINDS = (
    *(
        "work",
        "flaky",
        "broken",
        "pay",
        "bulky",
        "stream",
        "parallel",
        "all",
        "all_settled",
        "first_success",
        "quorum",
    ),
    *("race", "delay", "signal", "signals", "approval", "input", "decision", "timeout"),
    *("choose", "caught", "reminded"),
    *("ship", "metered", "crowd", "crowd_race"),
    *("batched", "batched_flaky", "batched_all_settled", "batched_quorum"),
)
LEG_KINDS = ("legs", "parallel_legs", "racing_legs", "caught_legs")
NESTING_KINDS = ("loop", "child", "agents", "detour", "owned_child", *LEG_KINDS)


def name_of(recipe):
    return f"proof {sha256(repr(recipe).encode()).hexdigest()[:12]}"


def build(queuety, recipe, name=None, sleep=300, depth=0, ends_in_refusal=False):
    """``sleep`` is the length of delays and time-outs, in seconds. ``outline.of`` follows these steps."""
    name = name or name_of(recipe)
    limit = Limit(f"runs at depth {depth}", concurrency=RUNS_AT_ONCE) if recipe.takes_turns else None
    OUTLINES[name] = outline.of(recipe, name, limit, ends_in_refusal)
    flow = queuety.workflow(name).max_attempts(1000).on_cancel("hook")
    if recipe.compensate_on_failure:
        flow = flow.compensate_on_failure()
    if recipe.deadline:
        flow = flow.must_complete_within(recipe.deadline).on_deadline("hook")
    if limit:
        flow = flow.with_limit(limit)
    if recipe.inlines:
        flow = flow.inline(1000)
    if recipe.listens:
        flow = flow.on_signal("note", "note").on_failure("tell").on_complete("tell")

    def add_all(flow, parts, prefix):
        for number, part in enumerate(parts):
            flow = add(flow, part, f"{part.kind}{prefix}{number}")
        return flow

    def add(flow, part, step):
        kind = part.kind
        if kind in ("child", "agents", "owned_child", *LEG_KINDS):
            inner = Recipe(
                part.inner,
                recipe.compensate_on_failure,
                listens=recipe.listens,
                takes_turns=recipe.takes_turns,
                inlines=recipe.inlines,
            )
            child = build(queuety, inner, f"{name}.{step}", sleep, depth + 1, kind == "caught_legs")
        sorry = queuety.workflow("sorry").then("work", "amends").compensate_with("undo", partial=False)
        if kind == "loop":
            flow = add_all(flow.then("work", step), part.inner, f"{step[4:]}.").then("count", f"{step}.count")
            flow = flow.repeat_while(step, "again", name=f"{step}.repeat")
        elif kind == "race":  # its losers are still in flight during the next fan-out
            flow = _add_simple(_add_simple(flow, "first_success", f"{step}.first", sleep), "all", step, sleep)
        elif kind in ("child", "owned_child"):
            flow = flow.run_workflow(step, child, compensate=kind == "owned_child")
        elif kind == "detour":
            flow = flow.goto(add_all(queuety.workflow("side"), part.inner, f"{step[6:]}."), step)
        elif kind == "choose":
            flow = flow.choose(_choosers[queuety], {0: sorry, 1: NEXT}, name=step)
        elif kind == "caught":
            flow = flow.then("refuse", step).on_error(_Declined, sorry, error_key="noise")
        elif kind == "parallel_legs":
            flow = flow.parallel([child, "side"], step, overwrite=True)
        elif kind in LEG_KINDS:
            mode = "first_success" if kind == "racing_legs" else "all"
            flow = flow.then("plan", f"{step}.plan").for_each(
                "tasks", child, "noise", mode=mode, reducer="join_legs", name=step
            )
            if kind == "caught_legs":
                flow = flow.on_error(_Declined, sorry, error_key="noise")
        elif kind == "agents":
            flow = flow.then("plan", f"{step}.plan").start_agents("tasks", child, "noise", name=step)
            flow = flow.wait_for_agent_group(result_key="noise", name=f"{step}.wait")
            flow = flow.then("gather", f"{step}.gather")
        else:
            flow = _add_simple(flow, kind, step, sleep)
        if part.undo:
            flow = flow.compensate_with(
                "unship" if kind in LIMITS else "undo", partial=part.undo == "partial"
            )
        return flow.then("work", f"{step}.next") if kind == "timeout" else flow

    flow = add_all(flow, recipe.parts, "").then("work", "last")
    return flow.then("refuse", "refuse") if ends_in_refusal else flow


def _add_simple(flow, kind, step, sleep):
    match kind:
        case "parallel":
            return flow.parallel(["side", "side"], step)
        case "all" | "all_settled" | "first_success" | "quorum":
            handler, quorum = "picky" if kind == "all_settled" else "item", 2 if kind == "quorum" else None
            window = 2 if kind == "all" else None
            return flow.for_each(
                "items",
                handler,
                "noise",
                mode=kind,
                quorum=quorum,
                reducer="reduce",
                max_concurrency=window,
                name=step,
            )
        case "batched" | "batched_flaky":
            options = (
                {"batch_size": 2, "max_concurrency": 1} if kind == "batched_flaky" else {"batch_size": 3}
            )
            handler = "flaky_item" if kind == "batched_flaky" else "item"
            return flow.for_each("items", handler, "noise", reducer="reduce", name=step, **options)
        case "batched_all_settled" | "batched_quorum":
            options = {"mode": "quorum", "quorum": 2} if kind == "batched_quorum" else {"mode": "all_settled"}
            return flow.for_each(
                "items", "picky", "noise", reducer="reduce", name=step, batch_size=2, **options
            )
        case "crowd" | "crowd_race":
            mode = "all" if kind == "crowd" else "first_success"
            return flow.for_each("items", "crowd", "noise", mode=mode, reducer="reduce", name=step)
        case "delay":
            return flow.delay(sleep, name=step)
        case "signal":
            return flow.wait_for_signal("go", name=step)
        case "reminded":
            return flow.wait_for_signal("go", name=step, reminders={0: "tell", sleep: "tell"})
        case "signals":
            return flow.wait_for_signals(["go", "also"], result_key="signals", name=step)
        case "approval" | "input" | "decision":
            return getattr(flow, f"wait_for_{kind}")(name=step)
        case "timeout":
            return flow.wait_for_signal("go", "noise", name=step, timeout=sleep, on_timeout=f"{step}.next")
    return flow.then(kind, step)


def answer(queuety, status):
    """Send what a run that is waiting for a signal asks for."""
    queuety.signal(status.workflow_id, status.wait_details["remaining"][0], SIGNAL_DATA)


def send_note(queuety, run_id, cancels=False):
    """A signal for ``on_signal``. A run that does not listen leaves it unconsumed."""
    queuety.signal(run_id, "note", {"number": next(_note_numbers), "cancels": cancels})


def without_bulk(state):
    """The bulk becomes a checksum, so that a report can show the state."""
    return {key: crc32(value.encode()) if key == "bulk" else value for key, value in state.items()}


def without_noise(state):
    return {key: value for key, value in state.items() if not key.startswith("noise")}


def random_recipe(chance, deadline):
    def parts(most, depth):
        return tuple(part(depth) for _ in range(chance.randint(1, most)))

    def part(depth):
        undo = chance.choice(["whole", "whole", "partial", None])
        if depth < 2 and chance.random() < 0.25:
            return Part(chance.choice(NESTING_KINDS), undo, parts(2, depth + 1))
        return Part(chance.choice((*SIMPLE_KINDS, "race", "race")), undo)

    return Recipe(
        parts(4, 0),
        chance.random() < 0.5,
        deadline if chance.random() < 0.2 else None,
        chance.random() < 0.6,
        chance.random() < 0.3,
        chance.random() < 0.5,
    )
