"""Moving a run to another definition, at the step with the same name."""

from typing import Any

from ..definition import Definition
from ..engine import adopting, advance, children, deadline, on_signal, owed, queueing
from ..engine.transaction import Change
from ..engine.visits import fan_out, wait
from ..model import ACTIVE
from ..steps.base import Step
from ..steps.fan_out import FanOutStep
from ..steps.outcomes import FanOut
from ..steps.parallel import Parallel
from ..steps.run_workflow import RunWorkflow
from ..store.queries import chunks, events, jobs, links, signals, timeline
from ..store.tables.job import BRANCH_JOBS, VISIT_JOBS, DeadlineJob, DelayJob, Job, SignalJob, StepJob
from ..store.tables.run import Phase
from ..values import codec
from ..values.clock import micros
from . import mending, past_steps
from .past_steps import misfit

_VERB = "upgrade"


def upgrade(change: Change, new: Definition, routes: dict[str, dict[str, Any]], reason: str | None) -> None:
    run, usage, old = change.run, change.run.usage, change.definition
    new = Definition.from_text(new.text)  # as the old one was read, so that they compare
    facts = mending.begin(change, _VERB, reason)
    if run.visit.exit:
        raise mending.refusal(change, _VERB, f", and is leaving step {change.step.name!r}. Let that end")
    if (old.plan.limits or None) != (new.plan.limits or None):
        raise misfit(change, "its with_limit differs, and the run's slots are those of the old one")
    places = {at: place for at, step in enumerate(old.steps) if (place := _place_of(step, new)) is not None}
    places[len(old.steps)] = len(new.steps)
    if run.step not in places:
        raise misfit(change, _why_no_match(change.step, new))
    if not change.past_last_step:
        _require_same_debts(change, new.steps[places[run.step]])
        _fit_visit(change, new.steps[places[run.step]])
    for answer in adopting.answers_without_gate(change, new):
        if signals.read(change.db, run.id, answer.number).rejects:
            raise misfit(
                change, f"step {answer.step!r} has been rejected, so it must keep its name and signal"
            )
    before = {"definition_hash": old.hash, "definition_version": old.plan.version, "step_index": run.step}
    past_steps.carry_over(change, new, places)
    _renumber_history(change, new, places)
    adopting.adopt(change, new, places[run.step])
    run.routes = {**run.routes, **routes}
    usage.repeats = {str(places[int(index)]): n for index, n in usage.repeats.items() if int(index) in places}
    if new.plan.prune_after and not old.plan.prune_after:
        usage.payload_keys = list(run.entries)
    if run.visit.fan:
        _queue_with_new_handlers(change)
        if run.visit.phase is Phase.ACTIVE:
            fan_out.fill_window(change)
    queueing.drop(change, SignalJob)
    on_signal.release_step(change)
    _move_deadline(change, old.plan.deadline_seconds)
    change.record("upgraded", before={key: codec.encode(value) for key, value in before.items()}, **facts)
    advance.proceed(change)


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
    if visit.child and isinstance(old, RunWorkflow) and isinstance(step, RunWorkflow):
        if old.undoes_child and not (step.undoes_child or step.compensation):
            raise misfit(
                change,
                f"step {old.name!r} has begun its child, and with that compensate= nothing would undo it",
            )
        links.set_part(change.db, children.link_of_step(change), is_part=step.undoes_child)
    if not old.compensation:
        return
    if old.partial and visit.has_started and not step.partial:
        problem = f"step {old.name!r} has begun, so it must keep a compensation with partial=True"
        raise misfit(change, problem)
    is_in_doubt = old.partial is None and owed.doubt_of(change)
    may_be_done = is_in_doubt or visit.late or visit.child or (visit.fan and visit.fan.has_settled())
    if may_be_done and not step.compensation:
        raise misfit(change, f"step {old.name!r} may have done its work, so it must keep a compensation")


def _fit_visit(change: Change, step: Step) -> None:
    """What the visit has begun goes on, if the new step can take it over. Anything else begins again."""
    visit, old = change.run.visit, change.step
    if visit.fan or visit.child or visit.started_ids is not None or visit.late:
        if step.kind != old.kind:
            problem = f"step {old.name!r} has begun its work as {old.kind}, and would be {step.kind}"
            raise misfit(change, problem)
        if visit.fan:
            _fit_fan(change, step)
        return
    if _work_of(step) == _work_of(old):
        return
    is_waiting = change.run.live and visit.phase is Phase.ACTIVE
    answers = visit.wait.matched.values() if is_waiting and visit.wait else ()
    is_answered = any(answer.step == old.name for answer in change.run.gates.answers)
    if is_answered or (answers and signals.any_consumed(change.db, change.run.id, answers)):
        raise mending.refusal(change, _VERB, f", and step {old.name!r} has an answer. Let it take that first")
    if visit.wait is not None:
        wait.stop(change, visit.wait)
    queueing.drop(change, StepJob, DelayJob)
    visit.enter_again()
    visit.wait = visit.due_at = None
    if change.run.status in ACTIVE:
        change.run.status = visit.status


def _work_of(step: Step) -> dict[str, Any]:
    """Without the options that count only once the step's work has ended."""
    later = ("compensation", "partial", "error_routes", "overwrite")
    return {option: value for option, value in step.to_document().items() if option not in later}


def _fit_fan(change: Change, step: Step) -> None:
    old = change.fan_step
    assert isinstance(step, FanOutStep)
    is_alike = (len(step.work()), step.legs().keys()) == (len(old.work()), old.legs().keys())
    outcome, fan = step.enter(change), change.run.visit.fan
    if not is_alike or not isinstance(outcome, FanOut) or fan is None:
        raise misfit(change, f"step {step.name!r} has begun its branches, and would have others")
    for option in ("mode", "quorum", "items_key", "item_key", "batch_size"):
        if getattr(step, option, None) != getattr(old, option, None):
            raise misfit(
                change, f"step {step.name!r} has begun its branches, and would have another {option}"
            )
    fan.window = fan_out.window_of(outcome)
    was, now = ([one if isinstance(one, str) else one["name"] for one in s.work()] for s in (old, step))
    if any(name != was[place] and name in was for place, name in enumerate(now)):
        raise misfit(change, f"step {step.name!r} has begun its branches, and would change their order")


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
            job.lost = 0
            change.run.visit.retry_arguments.pop(job.id, None)
            queueing.choose_lane(change, job)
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
    for event in timeline.read(change.db, change.run.id, since=change.run.round.first_event):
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
        raise misfit(change, "the run is past its new deadline already, and would fail")
