"""What an upgrade means for the steps that a run has behind it: none runs twice, and a new undo is owed."""

from collections import Counter
from collections.abc import Collection, Mapping

from ..definition import Definition
from ..engine.transaction import Change
from ..errors import DefinitionError
from ..steps.base import Step
from ..steps.for_each import ForEach
from ..steps.run_workflow import RunWorkflow
from ..steps.waiting import Waiting
from ..store.queries import links, runs, snapshots, timeline
from ..store.queries.events import Event
from ..store.queries.links import LinkStatus
from ..store.queries.snapshots import Snapshot
from . import history


def misfit(change: Change, problem: str) -> DefinitionError:
    return DefinitionError(f"Cannot upgrade workflow {change.run.id} to that definition: {problem}.")


def carry_over(change: Change, new: Definition, places: Mapping[int, int]) -> None:
    """``places`` has the new index of each old step that has one."""
    old, owed_visits, done = change.definition, snapshots.positions(change.db, change.run.id), set[int]()
    for event, then in history.after_each_step(change):
        if (index := event.details.get("step_index")) is None:
            continue
        has_completed = event.kind == "step_completed" or (
            event.kind == "step_skipped" and event.details["output"]
        )
        if has_completed:
            done.add(index)
        if index not in places:
            continue
        was, step = old.steps[index], new.steps[places[index]]
        if step.compensation and not was.compensation and then.visit not in owed_visits:
            if has_completed:
                _owe(change, step, was, then)
            elif step.partial or (step.partial is None and not isinstance(was, Waiting)):
                raise misfit(
                    change,
                    f"step {step.title!r} was left unfinished, and there is no telling what its new "
                    "compensation would have to undo",
                )
        is_child = event.kind == "step_completed" and isinstance(was, RunWorkflow)
        if is_child and _undoes_child(step) and not _undoes_child(was) and then.visit not in owed_visits:
            _take_child_back(change, step, event, then.visit)
    _require_none_ahead(change, new, places, done)
    visit = change.run.visit
    for index in places.keys() & {*done, *([change.run.step] if visit.child or visit.fan else [])}:
        was, step = old.steps[index], new.steps[places[index]]
        if added := _undoable_below(new, step) - _undoable_below(old, was):
            raise misfit(
                change,
                f"step {step.title!r} has started runs that would not get the new compensation of "
                f"{min(added)!r}. Upgrade each of those by its own id",
            )


def _undoable_below(definition: Definition, step: Step) -> set[str]:
    """The steps with a compensation in this step's child or legs, at any depth."""
    child = definition.children.get(step.name) if isinstance(step, RunWorkflow) else None
    return {
        name
        for inner in filter(None, [child, *definition.legs.get(step.name, {}).values()])
        for one in inner.steps
        for name in _undoable_below(inner, one) | ({one.name} if one.compensation else set())
    }


def _undoes_child(step: Step) -> bool:
    return isinstance(step, RunWorkflow) and step.undoes_child


def _owe(change: Change, step: Step, was: Step, then: history.AfterStep) -> None:
    if isinstance(was, ForEach) and (was.mode != "all" or was.reducer or not was.keep_results):
        raise misfit(
            change,
            f"step {step.title!r} has completed, and has not kept all that its new compensation would need",
        )
    if _undoes_child(was) and not _undoes_child(step):
        raise misfit(
            change,
            f"step {step.title!r} has completed, and its child would be undone as well as its new "
            "compensation run",
        )
    change.run.undo.has_snapshots = True
    change.new_snapshots.append(
        Snapshot(
            then.visit,
            step.name,
            str(step.compensation),
            then.unpruned,
            is_partial=step.partial,
            aggregate_key=was.aggregate_key,
        )
    )


def _take_child_back(change: Change, step: Step, completion: Event, visit: int) -> None:
    """Links of an earlier release do not have their visit, so the child is known by the event of its wait."""
    db, run = change.db, change.run
    notes = [
        one.details.get("note")
        for one in timeline.read(db, run.id, 1, only=["waiting"], before=completion.number)
    ]
    for link in links.having(db, run.id, LinkStatus.RELEASED):
        if f"for workflow {link.target_id}" in notes and runs.statuses(db, [link.target_id], lock=True):
            links.take_back(db, link, visit)
            run.undo.has_children = True
            return
    raise misfit(
        change, f"the child of step {step.title!r} is not in this database, so it could not be undone"
    )


def _require_none_ahead(
    change: Change, new: Definition, places: Mapping[int, int], done: Collection[int]
) -> None:
    """A step is known by its name, or else by its handler, which is now ahead of the run and not behind."""
    old, here = change.definition, change.run.step
    ahead_before, ahead = (
        old.layout.reachable(here, in_this_round=True) | {here},
        new.layout.reachable(places[here], in_this_round=True) | {places[here]},
    )
    was_ahead, was_behind = _work_by_side(old, ahead_before)
    is_ahead, is_behind = _work_by_side(new, ahead)
    for index in set(done) - ahead_before:
        work = _work_of(old, old.steps[index])
        has_moved = any(is_ahead[one] > was_ahead[one] and is_behind[one] < was_behind[one] for one in work)
        if work and (has_moved or places.get(index) in ahead):
            raise misfit(
                change,
                f"step {old.steps[index].name!r} has completed, and would come again after the current step",
            )


def _work_of(definition: Definition, step: Step) -> list[str]:
    inner = [definition.children.get(step.name), *definition.legs.get(step.name, {}).values()]
    return [*step.handlers(), *(f"workflow {one.plan.name}" for one in inner if one)]


def _work_by_side(definition: Definition, ahead: Collection[int]) -> tuple[Counter[str], Counter[str]]:
    sides = Counter[str](), Counter[str]()
    for index, step in enumerate(definition.steps):
        sides[index not in ahead].update(_work_of(definition, step))
    return sides
