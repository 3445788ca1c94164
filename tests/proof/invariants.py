"""What must hold of the tables and of the effect log once the system is quiet."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import sqlalchemy

from queuety_celery.steps import WaitForSignal
from queuety_celery.store.queries import events
from queuety_celery.store.tables import schema
from queuety_celery.values.state import State
from tests.proof import limit_invariants, tree_invariants, workload

STEP_ENDS = ("step_completed", "step_timed_out", "step_failed", "step_interrupted", "step_skipped")
SUCCESSES = (
    "step_completed",
    "step_finished_late",
    "branch_completed",
    "compensation_completed",
    "hook_completed",
    "signal_handled",
    "reminder_completed",
)
CLAIM_ENDS = (*SUCCESSES, "result_dropped", "attempt_failed", "batch_lost")


@dataclass
class Halt:
    """A worker, or only the process ``pid`` of its pool, was killed or frozen. Times are as in events."""

    worker: str
    pid: int | None
    since: float
    until: float


def violations(queuety, effects, calls, expected_states, halts=None):
    """One line for each. ``effects`` and ``calls`` are in the order logged; ``expected_states`` is by run.

    With ``halts``, a lease may be lost only through one of them. Without, it may be lost at any time.
    """
    engine = queuety._engine
    tables = engine.database.run(_Tables)
    by_run = defaultdict(list)
    for order, effect in enumerate(effects):
        by_run[effect.run_id].append((order, effect))
    calls_by_run = defaultdict(list)
    for call in calls:
        calls_by_run[call.run_id].append(call)
    found = [
        f"orphan rows: {name} has some for run {run_id}, which does not exist"
        for name, counts in tables.rows.items()
        for run_id in counts.keys() - tables.statuses.keys()
    ]
    found += [
        f"lost: run {run_id} does not exist" for run_id in expected_states.keys() - tables.statuses.keys()
    ]
    lost_claims, limited_runs = set(), {}
    for run_id in tables.statuses:
        run = _Run(engine, tables, run_id, by_run, calls_by_run[run_id], expected_states.get(run_id), halts)
        for check in CHECKS:
            found += [f"{check.__name__}: run {run_id} {problem}" for problem in check(run)]
        lost_claims.update(event.details["claim"] for event in run.claim_ends if _is_lost_lease(event))
        if run.view.definition.limits:
            limited_runs[run_id] = limit_invariants.LimitedRun.of(run.view.definition.limits[0], run.events)
    return found + engine.database.run(
        lambda db: limit_invariants.violations(db, calls, lost_claims, limited_runs)
    )


class _Tables:
    def __init__(self, db):
        def counts(column, *where):
            query = sqlalchemy.select(column, sqlalchemy.func.count()).where(*where).group_by(column)
            return Counter(dict(db.execute(query).all()))

        runs, signals = schema.runs.c, schema.signals.c
        self.statuses = {row.id: row.status for row in db.execute(sqlalchemy.select(runs.id, runs.status))}
        owned = [table for table in schema.metadata.sorted_tables if "run_id" in table.c]
        self.rows = {table.name: counts(table.c.run_id) for table in owned}
        self.children = counts(runs.parent_id)
        self.consumed = counts(signals.run_id, signals.consumed)
        self.unconsumed, self.payments = defaultdict(set), defaultdict(list)
        for run_id, name in db.execute(
            sqlalchemy.select(signals.run_id, signals.name).where(~signals.consumed)
        ):
            self.unconsumed[run_id].add(name)
        self.legs, self.notes = defaultdict(list), defaultdict(list)
        for leg in db.execute(schema.legs.select()):
            self.legs[leg.run_id].append(leg)
        for note in db.execute(
            schema.signals.select().where(signals.name == "note").order_by(signals.number)
        ):
            self.notes[note.run_id].append(note)
        for payment in db.execute(workload.payments.select()):
            self.payments[payment.run_id].append(payment)


class _Run:
    def __init__(self, engine, tables, run_id, effects_by_run, calls, expected, halts):
        self.view = engine.view(run_id)
        self.id, self.row, self.tables, self.expected = run_id, self.view.run, tables, expected
        self.events = self.view.query(lambda db: events.of_run(db, run_id))
        self._effects_by_run, self.halts = effects_by_run, halts
        self.legs = tables.legs[run_id]
        # In the order of entry, each at the last stage that it reached.
        self.calls = {call.claim: call for call in calls}
        self.claim_ends = [
            event
            for event in _by_item(self.events)
            if event.kind in CLAIM_ENDS and "attempt" in event.details
        ]

    def owns(self, table):
        return self.tables.rows[f"queuety_{table}"][self.id]

    def step_of(self, event):
        return self.view.definition.steps[event.details["step_index"]]

    def undos_of_tree(self, run_id):
        """Where in the log each compensation of this run, and of the runs that it owns, was first called."""
        own = [order for order, _ in self.first_calls("undo", run_id)]
        return own + [order for leg in self.tables.legs[run_id] for order in self.undos_of_tree(leg.leg_id)]

    def is_transactional(self, call):
        return any(effect.key == call.key for _, effect in self.first_calls("pay"))

    def first_calls(self, action, run_id=None):
        """Handlers run at least once, so only the first call with each key has a place in the order."""
        firsts = {}
        for order, effect in self._effects_by_run[run_id or self.id]:
            if effect.action == action:
                firsts.setdefault(effect.key, (order, effect))
        return list(firsts.values())


def _by_item(history):
    """One event stands for all the items of a batch that lost its worker. Their claims follow the batch's."""
    for event in history:
        details = event.details
        if event.kind == "attempt_postponed" and "last_branch" in details:
            for place in range(details["last_branch"] - details["branch"] + 1):
                yield replace(
                    event, kind="batch_lost", details={**details, "claim": details["claim"] + place}
                )
        else:
            yield event


