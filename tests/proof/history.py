"""The story of every run, told from the public API, what the handlers logged, and its events' numbering."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from queuety_celery import WorkflowEvent
from tests.proof import money, workload
from tests.proof.outline import Step

ENDED = ("completed", "failed", "cancelled")
STEP_ENDS = ("step_completed", "step_timed_out", "step_failed", "step_interrupted", "step_skipped")
_RETRIES = ("retried", "compensation_retried")
_PAGE = 1000
CANVAS_PREFIX, LASTING_PREFIX = "canvas ", "lasting "


def all_runs(queuety):
    """Their summaries, oldest first."""
    found = queuety.list_workflows(limit=_PAGE)
    while found and (page := queuety.list_workflows(limit=_PAGE, before=found[-1].workflow_id)):
        found += page
    return found[::-1]


def reading(queuety, run_id):
    """The run's status, timeline and signals."""
    now = queuety.workflow_status(run_id)
    events = [_slim(event) for event in queuety.workflow_timeline(run_id)]
    return replace(now, state=workload.without_bulk(now.state)), events, queuety.workflow_signals(run_id)


def read(queuety, effects, calls, numberings, read_all=None):
    """The runs by id, oldest first. ``effects`` and ``calls`` are in the order logged.

    ``read_all`` is a quicker way to get the ``reading`` of each of a list of ids.
    """
    ids = [
        summary.workflow_id
        for summary in all_runs(queuety)
        if not summary.name.startswith((money.PREFIX, CANVAS_PREFIX, LASTING_PREFIX))
    ]
    readings = read_all(ids) if read_all else (reading(queuety, run_id) for run_id in ids)
    runs = {
        run_id: Run(queuety, *found, numberings[run_id]) for run_id, found in zip(ids, readings, strict=True)
    }
    for run in runs.values():
        if parent := runs.get(run.now.parent_workflow_id):
            run.parent = parent
            parent.children.append(run)
    for order, effect in enumerate(effects):
        if run := runs.get(effect.run_id):
            run.effects.append((order, effect))
    for call in calls:
        if run := runs.get(call.run_id):
            run.calls[call.id] = call
    return runs


@dataclass(eq=False)
class Visit:
    number: int
    step: Step | None
    """None past the last step."""
    trail: list
    """As the step found it."""
    began: float
    events: list = field(default_factory=list)
    end: WorkflowEvent | None = None
    trail_after: list | None = None
    children: list = field(default_factory=list)

    @property
    def ended_in(self):
        return self.end and self.end.kind

    @property
    def is_owed_an_undo(self):
        """Of a visit that the run has put behind it."""
        undo = self.ended_in not in (None, "step_interrupted") and self.step and self.step.undo
        return undo == "partial" or (undo == "whole" and self.ended_in in ("step_completed", "step_skipped"))


@dataclass(eq=False)
class Ending:
    """An event that ends an attempt, and the call of the handler if the attempt got that far."""

    number: int
    """The event's place in the timeline, from 1."""
    event: WorkflowEvent
    call: workload.Call | None = None

    @property
    def is_lost_lease(self):
        event = self.event
        reason = {"attempt_failed": event.error, "attempt_postponed": event.note}.get(event.kind)
        return (reason or "").startswith("WorkerLost")


