"""Budgets and pruning. A step that would go past a budget fails the run instead of starting."""

from typing import Any

from ...errors import describe
from ...steps.outcomes import Call, Fail, FanOut, Outcome, RunChild, StartRuns
from ...values import codec
from ...values.clock import to_datetime
from ...values.state import Entries, State, size_of
from ..transaction.view import View


def _exceeded(view: View, budget: str, amount: str) -> Fail:
    limit = getattr(view.definition.plan, budget)
    return Fail(f"BudgetExceeded: step {view.step.name!r} {amount}, and {budget} is {limit:,}.")


def _is_over(amount: int, limit: int | None) -> bool:
    return limit is not None and amount > limit


def check_transitions(view: View) -> Fail | None:
    number = view.run.ledger.transitions + 1
    if _is_over(number, view.definition.plan.max_transitions):
        return _exceeded(view, "max_transitions", f"would be transition {number:,}")
    return None


def charge(view: View, outcome: Outcome) -> Fail | None:
    """Pay for the work that entering a step asks for. Further attempts and retries are free."""
    plan, ledger = view.definition.plan, view.run.ledger
    if ledger.visit.charged:
        return None
    if isinstance(outcome, FanOut) and _is_over(len(outcome.items or ()), plan.max_for_each_items):
        return _exceeded(view, "max_for_each_items", f"has {outcome.total:,} items")
    children = ledger.started_workflows + (new := _runs_started(outcome))
    if new and _is_over(children, plan.max_started_workflows):
        return _exceeded(view, "max_started_workflows", f"would bring the workflows started to {children:,}")
    cost = ledger.cost + _cost(view, outcome)
    if _is_over(cost, plan.max_cost_units):
        return _exceeded(view, "max_cost_units", f"would bring the cost to {cost:,} units")
    ledger.cost, ledger.visit.charged = cost, not isinstance(outcome, Fail)
    return None


def _runs_started(outcome: Outcome) -> int:
    if isinstance(outcome, StartRuns):
        return len(outcome.payloads)
    return outcome.leg_count if isinstance(outcome, FanOut) else int(isinstance(outcome, RunChild))


def _cost(view: View, outcome: Outcome) -> int:
    def units(handler: str | None) -> int:
        declared = view.option(handler, "cost_units")
        return 0 if handler is None else 1 if declared is None else int(declared)

    if isinstance(outcome, FanOut):
        copies = 1 if outcome.items is None else outcome.total
        return copies * sum(map(units, outcome.handlers)) + units(outcome.reducer)
    return units(outcome.handler) if isinstance(outcome, Call) else 0


def recent_writes(view: View, written: list[list[str]], output: Entries) -> list[list[str]]:
    """The keys written by the last steps that pruning spares, counting the one that has this output."""
    steps = view.definition.plan.prune_after
    return [*written, list(output)][-steps:] if steps else []


def pruned(view: View, state: State, output: Entries) -> list[str]:
    if not view.definition.plan.prune_after:
        return []
    ledger = view.run.ledger
    kept = set(ledger.payload_keys).union(*recent_writes(view, ledger.written, output))
    return [key for key in state.entries if key not in kept]


def check_state_size(view: View, output: Entries, *, by: str | None = None) -> Fail | None:
    """``by`` says where the output is from, unless that is the step."""
    if not output:
        return None
    state, who = view.state.merged(output), by or f"step {view.step.name!r}"
    size = size_of(state.without([] if by else pruned(view, state, output)).entries)
    if _is_over(size, limit := view.definition.plan.max_state_bytes):
        return Fail(
            f"BudgetExceeded: {who} would grow the state to {size:,} bytes, and max_state_bytes is {limit:,}."
        )
    if size > codec.MAX_BYTES:
        return Fail(describe(codec.too_large(f"the state after {who}", size)))
    return None


def budget(view: View) -> dict[str, Any]:
    plan, ledger = view.definition.plan, view.run.ledger
    return {
        "transitions": ledger.transitions,
        "max_transitions": plan.max_transitions,
        "cost_units": ledger.cost,
        "max_cost_units": plan.max_cost_units,
        "state_bytes": size_of(view.run.entries),
        "max_state_bytes": plan.max_state_bytes,
        "max_for_each_items": plan.max_for_each_items,
        "started_workflows": ledger.started_workflows,
        "max_started_workflows": plan.max_started_workflows,
        "deadline": to_datetime(ledger.deadline_at) if ledger.deadline_at else None,
    }