def ends_or_waits_for_a_reason(run):
    row, wait = run.row, run.row.visit.wait
    if row.compensation == "running":
        yield "is still compensating"
    elif row.status == "running" and not (
        row.visit.due_at and row.visit.due_at > run.view.now and run.owns("outbox")
    ):
        yield f"is stuck in step {run.view.step.name}"
    elif row.status == "waiting_for_signal":
        if run.tables.unconsumed[run.id] & (set(run.view.step.signals) - set(wait.matched)):
            yield "waits for a signal that it has"
    elif row.status == "waiting_for_workflows":
        ids = [row.visit.child_id] if row.visit.child_id else run.view.step.enter(run.view).ids
        if all(run.tables.statuses[one] in ("completed", "failed", "cancelled") for one in ids):
            yield "waits for runs that have ended"


def commits_each_activation_once(run):
    if [event.number for event in run.events] != list(range(1, run.row.ledger.events + 1)):
        yield "has a gap in its history"
    activations = [event.details["activation"] for event in run.events if event.kind in STEP_ENDS]
    if activations != list(range(1, run.row.ledger.activation)):
        yield f"committed the activations {activations}"
    branches = set()
    for event in run.events:
        if event.kind in STEP_ENDS:
            branches.clear()
        elif event.kind == "branch_completed":
            if event.details["branch"] in branches:
                yield f"committed a branch twice in {event.details['step_name']}"
            branches.add(event.details["branch"])
    if run.tables.children[run.id] != run.row.ledger.started_workflows:
        yield f"has {run.tables.children[run.id]} children, and started {run.row.ledger.started_workflows}"


def takes_nothing_from_a_lost_lease(run):
    """Taking a lease back is the one end of its claim, so nothing else may be recorded for that claim."""
    ends = {}
    for event in run.claim_ends:
        first = ends.setdefault(event.details["claim"], event)
        if first is not event:
            yield f"recorded {event.kind} in event {event.number}, for a claim ended in event {first.number}"


def uses_no_attempt_on_the_environment(run):
    """Only a handler's own error, or a halt of its process, uses an attempt, and each leaves an event."""
    failures = Counter()
    for event in run.claim_ends:
        details = event.details
        job, attempt = (details.get("step_name"), details.get("branch")), details["attempt"]
        if attempt > 1 and not failures[job, attempt - 1]:
            yield f"reached attempt {attempt} in event {event.number}, and the one before had not failed"
        elif attempt > 1:
            failures[job, attempt - 1] -= 1
        if event.kind not in ("attempt_failed", "batch_lost"):
            continue
        failures[job, attempt] += event.kind == "attempt_failed"
        call = run.calls.get(details["claim"])
        if not _is_lost_lease(event):
            if call is None or call.stage != "declined":
                yield f"used an attempt in event {event.number} on {details['error']}"
        elif run.halts is not None and not any(_explains(halt, run, event, call) for halt in run.halts):
            stage = call.stage if call else "was not called"
            yield f"lost a lease in event {event.number} on the healthy {details['worker']} ({stage})"


def _is_lost_lease(event):
    return event.kind == "batch_lost" or (
        event.kind == "attempt_failed" and event.details["error"].startswith("WorkerLost")
    )


def _explains(halt, run, loss, call):
    """No record has the time of a claim, nor its process unless it got as far as a handler."""
    is_its_process = halt.worker == loss.details["worker"] and (call is None or halt.pid in (None, call.pid))
    return is_its_process and halt.since <= loss.created_at and halt.until >= run.events[0].created_at


def repeats_no_handler_that_returned(run):
    """Unless its lease was lost, which is also how a death shows, or its transaction was."""
    ended_in = {event.details["claim"]: event.number for event in run.claim_ends}
    lost = {event.details["claim"] for event in run.claim_ends if _is_lost_lease(event)}
    committed = {payment.claim for payment in run.tables.payments[run.id]}
    returned = {}
    for claim, call in run.calls.items():
        if earlier := returned.get(call.key):
            # A worker that froze just after its claim enters the handler later than its replacement.
            if not (claim in lost and ended_in[claim] < ended_in.get(earlier.claim, 0)):
                yield f"called the handler of {call.key} again after attempt {earlier.attempt} returned"
        elif (
            call.stage == "returned"
            and claim not in lost
            and (claim in committed or not run.is_transactional(call))
        ):
            returned[call.key] = call


