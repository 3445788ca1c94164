"""Moving a run to another definition, at the step with the same name."""

from dataclasses import replace
from typing import Any

from ..definition import Definition
from ..engine import advance, deadline, queueing
from ..engine.transaction import Change
from ..engine.visits import wait
from ..errors import DefinitionError
from ..model import ACTIVE
from ..steps.base import Step
from ..steps.fan_out import FanOutStep
from ..steps.outcomes import FanOut
from ..steps.parallel import Parallel
from ..store.queries import chunks, events, jobs, runs, search, signals, timeline
from ..store.tables.job import BRANCH_JOBS, VISIT_JOBS, DeadlineJob, DelayJob, Job, SignalJob, StepJob
from ..store.tables.run import Phase
from ..values import codec
from ..values.clock import micros
from . import mending

_VERB = "upgrade"


def upgrade(change: Change, new: Definition, routes: dict[str, dict[str, Any]], reason: str | None) -> None:
    run, usage, old = change.run, change.run.usage, change.definition
    new = Definition.from_text(new.text)  # as the old one was read, so that they compare
    facts = mending.begin(change, _VERB, reason)
    if run.visit.exit:
        raise mending.refusal(change, _VERB, f", and is leaving step {change.step.name!r}. Let that end")
    if (old.plan.limits or None) != (new.plan.limits or None):
        raise _misfit(change, "its with_limit differs, and the run's slots are those of the old one")
    places = {at: place for at, step in enumerate(old.steps) if (place := _place_of(step, new)) is not None}
    places[len(old.steps)] = len(new.steps)
    if run.step not in places:
        raise _misfit(change, _why_no_match(change.step, new))
    if not change.past_last_step:
        _require_same_debts(change, new.steps[places[run.step]])
        _fit_visit(change, new.steps[places[run.step]])
    before = {"definition_hash": old.hash, "definition_version": old.plan.version, "step_index": run.step}
    _renumber_history(change, new, places)
    change.definition, run.definition_hash, run.step = new, new.hash, places[run.step]
    change.tx.new_definitions[new.hash] = new.text
    runs.save_definition(change.db, run.id, new.hash, new.plan.version, len(new.steps))
    search.forget(change.db, run.id)
    change.lacks_search_rows = True
    run.routes = {**run.routes, **routes}
    usage.repeats = {str(places[int(index)]): n for index, n in usage.repeats.items() if int(index) in places}
    if new.plan.prune_after and not old.plan.prune_after:
        usage.payload_keys = list(run.entries)
    if run.visit.fan:
        _queue_with_new_handlers(change)
    queueing.drop(change, SignalJob)
    run.signals_waiting = signals.match_afresh(change.db, run.id, new.signal_handlers)
    _move_deadline(change, old.plan.deadline_seconds)
    change.record("upgraded", before={key: codec.encode(value) for key, value in before.items()}, **facts)
    advance.proceed(change)


def _misfit(change: Change, problem: str) -> DefinitionError:
    return DefinitionError(f"Cannot upgrade workflow {change.run.id} to that definition: {problem}.")


def _is_named_by_position(step: Step) -> bool:
    return step.name.rpartition(".")[2].isdigit()


def _place_of(step: Step, new: Definition) -> int | None:
    if (place := new.index_of.get(step.name)) is None:
        return None
    other = new.steps[place]
    is_same = (other.kind, other.handlers()) == (step.kind, step.handlers())
    return place if is_same or not _is_named_by_position(step) else None


def _why_no_match(step: Step, new: Definition) -> str:
    if step.name in new.index_of:
        return (
            f"the run is at step {step.name!r}, which is named by its position, and the new step there has "
            "another kind or handler. Skip the step or let it finish, and upgrade then"
        )
    return f"the run is at step {step.name!r}, and its steps are {', '.join(new.index_of):.1000}"


def _require_same_debts(change: Change, step: Step) -> None:
    """What the current step has done gets its snapshot only later, by the new definition."""
    visit, old = change.run.visit, change.step
    if visit.child and step.kind == old.kind and step.enter(change) != old.enter(change):
        raise _misfit(change, f"step {old.name!r} has begun its child, and would have another compensate=")
    if not old.compensation:
        return
    if old.partial and visit.has_started and not step.partial:
        problem = f"step {old.name!r} has begun, so it must keep a compensation with partial=True"
        raise _misfit(change, problem)
    may_be_done = visit.late or visit.child or (visit.fan and visit.fan.has_settled())
    if may_be_done and not step.compensation:
        raise _misfit(change, f"step {old.name!r} may have done its work, so it must keep a compensation")


