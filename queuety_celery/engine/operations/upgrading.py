"""Moving a run to another definition, at the step with the same name."""

import json
from dataclasses import replace
from typing import Any

from ...definition import Definition
from ...errors import DefinitionError
from ...steps.base import Step
from ...steps.outcomes import FanOut
from ...steps.parallel import Parallel
from ...store.queries import chunks, events, jobs, runs, search, signals
from ...store.tables.job_details import OWN_JOBS, JobKind, StepDetails
from ...store.tables.records import Fan
from ...values import codec
from ...values.clock import micros
from ..flow import advance, deadline, waits
from ..transaction.change import Change
from . import mending

_VERB = "upgrade"


def upgrade(change: Change, new: Definition, routes: dict[str, dict[str, Any]], reason: str | None) -> None:
    run, ledger, old = change.run, change.run.ledger, change.definition
    new = Definition.from_document(json.loads(new.text))  # as the old one was read, so that they compare
    facts = mending.begin(change, _VERB, reason)
    if run.visit.leaving:
        raise mending.refusal(change, _VERB, f", and is leaving step {change.step.name!r}. Let that end")
    if (old.plan.limits or None) != (new.plan.limits or None):
        raise _misfit(change, "its with_limit differs, and the run's slots are those of the old one")
    places = {
        index: place for index, step in enumerate(old.steps) if (place := _place_of(step, new)) is not None
    }
    places[len(old.steps)] = len(new.steps)
    if run.step not in places:
        raise _misfit(change, _why_no_match(change.step, new))
    if not change.past_last_step:
        _require_same_debts(change, new.steps[places[run.step]])
        _fit_visit(change, new.steps[places[run.step]])
    before = {"definition_hash": old.hash, "definition_version": old.plan.version, "step_index": run.step}
    _renumber_history(change, new, places)
    change.definition, run.definition_hash, run.step = new, new.hash, places[run.step]
    change.store_texts({new.hash: new.text})
    runs.save_definition(
        change.db,
        run.id,
        definition_hash=new.hash,
        definition_version=new.plan.version,
        total_steps=len(new.steps),
    )
    search.forget(change.db, run.id)
    change.lacks_search_rows = True
    ledger.format, ledger.routes = max(ledger.format, new.format), {**ledger.routes, **routes}
    ledger.repeats = {
        str(places[int(index)]): n for index, n in ledger.repeats.items() if int(index) in places
    }
    if new.plan.prune_after and not old.plan.prune_after:
        ledger.payload_keys = list(run.entries)
    if run.visit.fan:
        _queue_with_new_handlers(change, run.visit.fan)
    change.drop_jobs([JobKind.SIGNAL])
    ledger.signals_waiting = signals.match_afresh(change.db, run.id, new.signal_handlers)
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
    if visit.child_id and step.kind == old.kind and step.undoes_child() != old.undoes_child():
        raise _misfit(change, f"step {old.name!r} has begun its child, and would have another compensate=")
    if not old.compensation:
        return
    if old.partial and visit.started and not step.partial:
        raise _misfit(
            change, f"step {old.name!r} has begun, so it must keep a compensation with partial=True"
        )
    may_be_done = visit.late or visit.child_id or (visit.fan and visit.fan.has_settled())
    if may_be_done and not step.compensation:
        raise _misfit(change, f"step {old.name!r} may have done its work, so it must keep a compensation")


