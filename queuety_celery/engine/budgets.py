"""Budgets and pruning. A step that would go past a budget fails the run instead of starting."""

from typing import Any

from ..failure import Failure, FailureKind
from ..steps.outcomes import Call, FanOut, Outcome, RunChild, StartRuns
from ..values import codec
from ..values.clock import to_datetime
from ..values.state import Entries, State, size_of
from .view import View


def _exceeded(view: View, budget: str, amount: str) -> Failure:
    limit = getattr(view.definition.plan, budget)
    message = f"step {view.step.title!r} {amount}, and {budget} is {limit:,}."
    return Failure(FailureKind.BUDGET_EXCEEDED, message)


def _is_over(amount: int, limit: int | None) -> bool:
    return limit is not None and amount > limit


def check_transitions(view: View) -> Failure | None:
    number = view.run.usage.transitions + 1
    if _is_over(number, view.definition.plan.max_transitions):
        return _exceeded(view, "max_transitions", f"would be transition {number:,}")
    return None


def lacks_costs(view: View) -> bool:
    """Whether a budget needs the costs of the step's handlers, which only a process that has them knows."""
    has_budget = view.definition.plan.max_cost_units is not None
    return has_budget and not all(map(view.context.registry.get, view.step.handlers()))


def pay(view: View, outcome: Outcome) -> Failure | None:
    """Count the work that entering a step asks for. Further attempts and retries are free."""
    plan, usage, visit = view.definition.plan, view.run.usage, view.run.visit
    if visit.is_paid:
        return None
    cost, new_runs = usage.cost, 0
    match outcome:
        case Call():
            cost += _units(view, outcome.handler)
        case RunChild():
            new_runs = 1
        case StartRuns():
            new_runs = len(outcome.payloads)
        case FanOut():
            step, total = view.fan_step, len(outcome.items)
            if _is_over(total - outcome.items.count(None), plan.max_for_each_items):
                return _exceeded(view, "max_for_each_items", f"has {total:,} items")
            copies = total and total // len(step.work())
            new_runs = copies * len(step.legs())
            cost += copies * sum(_units(view, handler) for handler in step.branch_handlers().values())
            cost += _units(view, step.reducer) if step.reducer else 0
    started = usage.started_workflows + new_runs
    if new_runs and _is_over(started, plan.max_started_workflows):
        return _exceeded(view, "max_started_workflows", f"would bring the workflows started to {started:,}")
    if _is_over(cost, plan.max_cost_units):
        return _exceeded(view, "max_cost_units", f"would bring the cost to {cost:,} units")
    usage.cost, visit.is_paid = cost, not isinstance(outcome, Failure)
    return None


def _units(view: View, handler: str) -> int:
    declared = view.option(handler, "cost_units")
    return 1 if declared is None else int(declared)


def recent_writes(view: View, written: list[list[str]], output: Entries) -> list[list[str]]:
    """The keys written by the last steps that pruning spares, counting the one that has this output."""
    steps = view.definition.plan.prune_after
    return [*written, list(output)][-steps:] if steps else []


def pruned(view: View, state: State, output: Entries) -> list[str]:
    """The keys that pruning takes out of the state after a step with this output."""
    usage = view.run.usage
    kept = set(usage.payload_keys).union(*recent_writes(view, usage.written, output))
    return [key for key in state.entries if key not in kept]


def check_state_size(view: View, output: Entries, *, by: str | None = None) -> Failure | None:
    """``by`` says where the output is from, unless that is the step."""
    if not output:
        return None
    state, plan = view.state.merged(output), view.definition.plan
    if plan.prune_after and not by:
        state = state.without(pruned(view, state, output))
    size, who = size_of(state.entries), by or f"step {view.step.title!r}"
    if _is_over(size, limit := plan.max_state_bytes):
        message = f"{who} would grow the state to {size:,} bytes, and max_state_bytes is {limit:,}."
        return Failure(FailureKind.BUDGET_EXCEEDED, message)
    return Failure.of(codec.too_large(f"the state after {who}", size)) if size > codec.MAX_BYTES else None


def summary(view: View) -> dict[str, Any]:
    """The ``budget`` of the run's status."""
    plan, run = view.definition.plan, view.run
    return {
        "transitions": run.usage.transitions,
        "max_transitions": plan.max_transitions,
        "cost_units": run.usage.cost,
        "max_cost_units": plan.max_cost_units,
        "state_bytes": size_of(run.entries),
        "max_state_bytes": plan.max_state_bytes,
        "max_for_each_items": plan.max_for_each_items,
        "started_workflows": run.usage.started_workflows,
        "max_started_workflows": plan.max_started_workflows,
        "deadline": to_datetime(run.deadline_at) if run.deadline_at else None,
    }
