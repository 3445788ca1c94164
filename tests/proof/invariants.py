"""What must hold once the system is quiet, of what users can read and of what the handlers logged."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.proof import history, internals, limit_invariants, tree_invariants, workload
from tests.proof.history import ENDED, STEP_ENDS


@dataclass
class Halt:
    """A worker, or only the process ``pid`` of its pool, was killed or frozen. Times are timestamps."""

    worker: str
    pid: int | None
    since: float
    until: float


class Evidence:
    """``effects`` and ``calls`` are in the order logged, and ``expected_states`` is by run.

    With ``halts``, a lease may be lost only through one of them. Without, it may be lost at any time.
    """

    def __init__(self, queuety, effects, calls, expected_states, halts=None, read_all=None):
        self.calls, self.expected_states, self.halts = calls, expected_states, halts
        numberings = internals.connected(queuety, internals.numberings)
        self.runs = history.read(queuety, effects, calls, numberings, read_all)
        self.skips = set()  # the run and step of each skip with an output that was asked for
        self.existing = {summary.workflow_id for summary in history.all_runs(queuety)}
        self.limits = queuety.list_limits()
        self.payments = internals.connected(queuety, _payments)
        self.tables = internals.connected(queuety, internals.tables_by_run)
        self.gaps = internals.connected(queuety, internals.runs_with_a_gap)
        self.undos_noted = internals.connected(queuety, internals.undos_noted)
        self.legs_noted = internals.connected(queuety, internals.legs_noted)
        self.links = internals.connected(queuety, internals.link_statuses)
        self.leaks = internals.connected(queuety, lambda db: list(internals.leaked_slots(db)))

    def violations(self, checks=None):
        """One line for each. With ``checks``, only those are made, and that for orphan rows."""
        found = [
            f"orphan rows: {name} has some for run {run_id}, which does not exist"
            for run_id in self.tables.keys() - self.existing
            for name in sorted(self.tables[run_id])
        ]
        for run in self.runs.values():
            for check in checks or CHECKS:
                found += [f"{check.__name__}: run {run.id} {problem}" for problem in check(run, self)]
        if checks:
            return found
        found += [f"lost: run {one} does not exist" for one in self.expected_states.keys() - self.runs.keys()]
        return [*found, *limit_invariants.of_history(self.runs, self.calls, self.limits), *self.leaks]


def _payments(db):
    found = defaultdict(list)
    for payment in db.execute(workload.payments.select()):
        found[payment.run_id].append(payment)
    return found


def ends_or_waits_for_a_reason(run, _):
    now = run.now
    if now.compensation == "running":
        yield "is still compensating"
    elif now.status == "running":
        if now.wait_type != "delay" or run.cause() != "sleeping":
            yield f"is stuck in step {now.current_step_name}"
    elif now.status == "waiting_for_signal":
        if any(not one.consumed and one.name in now.wait_details["remaining"] for one in run.signals):
            yield "waits for a signal that it has"
    elif now.status == "waiting_for_workflows":
        statuses = {run.status_of(int(one)) for one in now.waiting_for}
        if all(status in ENDED for status in statuses):
            yield "waits for runs that have ended"


def has_a_whole_timeline(run, evidence):
    if run.id in evidence.gaps or [event.kind for event in run.events[:1]] != ["dispatched"]:
        yield "has a gap in its history"
    if run.has_ended and [event.kind for event in run.having(*ENDED, "retried")[-1:]] != [run.now.status]:
        yield f"is {run.now.status}, and its history does not end so"
    if len(run.having("signal_received")) != len(run.signals):
        yield f"has {len(run.signals)} signals, and recorded {len(run.having('signal_received'))}"
    for ending in run.endings:
        if ending.event.duration is not None and ending.call is None:
            yield f"recorded {ending.event.kind} in event {ending.number}, for a call that nobody made"
    recorded = {ending.call.id for ending in run.endings if ending.call}
    for call in run.calls.values():
        # A transactional handler's result may go with its transaction.
        if call.id not in recorded and call.stage in ("returned", "declined") and call.handler != "pay":
            yield f"has no event for attempt {call.attempt} at {call.step}, which {call.stage}"


def commits_each_visit_once(run, _):
    left = run.visits[:-1]
    if len(left) != run.now.budget["transitions"]:
        yield f"made {run.now.budget['transitions']} transitions, and recorded {len(left)}"
    ends = [place for place, event in enumerate(run.events, 1) if event.kind in STEP_ENDS]
    numbers = [run.numbering.visits.get(place) for place in ends]
    if numbers != list(range(1, run.numbering.visit)):
        yield f"committed the visits {numbers}, and is in visit {run.numbering.visit}"
    allowed = {run.outline.first}
    for visit in run.visits:
        name = visit.end.step_name if visit.end else run.now.current_step_name
        if name not in allowed:
            yield f"visited {name}, where {allowed or 'nothing'} was next"
            break
        allowed = visit.step.leads_to(visit.ended_in) if visit.step else {None}
        branches = [event.branch for event in visit.events if event.kind == "branch_completed"]
        if len(set(branches)) != len(branches):
            yield f"committed a branch twice in {name}"
    visits = Counter(visit.step.name for visit in run.visits if visit.step)
    works = Counter((call.step, call.index, call.handler) for call in _one_for_each_key(run))
    for (step, _, handler), keys in works.items():
        # parallel() has two branches, whose handlers are not told which they are.
        if keys > visits[step] * (2 if handler == "side" else 1):
            yield f"gave {handler} {keys} idempotency keys in {visits[step]} visit(s) to {step}"
    started = run.now.budget["started_workflows"]
    if not len(run.children) == sum(len(visit.children) for visit in run.visits) == started:
        yield f"has {len(run.children)} children, and started {started}"


def _one_for_each_key(run):
    """Of the calls that are a step's own work."""
    return {call.key: call for call in run.calls.values() if call.handler not in workload.ASIDES}.values()


