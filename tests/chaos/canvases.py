"""Canvases in the chaos run: sagas with a chord, a replacement, retries, a link and an errback."""

from collections import Counter, defaultdict
from contextlib import suppress

from celery import group

from queuety_celery import InvalidTransition, step_context
from tests.proof.history import CANVAS_PREFIX, all_runs

CHARGES = ("first", "leg 1", "leg 2", "replacement")
RESULT = ["leg 2", "replacement", "paid"]


class OutOfStock(Exception):
    pass


def register(app, outside):
    def task(body):
        return app.task(name=CANVAS_PREFIX + body.__name__, bind=True, shared=False)(body)

    def note(order, what, *seen):
        outside.note_of_canvas([order, what, step_context().idempotency_key, list(seen)])

    @task
    def charge(_, *before, order, part):
        note(order, f"charge {part}", *before)
        return part

    @task
    def refund(_, charged, *, order, part):
        note(order, f"refund {part}", charged)

    @task
    def plan(self, before, *, order):
        return self.replace(charging(app, order, "replacement", before))

    @task
    def pay_out(self, _, *, order, payees):
        note(order, f"pay {payees[0]}", self.request.retries)
        if payees[1:]:
            raise self.retry(kwargs={"order": order, "payees": payees[1:]}, countdown=0.05)
        return "paid"

    @task
    def deliver(_, results, *, order, fails):
        note(order, "deliver", results)
        if fails:
            raise OutOfStock(order)
        return results

    @task
    def tell(_, *told, order, what):
        note(order, what)


def _signature(app, name, *args, **kwargs):
    return app.signature(CANVAS_PREFIX + name, args, kwargs)


def charging(app, order, part, *args):
    refund = _signature(app, "refund", order=order, part=part)
    return _signature(app, "charge", *args, order=order, part=part).set(compensate=refund)


class Canvasser:
    """Starts the canvases, revokes some, and judges them. An outage may cut any call short."""

    def __init__(self, queuety, chance):
        self._queuety, self._chance = queuety, chance
        self._revoked = set()
        self.runs = []

    def dispatch(self):
        app, order = self._queuety.app, len(self.runs)
        first = charging(app, order, "first").set(link=_signature(app, "tell", order=order, what="link"))
        members = group(
            charging(app, order, "leg 1") | charging(app, order, "leg 2").set(countdown=0.2),
            _signature(app, "plan", order=order),
            _signature(app, "pay_out", order=order, payees=["ann", "bob"]),
        )
        deliver = _signature(app, "deliver", order=order, fails=_fails(order))
        deliver.link_error(_signature(app, "tell", order=order, what="errback"))
        started = self._queuety.durable(first | members | deliver).apply_async(idempotency_key=str(order))
        self.runs.append(started.workflow_id)
        if self._chance.random() < 0.15:
            self._revoked.add(run := self._chance.choice(self.runs[-3:]))
            self._queuety.durable_result(run).revoke()

    def attend(self, run):
        """Only a compensation that is held waits for somebody."""
        with suppress(InvalidTransition):
            self._queuety.retry_compensation(run, held=True)

    def violations(self, notes):
        by_order = defaultdict(lambda: defaultdict(list))
        for order, what, key, seen in notes:
            by_order[order][what].append((key, seen))
        ours = [one for one in all_runs(self._queuety) if one.name.startswith(CANVAS_PREFIX)]
        roots = Counter(one.name for one in ours if one.parent_workflow_id is None)
        if (count := roots[CANVAS_PREFIX + "charge"]) != len(self.runs):
            yield f"canvas: {len(self.runs)} idempotency keys made {count} runs"
        for order, run in enumerate(self.runs):
            yield from (
                f"canvas: run {run} {problem}" for problem in self._problems(order, run, by_order[order])
            )

    def _problems(self, order, run, calls):
        result, now = self._queuety.durable_result(run), self._queuety.workflow_status(run)
        expected = {
            "charge first": [],
            "charge leg 2": ["leg 1"],
            "deliver": [RESULT],
            "pay ann": [0],
            "pay bob": [1],
        }
        expected |= {"charge leg 1": ["first"], "charge replacement": ["first"]}
        for what, made in calls.items():
            if len({key for key, _ in made}) > 1:
                yield f"did {what!r} under several keys"
            if what in expected and any(seen != expected[what] for _, seen in made):
                yield f"did {what!r} with {made}"
        if result.state == "SUCCESS":
            if _fails(order) or result.result != RESULT or calls.keys() != {*expected, "link"}:
                yield f"completed with {result.result!r}, after {sorted(calls)}"
            return
        if now.compensation not in ("completed", None):  # None if it was revoked before its first task
            yield f"is {now.status}, with compensation {now.compensation}"
        yield from (
            f"owes a refund for {part}"
            for part in CHARGES
            if calls.get(f"charge {part}") and not calls.get(f"refund {part}")
        )
        if isinstance(result.result, OutOfStock):
            if not calls.get("errback"):
                yield "failed, and never called its errback"
        elif run not in self._revoked and "WorkerLost" not in str(now.error):
            yield f"is {result.state} for no reason of its own: {now.error}"


def _fails(order):
    return order % 4 == 3