def has_the_fault_free_state(run):
    if run.expected is None:
        return
    state = workload.comparable(run.view.state.to_dict())
    if run.row.status == "completed" and state != run.expected:
        yield f"ended with {state}, not {run.expected}"
    elif state["trail"] != run.expected["trail"][: len(state["trail"])]:
        yield f"took the steps {state['trail']}, not those of {run.expected['trail']}"


def consumes_each_signal_once(run):
    waits = [run.step_of(event) for event in run.events if event.kind == "step_completed"]
    taken = sum(
        len(step.signals) if step.mode == "all" else 1 for step in waits if isinstance(step, WaitForSignal)
    )
    taken += sum(event.kind == "signal_handled" for event in run.events)
    if taken != run.tables.consumed[run.id]:
        yield f"went on after {taken} signals, and consumed {run.tables.consumed[run.id]}"


def undoes_newest_first(run):
    undone = [(effect.step, effect.trail) for _, effect in run.first_calls("undo")]
    if not run.row.ledger.undoing:
        if undone:
            yield f"is {run.row.status}, and undid {undone}"
        return
    owed, trail, late, interrupted = [], None, None, None
    for event in run.events:
        written = State(event.details.get("state") or event.details.get("output") or {}, run.view.fetch)
        after = written.get("trail") if "trail" in written else trail
        if event.kind == "step_finished_late":
            late = (event.details["step_name"], after)
            continue
        trail = after
        if event.kind == "step_interrupted":
            interrupted = event.details["step_index"]  # only ever to cancel the run
        elif event.kind in STEP_ENDS:
            step, late = run.step_of(event), None
            if step.compensation and (step.partial or event.kind == "step_completed"):
                owed.insert(0, (step.name, trail))
    if undone[len(undone) - len(owed) :] != owed or len(undone) > len(owed) + 1:
        yield f"undid {undone}, and owed {owed}"
    else:
        yield from _undoes_the_step_in_flight(
            run, undone[: len(undone) - len(owed)], trail, late, interrupted
        )
    hooks = run.first_calls("hook")
    if run.row.status == "cancelled" and not hooks:
        yield "never ran on_cancel"


def _undoes_the_step_in_flight(run, undone, trail, late, interrupted):
    step = [*run.view.definition.steps, None][run.row.step if interrupted is None else interrupted]
    if step is None or not step.compensation:
        allowed = [[]]
    elif late:
        allowed = [[late]]
    else:
        calls = [effect for action in ("do", "branch") for _, effect in run.first_calls(action)]
        began = any(effect.step == step.name and effect.trail == trail for effect in calls)
        child_id = run.row.visit.child_id
        with_any_trail = [(step.name, undone[0][1] if undone else None)]
        if child_id and (
            run.tables.statuses[child_id] == "completed" or child_id in [leg.leg_id for leg in run.legs]
        ):
            allowed = [with_any_trail]
        elif interrupted is not None and step.nested():
            allowed = [[], with_any_trail]  # its child is no longer on record
        elif step.legs() and step.kind == "parallel":
            allowed = (
                [with_any_trail] if step.partial and began else [[], with_any_trail]
            )  # legs add to the trail
        elif step.partial and began:
            allowed = [[(step.name, trail)]]
        else:
            allowed = [[], [(step.name, trail)]] if step.partial or run.row.visit.fan else [[]]
    if undone not in allowed:
        yield f"undid {undone} of the step that it stopped in, and owed {allowed[-1]}"


def undoes_its_child_first(run):
    child_id, ours = run.row.visit.child_id, run.first_calls("undo")
    if child_id and ours and any(order > ours[0][0] for order, _ in run.first_calls("undo", child_id)):
        yield "began to compensate before its child had finished"


def writes_transactionally_once(run):
    rows = [payment.request for payment in run.tables.payments[run.id]]
    paid = [
        event
        for event in run.events
        if event.kind in SUCCESSES[:2]
        and "attempt" in event.details
        and run.step_of(event).handlers() == ["pay"]
    ]
    if len(rows) != len(paid) or len(set(rows)) != len(rows):
        yield f"has {len(rows)} payments for {len(paid)} paying steps"


def leaves_no_rows_behind(run):
    if run.row.live:
        return
    if run.owns("outbox"):
        yield "has ended, and still has jobs"
    if run.row.status == "completed" and run.owns("branches"):
        yield "has completed, and still has branches"
    if run.owns("watches") and (run.row.ledger.undoing or not run.row.visit.child_id):
        yield "has ended, and still watches others"


CHECKS = (
    ends_or_waits_for_a_reason,
    commits_each_activation_once,
    takes_nothing_from_a_lost_lease,
    uses_no_attempt_on_the_environment,
    repeats_no_handler_that_returned,
    has_the_fault_free_state,
    consumes_each_signal_once,
    undoes_newest_first,
    undoes_its_child_first,
    *tree_invariants.CHECKS,
    writes_transactionally_once,
    leaves_no_rows_behind,
)