def takes_nothing_from_a_lost_lease(run, _):
    """Taking a lease back is the one end of its attempt, so nothing else may be recorded for that attempt."""
    for group in run.attempts:
        for first, second in pairwise(group):
            if not _is_another_attempt(run, first, second):
                kind = second.event.kind
                yield f"recorded {kind} in event {second.number}, for a claim ended in event {first.number}"


def _is_another_attempt(run, first, second):
    """Attempts count anew at the next visit and after a retry. A result then needs a call of its own."""
    if first.event.kind == "step_completed":
        return second.is_lost_lease or second.call is not None
    if (retried_at := run.retry_between(first, second)) is None:
        return False
    if second.call is None:
        return second.is_lost_lease or second.event.duration is None
    return second.call.entered_at > retried_at


def records_each_claim_once(run, _):
    """By its number, which also tells apart two attempts that look the same in the timeline."""
    ended_in = {}
    for place, claims in run.numbering.claims.items():
        for claim in claims:
            if (first := ended_in.setdefault(claim, place)) != place:
                yield f"recorded event {place} for a claim ended in event {first}"


def uses_no_attempt_on_the_environment(run, evidence):
    """Only a handler's own error, or a halt of its process, uses an attempt, and each leaves an event."""
    failures, halts = Counter(), evidence.halts
    for ending in run.endings:
        event, call = ending.event, ending.call
        job, attempt = (event.step_name, event.branch), event.attempt
        if attempt > 1 and not failures[job, attempt - 1]:
            yield f"reached attempt {attempt} in event {ending.number}, and the one before had not failed"
        elif attempt > 1:
            failures[job, attempt - 1] -= 1
        failures[job, attempt] += event.kind == "attempt_failed"
        if not ending.is_lost_lease:
            if event.kind == "attempt_failed" and (call is None or call.stage != "declined"):
                yield f"used an attempt in event {ending.number} on {event.error}"
        elif halts is not None and not any(_explains(halt, run, event, call) for halt in halts):
            stage = call.stage if call else "was not called"
            yield f"lost a lease in event {ending.number} on the healthy {event.worker} ({stage})"


def _explains(halt, run, loss, call):
    """No record has the time of a claim, nor its process unless it got as far as a handler."""
    is_its_process = halt.worker == loss.worker and (call is None or halt.pid in (None, call.pid))
    lost_at, dispatched_at = loss.created_at.timestamp(), run.events[0].created_at.timestamp()
    return is_its_process and halt.since <= lost_at and halt.until >= dispatched_at


def repeats_no_handler_that_returned(run, evidence):
    """Unless its lease was lost, which is also how a death shows, or its transaction was."""
    ended_in = {ending.call.id: ending.number for ending in run.endings if ending.call}
    lost = {ending.call.id for ending in run.endings if ending.call and ending.is_lost_lease}
    committed = {payment.call_id for payment in evidence.payments[run.id]}
    returned = {}
    for call in run.calls.values():
        if earlier := returned.get(call.key):
            # A worker that froze just after its claim enters the handler later than its replacement.
            if not (call.id in lost and ended_in[call.id] < ended_in.get(earlier.id, 0)):
                yield f"called the handler of {call.key} again after attempt {earlier.attempt} returned"
        elif (
            call.stage == "returned"
            and call.id not in lost
            and (call.id in committed or call.handler != "pay")
        ):
            returned[call.key] = call