def _fit_visit(change: Change, step: Step) -> None:
    """What the visit has begun goes on, if the new step can take it over. Anything else begins again."""
    visit, old = change.run.visit, change.step
    if visit.fan or visit.child_id or visit.started_ids is not None or visit.late:
        if step.kind != old.kind:
            raise _misfit(
                change, f"step {old.name!r} has begun its work as {old.kind}, and would be {step.kind}"
            )
        if visit.fan:
            _fit_fan(change, step)
        return
    is_alike = replace(step, compensation=None, partial=False, error_routes=()) == replace(
        old, compensation=None, partial=False, error_routes=()
    )
    if is_alike:
        return
    is_waiting = change.run.live and visit.entered
    if (
        is_waiting
        and visit.wait
        and signals.any_consumed(change.db, change.run.id, visit.wait.matched.values())
    ):
        raise mending.refusal(change, _VERB, f", and step {old.name!r} has an answer. Let it take that first")
    if visit.wait is not None:
        waits.leave(change, visit.wait)
    change.drop_jobs([JobKind.STEP])
    visit.entered, visit.wait, visit.due_at = False, None, None
    advance.end_wait_status(change)


def _fit_fan(change: Change, step: Step) -> None:
    fan, outcome = change.run.visit.fan, step.enter(change)
    assert fan is not None
    legs = [handler is None for handler in fan.handlers]
    if not isinstance(outcome, FanOut) or [handler is None for handler in outcome.handlers] != legs:
        raise _misfit(change, f"step {step.name!r} has begun its branches, and would have others")
    if isinstance(old := change.step, Parallel) and isinstance(step, Parallel):
        was, now = ([one if isinstance(one, str) else one["name"] for one in s.branches] for s in (old, step))
        if any(name != was[place] and name in was for place, name in enumerate(now)):
            raise _misfit(change, f"step {step.name!r} has begun its branches, and would change their order")
    fan.handlers, fan.reducer = list(outcome.handlers), outcome.reducer


def _queue_with_new_handlers(change: Change, fan: Fan) -> None:
    """A job names its handler. It keeps its id, and with that its idempotency key."""

    def handler_for(details: Any) -> str | None:
        if isinstance(details, StepDetails):
            return fan.reducer
        return fan.handlers[details.branch if isinstance(change.step, Parallel) else 0]

    found = jobs.lock_of_kinds(change.db, change.run.id, OWN_JOBS)
    queued = [job for job in found if job.activation == change.activation]
    if all(job.handler == handler_for(job.details) for job in queued):
        return
    change.drop_jobs(OWN_JOBS)
    fan.chord = None
    for old in queued:
        job = old.with_details(joins=None) if isinstance(old.details, StepDetails) else old.outside_chord()
        if (handler := handler_for(job.details)) != job.handler:
            details = replace(job.details, handler=handler, error=None, missing_since=None)
            job = change.new_job(job.id, details)
        change.enqueue(job, job.due_at)


def _renumber_history(change: Change, new: Definition, places: dict[int, int]) -> None:
    """Events and chunks name a step by its index. Those of a step that is gone keep only its name."""
    old = change.definition
    same_kind = {
        index: place
        for index, place in places.items()
        if index == len(old.steps) or old.steps[index].kind == new.steps[place].kind
    }
    if all(same_kind.get(index) == index for index in range(len(old.steps))):
        return
    for event in events.of_run(change.db, change.run.id):
        details = event.details
        if (index := details.get("step_index")) is None or same_kind.get(index) == index:
            continue
        details["step_index"] = same_kind.get(index)
        if index not in same_kind and "branch_output" in details and isinstance(old.steps[index], Parallel):
            details["output"] = codec.load_json(details.pop("branch_output"))
        events.rewrite(change.db, change.run.id, event)
    chunks.renumber(change.db, change.run.id, same_kind)


def _move_deadline(change: Change, old_seconds: float | None) -> None:
    """It counts from where the old one did, or from now if there was none."""
    ledger, seconds = change.run.ledger, change.definition.plan.deadline_seconds
    if seconds == old_seconds:
        return
    since = ledger.deadline_at - micros(old_seconds) if ledger.deadline_at and old_seconds else None
    ledger.deadline_at = None
    change.drop_jobs([JobKind.DEADLINE])
    if change.run.live:
        deadline.start(change, since)
    if deadline.has_passed(change.run, change.now):
        raise _misfit(change, "the run is past its new deadline already, and would fail")
