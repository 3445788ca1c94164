"""Giving a step up: the run fails, or it leaves the step for an error route, a signal or an operator."""

import msgspec

from ..failure import Failure
from ..model import ACTIVE, WorkflowStatus
from ..steps import targets
from ..steps.outcomes import Advance
from ..store.tables.job import VISIT_JOBS, ReminderJob, TimeoutJob
from ..store.tables.run import Exit, Phase
from ..values import codec
from . import ending, queueing, wakeups
from .transaction import Change


def fail_step(change: Change, failure: Failure, where: str = "") -> None:
    """Take the step's error route, if it has one for this failure, or else fail the run."""
    run, visit, failure = change.run, change.run.visit, change.privacy().failure(failure)
    if visit.phase in (Phase.READY, Phase.ACTIVE):
        visit.phase = Phase.FAILED
    if not run.live or visit.exit:
        return
    routes = () if change.past_last_step else change.step.error_routes
    if route := targets.first_that_catches(routes, failure):
        failure = msgspec.structs.replace(failure, step=change.step.name)
        outcome = Advance({route["error_key"]: codec.encode(failure.to_dict())}, route["target"])
        leave(change, Exit("step_failed", outcome, {"error": f"{failure}{where}"}, failure))
    else:
        ending.fail(change, failure, where)


def fail_run(change: Change, failure: Failure, where: str = "") -> None:
    """For a failure that is not the step's. A run that has already ended keeps its status and its error."""
    if change.run.live:
        ending.fail(change, change.privacy().failure(failure), where)


def leave(change: Change, way_out: Exit) -> None:
    """Stop the step's work. ``advance`` takes the exit once ``compensation.close_to_leave`` allows it."""
    run, visit = change.run, change.run.visit
    way_out.outcome = Advance(change.pack(way_out.outcome.output), way_out.outcome.goto)
    queueing.drop(change, *VISIT_JOBS, TimeoutJob, ReminderJob)
    if visit.wait and not visit.wait.for_signals:
        wakeups.stop_awaiting(change)
    visit.phase, visit.exit, visit.wait, visit.due_at = Phase.LEAVING, way_out, None, None
    if run.status in ACTIVE:
        run.status = WorkflowStatus.RUNNING
    change.proceed_soon()