def _fit_visit(change: Change, step: Step) -> None:
    """What the visit has begun goes on, if the new step can take it over. Anything else begins again."""
    visit, old = change.run.visit, change.step
    if visit.fan or visit.child or visit.started_ids is not None or visit.late:
        if step.kind != old.kind:
            problem = f"step {old.name!r} has begun its work as {old.kind}, and would be {step.kind}"
            raise _misfit(change, problem)
        if visit.fan:
            _fit_fan(change, step)
        return
    is_alike = replace(step, compensation=None, partial=False, error_routes=()) == replace(
        old, compensation=None, partial=False, error_routes=()
    )
    if is_alike:
        return
    is_waiting = change.run.live and visit.phase is Phase.ACTIVE
    answers = visit.wait.matched.values() if is_waiting and visit.wait else ()
    if answers and signals.any_consumed(change.db, change.run.id, answers):
        raise mending.refusal(change, _VERB, f", and step {old.name!r} has an answer. Let it take that first")
    if visit.wait is not None:
        wait.stop(change, visit.wait)
    queueing.drop(change, StepJob, DelayJob)
    visit.enter_again()
    visit.wait = visit.due_at = None
    if change.run.status in ACTIVE:
        change.run.status = visit.status


def _fit_fan(change: Change, step: Step) -> None:
    old = change.fan_step
    assert isinstance(step, FanOutStep)
    is_alike = (len(step.work()), step.legs().keys()) == (len(old.work()), old.legs().keys())
    if not is_alike or not isinstance(step.enter(change), FanOut):
        raise _misfit(change, f"step {step.name!r} has begun its branches, and would have others")
    was, now = ([one if isinstance(one, str) else one["name"] for one in s.work()] for s in (old, step))
    if any(name != was[place] and name in was for place, name in enumerate(now)):
        raise _misfit(change, f"step {step.name!r} has begun its branches, and would change their order")


def _queue_with_new_handlers(change: Change) -> None:
    """A job names its handler. It keeps its id, and with that its idempotency key."""
    step = change.fan_step

    def handler_for(job: Job) -> str | None:
        if isinstance(job, BRANCH_JOBS):
            return step.branch_handlers()[step.place_of(job.position)]
        return step.reducer

    found = jobs.lock_of_kinds(change.db, change.run.id, VISIT_JOBS)
    queued = [job for job in found if job.visit == change.run.visit.number]
    if all(job.handler == handler_for(job) for job in queued):
        return
    queueing.drop(change, *VISIT_JOBS)
    for job in queued:
        if (handler := handler_for(job)) != job.handler:
            job.handler, job.attempt, job.failure, job.missing_since = handler, 0, None, None
            job.queue, job.priority = change.lane(handler)
            job.task_number += 1
        queueing.enqueue(change, job, job.due_at)


def _renumber_history(change: Change, new: Definition, places: dict[int, int]) -> None:
    """Events and chunks name a step by its index. Those of a step that is gone keep only its name."""
    old = change.definition
    end = len(old.steps)
    same_kind = {
        was: now for was, now in places.items() if was == end or old.steps[was].kind == new.steps[now].kind
    }
    if all(same_kind.get(index) == index for index in range(len(old.steps))):
        return
    for event in timeline.read(change.db, change.run.id):
        details = event.details
        if (index := details.get("step_index")) is None or same_kind.get(index) == index:
            continue
        details["step_index"] = same_kind.get(index)
        if index not in same_kind and "branch_output" in details and isinstance(old.steps[index], Parallel):
            details["output"] = codec.load_json(change.state.text(details.pop("branch_output")))
        events.rewrite(change.db, change.run.id, event)
    chunks.renumber(change.db, change.run.id, same_kind)


def _move_deadline(change: Change, old_seconds: float | None) -> None:
    """It counts from where the old one did, or from now if there was none."""
    run, seconds = change.run, change.definition.plan.deadline_seconds
    if seconds == old_seconds:
        return
    since = run.deadline_at - micros(old_seconds) if run.deadline_at and old_seconds else None
    run.deadline_at = None
    queueing.drop(change, DeadlineJob)
    if change.run.live:
        deadline.start(change, since)
    if deadline.has_passed(change.run, change.now):
        raise _misfit(change, "the run is past its new deadline already, and would fail")
