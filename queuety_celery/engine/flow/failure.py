"""Failing a step: the run takes an error route, or fails."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...model import WorkflowStatus
from ...steps import targets
from ...steps.outcomes import Fail
from ...store.queries import events
from ...values import codec
from ..transaction.change import Change
from . import ending, leaving, owed


def fail(change: Change, failure: Fail, *, by_step: bool = True, where: str = "") -> None:
    """A run that has already stopped keeps its status and its first error."""
    run = change.run
    run.visit.failed |= by_step
    if not run.live or (by_step and run.visit.leaving):
        return
    routes = change.step.error_routes if by_step and not change.past_last_step else ()
    if route := targets.first_that_catches(routes, failure):
        output = {route["error_key"]: codec.encode(failure.to_dict(change.step.name))}
        leaving.begin(change, "step_failed", route["target"], output, error=failure.error + where)
    else:
        _fail_run(change, failure, where)


def _fail_run(change: Change, failure: Fail, where: str) -> None:
    """Without ``undo``, the fault is in the deployed code and not in the run's business. So its steps stay
    as they are, and an operator retries or cancels it.
    """
    run, plan, error = change.run, change.definition.plan, failure.error + where
    ending.end(
        change,
        WorkflowStatus.FAILED,
        error,
        left_to_operator=None if failure.undo else True,
        where=where or None,
        raised=list(failure.raised) if run.ledger.is_leg else None,
    )
    step_name = change.definition.step_name(run.step)
    message = "Workflow %s (%s) failed at step %r. %s"
    change.log_error(
        step_name, message, run.id, plan.name, step_name, error, is_news=not failure.is_passed_on
    )
    undoes = plan.compensate_on_failure and failure.undo
    if handler := plan.on_failure or (None if run.ledger.is_leg else change.context.settings.failure_handler):
        owed.hook(change, "on_failure", handler, at_once=not undoes)
    if undoes:
        owed.begin_undoing(change)


def recorded(details: Mapping[str, Any]) -> Fail:
    """From the details of a ``failed`` event."""
    error = details.get("error", "").removesuffix(details.get("where", ""))
    return Fail(error, not details.get("left_to_operator"), details.get("raised", ()))


def of_other_run(change: Change, failed_id: int) -> Fail:
    return replace(recorded(events.last_failure(change.db, failed_id)), is_passed_on=True)
