"""The application and the operators of the workflows that move money. An outage may cut any call short."""

from collections import Counter
from contextlib import suppress
from uuid import uuid4

from queuety_celery import DefinitionError, InvalidTransition, WorkflowNotFound, bulk
from tests.proof import history, internals, ledger, money

_MOST_RETRIES = 2
_BULK = {operation.name: operation for operation in bulk.OPERATIONS}


class Cashier:
    def __init__(self, queuety, outside, chance, *, recipes=40, overruns=False):
        self._queuety, self._outside, self._chance = queuety, outside, chance
        self._recipes = [money.random_recipe(chance, number, overruns=overruns) for number in range(recipes)]
        self._flows = {
            (one.name, version): money.build(queuety, one, version)
            for one in self._recipes
            for version in "12"
        }
        self._retries, self._must_cancel, self._to_purge, self._last_seen = Counter(), set(), [], {}
        self._orders = 0
        self.runs, self.done = {}, Counter()

    def dispatch(self):
        chance, self._orders = self._chance, self._orders + 1
        recipe = chance.choice(self._recipes)
        flow = self._flows[recipe.name, chance.choice("122")]
        payload = {
            "payee": chance.choice(money.PAYEES),
            "payees": money.PAYEES,
            "pair0": [0, 1],
            "pair1": [2],
        }
        payload |= {"order": self._orders, "shop": f"{recipe.name} {self._orders // 20}"}
        for repeat in range(2 if recipe.admission else 1):
            if recipe.admission == "debounce":
                keyed = flow.debounce(payload["shop"], 0.3)
            else:
                keyed = flow.idempotency_key(f"{self._orders}.{repeat}")
            run = keyed.dispatch({**payload, "amount": chance.randint(1, 999)})
            self.done[recipe.admission or "dispatch"] += bool(repeat) or not recipe.admission
            if run not in self.runs:
                self._to_purge.append(run)
            self.runs[run] = recipe

    def meddle(self):
        """Something that nobody asked for, to a recent run."""
        self._cancel_the_mended()
        run = self._chance.choice(list(self.runs)[-5:])
        with suppress(InvalidTransition, WorkflowNotFound):
            self._chance.choice(
                [self._cancel, self._pause, self._upgrade, self._in_bulk, self._purge, self._purge]
            )(run)

    def attend(self, run):
        """Decide about a run that waits for somebody. It may also be left as it is."""
        self._cancel_the_mended()
        with suppress(InvalidTransition, WorkflowNotFound):
            now = self._queuety.workflow_status(run)
            if now.compensation == "failed":
                self._settle(now)
            elif now.status == "failed" and now.compensation is None:
                self._rescue(now)
            elif now.status in ("paused", "waiting_for_signal"):
                if self._chance.random() < 0.5:
                    self._mend(now)
                if now.status == "paused":
                    self._queuety.resume_workflow(run)
                else:
                    self._queuety.signal(run, "go")

    def violations(self, entries):
        purged = {run: seen._replace(is_purged=True) for run, seen in self._last_seen.items()}
        found = {**purged, **ledger.statements(self._queuety)}
        self.done["purged"] = sum(one.is_purged for one in found.values())
        lost = [f"ledger: run {run} is gone, and was never purged" for run in self.runs.keys() - found.keys()]
        return [*lost, *ledger.violations(entries, found)]

    def _do(self, name, *arguments, **options):
        getattr(self._queuety, name)(*arguments, **options)
        self.done[name + "(held)" * options.get("held", False)] += 1

    def _cancel(self, run):
        self._do("cancel_workflow", run)

    def _pause(self, run):
        self._do("pause_workflow", run)

    def _upgrade(self, run):
        with suppress(DefinitionError, InvalidTransition):
            self._do("upgrade_workflow", run, self._flows[self._queuety.workflow_status(run).name, "2"])

    def _in_bulk(self, run):
        operation = _BULK[self._chance.choice(list(_BULK))]
        wanted = bulk.Filter(name=self.runs[run].name)
        found = sorted(one.workflow_id for one in operation.candidates(self._queuety, wanted))
        report = bulk.Report(found[-5:])
        list(bulk.apply(self._queuety, operation, wanted, report))
        self.done[f"bulk {operation.name}"] += len(report.changed)

    def _purge(self, _):
        """Whatever the purge agrees to, among runs that have ended. What they last said is kept."""
        for run in self._to_purge[:3]:
            tree = internals.tree_of(self._queuety, run)
            if tree and all(one.status in history.ENDED and one.compensation != "running" for one in tree):
                self._last_seen |= {one.workflow_id: ledger.statement(self._queuety, one) for one in tree}
                internals.purge(self._queuety, [one.workflow_id for one in tree])
            self._to_purge.remove(run)

    def _has_charged(self, now):
        return self._outside.has_charged(now.workflow_id, now.current_step_name)

    def _mend(self, now):
        """The account keeps the first amount of a key, so a step that may have charged must not run again."""
        run = now.workflow_id
        if (
            self._has_charged(now)
            or ledger.statement(self._queuety, now).lost_workers
            or now.status == "paused"
        ):
            self._must_cancel.add(run)
        with suppress(InvalidTransition):
            self._do("update_state", run, {"amount": self._chance.randint(1000, 1999), "payee": "dee"})
        self._cancel_the_mended()

    def _cancel_the_mended(self):
        for run in list(self._must_cancel):
            with suppress(InvalidTransition, WorkflowNotFound):
                self._cancel(run)
            self._must_cancel.remove(run)

    def _rescue(self, now):
        run, queuety = now.workflow_id, self._queuety
        self._retries[run] += 1
        choice = self._chance.choice(
            ["retry", "retry", "mend", "mend", "skip", "skip", "upgrade", "dismiss", "cancel", "leave"]
        )
        if choice == "leave":
            self._to_purge.insert(0, run)
            self._purge(run)
        elif choice == "dismiss":
            self._do("dismiss_compensation", run, reason="settled")
        elif choice == "cancel" or self._retries[run] > _MOST_RETRIES:
            self._cancel(run)
        elif choice == "skip":
            self._skip(now)
        elif choice == "upgrade":
            self._upgrade(run)
            self._cancel(run)
        else:
            if choice == "mend":
                self._mend(now)
            queuety.update_state(run, {"fixed": True})
            self._do("retry_workflow", run)

    def _skip(self, now):
        run, step = now.workflow_id, now.current_step_name
        is_certain = not self._has_charged(now) and not ledger.statement(self._queuety, now).lost_workers
        if "charge" in step and is_certain:
            self._do("skip_step", run, {"paid": now.state["amount"]})
            self._outside.post_by_hand(
                money.Entry("by hand", run, step, None, uuid4().hex, now.state["amount"], now.state["payee"])
            )
        else:
            self._do("skip_step", run)

    def _settle(self, now):
        run, choice = now.workflow_id, self._chance.choice(["run", "run", "dismiss", "leave"])
        self._retries[run] += 1
        if choice == "run" and self._retries[run] <= 2 * _MOST_RETRIES:
            self._do("retry_compensation", run, held=True)
        elif choice != "leave" or internals.holds_slots(self._queuety, run):
            self._do("dismiss_compensation", run, reason="settled")