class Run:
    def __init__(self, queuety, now, events, signals, numbering):
        self.id, self._queuety = now.workflow_id, queuety
        self.now, self.events, self.signals = now, events, signals
        self.numbering = numbering
        self.outline = workload.OUTLINES[now.name]
        self.parent, self.children, self.effects = None, [], []
        self.calls = {}
        """By id, in the order of entry, each at the last stage that it reached."""

    @property
    def has_ended(self):
        return self.now.status in ENDED

    @property
    def is_undone(self):
        status = self.now.status
        return status == "cancelled" or (status == "failed" and self.outline.compensate_on_failure)

    def cause(self):
        return self._queuety.explain_workflow(self.id).cause

    def status_of(self, other_id):
        return self._queuety.workflow_status(other_id).status

    def having(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    def first_calls(self, *actions):
        """Handlers run at least once, so only the first call with each key has a place in the order."""
        firsts = {}
        for order, effect in self.effects:
            if effect.action in actions:
                firsts.setdefault(effect.key, (order, effect))
        return list(firsts.values())

    def retry_between(self, earlier, later):
        """When the attempts last began to count anew between two endings, if they did."""
        between = self.events[earlier.number : later.number - 1]
        return max((one.created_at.timestamp() for one in between if one.kind in _RETRIES), default=None)

    @cached_property
    def visits(self):
        """Oldest first. The last has no end, and is where the run is now."""
        steps, trail = self.outline.steps, self._first_trail()
        visits = [Visit(0, None, trail, 0)]
        for event in self.events:
            visit = visits[-1]
            visit.events.append(event)
            if event.kind not in ("step_finished_late", "branch_completed"):
                trail = (event.output or {}).get("trail", trail)
            if event.kind in STEP_ENDS:
                visit.step, visit.end, visit.trail_after = steps.get(event.step_name), event, trail
                visits.append(Visit(len(visits), None, trail, event.created_at.timestamp()))
        visits[-1].step, visits[-1].trail_after = steps.get(self.now.current_step_name), trail
        for child in self.children:
            if visit := _visit_that_started(child, visits):
                visit.children.append(child)
        return visits

    @property
    def stopped_in(self):
        """The workload interrupts a step only to cancel the run."""
        return next((one for one in self.visits if one.ended_in == "step_interrupted"), self.visits[-1])

    def _first_trail(self):
        visits = self.parent.visits if self.parent else ()
        return next((visit.trail for visit in visits if self in visit.children), workload.PAYLOAD["trail"])

    @cached_property
    def attempts(self):
        """The endings, grouped by all that an event and a handler both know of an attempt.

        A group has one ending, unless one task took a step twice inline, or a retry met an old message.
        """
        endings, calls = defaultdict(list), defaultdict(list)
        for number, event in enumerate(self.events, 1):
            last_branch = self.numbering.last_branches.get(number)
            for one in _by_item(event, last_branch) if event.attempt is not None else ():
                endings[self._name_of(one)].append(Ending(number, one))
        for call in self.calls.values():
            step = None if call.handler == "note" else call.step
            calls[step, call.index, call.attempt, call.task_id, call.worker].append(call)
        for name, group in endings.items():
            self._pair(group, calls[name])
        return list(endings.values())

    @cached_property
    def endings(self):
        return sorted((one for group in self.attempts for one in group), key=lambda one: one.number)

    def _name_of(self, event):
        # A signal's handler belongs to no step, and a branch of parallel() is not told its index.
        is_signal = event.kind == "signal_handled" or (event.note or "").startswith("in the signal")
        step = self.outline.steps.get(event.step_name)
        index = None if step and step.kind in ("parallel", "parallel_legs") else event.branch
        return None if is_signal else event.step_name, index, event.attempt, event.task_id, event.worker

    def _pair(self, endings, calls):
        """In order. A call that was given back has no ending, and a lost lease may have no call."""
        while endings and calls:
            ending, call = endings[0], calls[0]
            if len(calls) > len(endings) and calls[1].key == call.key:
                calls = calls[1:]
                continue
            may_lack_call = len(calls) < len(endings) and ending.is_lost_lease
            retried_at = may_lack_call and self.retry_between(ending, endings[1])
            if not (retried_at and call.entered_at > retried_at):
                ending.call, calls = call, calls[1:]
            endings = endings[1:]


def _slim(event):
    """A long run of faults has too many events to keep their bulk."""
    if event.traceback or (isinstance(event.output, dict) and "bulk" in event.output):
        return replace(event, traceback=None, output=event.output and workload.without_bulk(event.output))
    return event


def _by_item(event, last_branch):
    """One event stands for a batch that lost its worker, and names the first of its items."""
    if event.kind != "attempt_postponed" or last_branch is None:
        return [event]
    return [replace(event, branch=index) for index in range(event.branch, last_branch + 1)]


def _visit_that_started(child, visits):
    """A child inherits the trail. That tells a loop's passes apart, unless steps were skipped."""
    trail, created = child.now.state["trail"], child.now.created_at.timestamp()
    fitting = [
        visit
        for visit in visits
        if visit.step and visit.step.child == child.now.name and visit.trail == trail[: len(visit.trail)]
    ]
    equals = [visit for visit in fitting if visit.trail == fitting[-1].trail]
    return next((visit for visit in equals[:0:-1] if visit.began <= created), equals[0] if equals else None)
