"""Generated workflows that move money, with default options, through an account outside the engine.

The account honours idempotency keys: the first entry with a key counts, and a repeat changes nothing.
"""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

from queuety_celery import Limit, PermanentError, step_context

PREFIX = "money "
PAYEES = ["ann", "bob", "cy"]
UNDO_ADDED_LATER = "first"
"""The step that has a refund only in version 2."""
SHOP = Limit("shop", concurrency=1, per="shop")
_TIMEOUT_SECONDS, _OVERRUN_SECONDS = 0.1, 0.6


class Entry(NamedTuple):
    kind: str
    """It is "charge", "refund", or "by hand" for a charge that an operator made."""
    run_id: int
    step: str
    branch: int | None
    key: str
    amount: int
    payee: str

    @property
    def subject(self):
        return self.run_id, self.step, self.branch


def register(queuety, outside):
    def entry(kind, amount, payee, branch=None):
        step = step_context()
        return Entry(kind, step.workflow_id, step.step_name, branch, step.idempotency_key, amount, payee)

    def charging(state, payee, branch, troubles):
        """The trouble that a charge meets follows from its order, and lasts until the state is fixed."""
        step = step_context()
        chance = random.Random(f"{state['order']} {state.get('item')} {step.step_name} {branch}")
        trouble = None if state.get("fixed") or chance.random() < 0.75 else chance.choice(troubles)
        if trouble == "declined":
            raise PermanentError("declined")
        outside.post(entry("charge", state["amount"], payee, branch))
        if trouble == "no answer" or (trouble == "one lost answer" and step.attempt == 1):
            raise TimeoutError("no answer")
        if trouble == "raises afterwards":
            raise PermanentError("could not note the charge")
        return {"paid": {1} if trouble == "bad output" else state["amount"]}

    troubles = ["declined", "no answer", "one lost answer", "bad output"]

    def charge(state):
        return charging(state, state["payee"], None, troubles)

    def clumsy_charge(state):
        return charging(state, state["payee"], None, [*troubles, *["raises afterwards"] * 4])

    def pay_out(state, payee, index):
        return charging(state, payee, index, troubles)

    def slow_charge(state):
        outside.post(entry("charge", state["amount"], state["payee"]))
        time.sleep(0 if state.get("fixed") else _OVERRUN_SECONDS)

    def piped_charge(state):
        seconds = 0 if state.get("fixed") else _OVERRUN_SECONDS
        outside.post_from_a_shell(entry("charge", state["amount"], state["payee"]), seconds)

    async def threaded_charge(state):
        new = entry("charge", state["amount"], state["payee"])
        seconds = 0 if state.get("fixed") else _OVERRUN_SECONDS
        await asyncio.to_thread(lambda: (time.sleep(seconds), outside.post(new)))

    def deliver(state):
        if not state.get("fixed") and random.Random(state["order"]).random() < 0.3:
            raise PermanentError("out of stock")

    def refund(state):
        outside.post(entry("refund", state["amount"], state["payee"]))

    def claw_back(state):
        aggregate = state[f"{step_context().step_name}_results"]
        for one in [*aggregate["results"], *aggregate["in_doubt"]]:
            new = entry(
                "refund",
                one["output"]["paid"] if "output" in one else state["amount"],
                one["item"],
                one["index"],
            )
            outside.post(new._replace(key=f"{new.key} {one['index']}"))

    for handler in (charge, clumsy_charge, pay_out, deliver):
        queuety.handler(name=handler.__name__, backoff=[0.1])(handler)
    for handler in (slow_charge, piped_charge, threaded_charge):
        queuety.handler(name=handler.__name__, timeout=_TIMEOUT_SECONDS, max_attempts=1)(handler)
    for handler in (refund, claw_back):
        queuety.handler(name=handler.__name__, backoff=[0.1], max_attempts=1000)(handler)


OVERRUNS = ("slow_charge", "piped_charge", "threaded_charge")
"""They need a real worker, whose clock is the wall's."""
_FAN_OUTS = ("all", "all_settled", "first_success", "quorum", "batched")
_PLAIN = ("charge", "charge", "clumsy_charge", *_FAN_OUTS)


@dataclass(frozen=True)
class Recipe:
    name: str
    parts: tuple
    """Each is a kind, or "child" or "legs" with parts of its own."""
    compensate_on_failure: bool
    admission: str | None
    """None, "skip", "replace" or "debounce"."""


def random_recipe(chance, number, *, overruns):
    def parts(depth):
        return tuple(part(depth) for _ in range(chance.randint(1, 2 if depth == 0 else 1)))

    def part(depth):
        if depth < 2 and chance.random() < 0.25:
            return chance.choice(["child", "legs"]), parts(depth + 1)
        if overruns and depth == 0 and chance.random() < 0.1:
            return chance.choice(OVERRUNS)
        return "wait" if depth == 0 and chance.random() < 0.2 else chance.choice(_PLAIN)

    admission = [None, "skip", None, "replace", None, "debounce", None, None][number % 8]
    return Recipe(f"{PREFIX}{number}", parts(0), chance.random() < 0.4, admission)


def build(queuety, recipe, version="1"):
    def with_parts(flow, parts, depth=0):
        for number, part in enumerate(parts):
            kind, inner = part if isinstance(part, tuple) else (part, ())
            name = f"{kind}{number}"
            if inner:
                child = with_parts(
                    queuety.workflow(f"{recipe.name} {name}").max_attempts(2), inner, depth + 1
                )
                flow = (
                    flow.run_workflow(name, child)
                    if kind == "child"
                    else flow.for_each(f"pair{depth}", child, name=name)
                )
            elif kind == "wait":
                flow = flow.wait_for_signal("go", name=name)
            elif kind in _FAN_OUTS:
                options = {"batch_size": 2} if kind == "batched" else {"mode": kind}
                options |= {"quorum": 2} if kind == "quorum" else {}
                flow = flow.for_each("payees", "pay_out", name=name, **options).compensate_with("claw_back")
            else:
                flow = flow.then(kind, name).compensate_with(
                    "refund", partial=kind == "clumsy_charge" or None
                )
        return flow

    flow = queuety.workflow(recipe.name).version(version).max_attempts(2).then("charge", UNDO_ADDED_LATER)
    flow = with_parts(flow.compensate_with("refund") if version == "2" else flow, recipe.parts)
    flow = flow.then("deliver", "deliver")
    if recipe.admission in ("skip", "replace"):
        flow = flow.with_limit(SHOP, when_full=recipe.admission)
    return flow.compensate_on_failure() if recipe.compensate_on_failure else flow