def has_the_fault_free_state(run, evidence):
    if (expected := evidence.expected_states.get(run.id)) is None:
        return
    state = workload.without_noise(run.now.state)
    if run.now.status == "completed" and state != expected:
        yield f"ended with {state}, not {expected}"
    elif state["trail"] != expected["trail"][: len(state["trail"])]:
        yield f"took the steps {state['trail']}, not those of {expected['trail']}"


def consumes_each_signal_once(run, _):
    taken = sum(one.step.signals_taken for one in run.visits if one.step and one.ended_in == "step_completed")
    taken += len(run.having("signal_handled"))
    if taken != (consumed := sum(signal.consumed for signal in run.signals)):
        yield f"went on after {taken} signals, and consumed {consumed}"


def undoes_newest_first(run, evidence):
    undone = [(effect.step, effect.trail) for _, effect in run.first_calls("undo")]
    if not run.is_undone:
        if undone:
            yield f"is {run.now.status}, and undid {undone}"
        return
    owed = [(visit.step.name, visit.trail_after) for visit in reversed(run.visits) if visit.is_owed_an_undo]
    if undone[len(undone) - len(owed) :] != owed or len(undone) > len(owed) + 1:
        yield f"undid {undone}, and owed {owed}"
    else:
        yield from _undoes_the_step_in_flight(run, undone[: len(undone) - len(owed)], evidence.skips)
    if run.now.status == "cancelled" and not run.first_calls("hook"):
        yield "never ran on_cancel"


def _undoes_the_step_in_flight(run, undone, skips):
    visit = run.stopped_in
    step, trail = visit.step, visit.trail_after
    late = [event for event in visit.events if event.kind == "step_finished_late"]
    if step is None or not step.undo:
        allowed = [[]]
    elif late:
        allowed = [[(step.name, late[-1].output.get("trail", trail))]]
    else:
        calls = [effect for _, effect in run.first_calls("do", "branch")]
        began = any(effect.step == step.name and effect.trail == trail for effect in calls)
        is_partial, with_any_trail = step.undo == "partial", [(step.name, undone[0][1] if undone else None)]
        if step.awaits_one_child and any(child.having("completed") for child in visit.children[-1:]):
            allowed = [with_any_trail]
        elif step.kind == "parallel_legs":  # legs add to the trail
            allowed = [with_any_trail] if is_partial and began else [[], with_any_trail]
        elif is_partial and (began or visit.children):
            allowed = [[(step.name, trail)]]
        else:
            is_in_fan_out = run.now.progress is not None
            allowed = [[], [(step.name, trail)]] if is_partial or is_in_fan_out else [[]]
        if (run.id, step.name) in skips:  # it counts as completed while its child is still being undone
            allowed.append([(step.name, trail)])
    if undone not in allowed:
        yield f"undid {undone} of the step that it stopped in, and owed {allowed[-1]}"


def undoes_its_child_first(run, _):
    visit, ours = run.stopped_in, run.first_calls("undo")
    if ours and visit.step and visit.step.awaits_one_child:
        theirs = [order for child in visit.children for order, _ in child.first_calls("undo")]
        if any(order > ours[0][0] for order in theirs):
            yield "began to compensate before its child had finished"


def writes_transactionally_once(run, evidence):
    rows = [payment.request for payment in evidence.payments[run.id]]
    paying = {step.name for step in run.outline.steps.values() if step.kind == "pay"}
    paid = [
        event
        for event in run.having("step_completed", "step_finished_late")
        if event.attempt is not None and event.step_name in paying
    ]
    if len(rows) != len(paid) or len(set(rows)) != len(rows):
        yield f"has {len(rows)} payments for {len(paid)} paying steps"


def leaves_no_rows_behind(run, evidence):
    if not run.has_ended:
        return
    left = evidence.tables[run.id] - internals.KEPT_UNTIL_PURGED - internals.JUDGED_AS_SLOTS
    left -= internals.JUDGED_BY_STATUS
    if run.now.status != "completed":
        left -= internals.KEPT_UNLESS_COMPLETED
    if left:
        yield f"is {run.now.status}, and still has rows in {', '.join(sorted(left))}"
    if "awaited" in evidence.links[run.id]:
        yield f"is {run.now.status}, and still awaits other runs"
    may_be_retried = run.now.status == "failed" and not run.is_undone
    if "open" in evidence.links[run.id] and not may_be_retried:
        yield f"is {run.now.status}, and still follows a child"


CHECKS = (
    ends_or_waits_for_a_reason,
    has_a_whole_timeline,
    commits_each_visit_once,
    takes_nothing_from_a_lost_lease,
    records_each_claim_once,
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
