"""The rules that find a run's cause. The first that answers wins."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from ...engine.flow import owed, waits
from ...engine.transaction import needs
from ...engine.transaction.view import View
from ...model import WorkflowStatus
from ...steps.outcomes import AwaitRuns, AwaitSignals
from ...store.queries import browsing, legs, runs
from ...store.queries.legs import LegStatus
from ...store.tables.records import Run
from ...values.clock import Clock
from ..wording import quoted, with_error
from . import jobs
from .deployment import Deployment
from .finding import STALLED, Finding

_GATES = {"approval": "approval", "decision": "a decision", "input": "input"}
_RUNS_LOOKED_AT = 2000
_RUNS_NAMED = 10
_FAILURES_READ = 10


def examine(view: View, deployment: Deployment) -> Finding:
    for rule in RULES:
        if finding := rule(view, deployment):
            return finding
    # The run and its jobs are read one after the other, and a step may end in between.
    return Finding(view, "running", "Between steps", "The run is moving on to its next step.")


def child_of(view: View) -> View | None:
    """The child of the current step, unless it has been purged."""
    child_id = view.run.visit.child_id
    found = None if child_id is None else view.query(lambda db: runs.read(db, child_id))
    return found and View(view.context, *found, view.query)


def legs_of(view: View, status: LegStatus) -> list[View]:
    """A few of them."""
    if not view.run.ledger.has_legs:
        return []

    def read(db: Connection) -> list[tuple[Run, Clock] | None]:
        return [runs.read(db, leg.id) for leg in legs.having(db, view.run.id, status, most=_RUNS_NAMED)]

    return [View(view.context, *found, view.query) for found in view.query(read) if found]


def _worst_leg(view: View, deployment: Deployment, status: LegStatus) -> Finding | None:
    busy = [leg for leg in legs_of(view, status) if leg.run.live or leg.run.compensation == owed.RUNNING]
    return min(
        (examine(leg, deployment) for leg in busy),
        key=lambda found: (found.cause not in STALLED, found.cause != "limit"),
        default=None,
    )


def waited_for(view: View) -> dict[int, WorkflowStatus]:
    """Its child, or some of the runs that it waits for and that have not completed."""
    if child_id := view.run.visit.child_id:
        return view.query(lambda db: runs.statuses(db, [child_id]))
    if view.run.status is not WorkflowStatus.WAITING_FOR_WORKFLOWS:
        return {}
    awaited = waits.awaited_by(view)
    assert isinstance(awaited, AwaitRuns)
    statuses = view.query(lambda db: runs.statuses(db, awaited.ids[-_RUNS_LOOKED_AT:]))
    return dict([pair for pair in statuses.items() if pair[1] is not WorkflowStatus.COMPLETED][:_RUNS_NAMED])


def _where(view: View) -> str:
    return "" if view.past_last_step else f" at step “{view.step.name}”"


def _failed_compensation(view: View, deployment: Deployment) -> Finding | None:
    run = view.run
    if run.compensation != owed.FAILED:
        return None
    failures = view.query(lambda db: browsing.failed_snapshots(db, run.id, _FAILURES_READ))
    if not failures:
        child = next(iter(legs_of(view, LegStatus.STUCK)), None) or child_of(view)
        return (child and _failed_compensation(child, deployment)) or Finding(
            view,
            "compensation_failed",
            "The compensation of its child failed",
            with_error("The compensation of its child failed", run.ledger.undo_error),
            run.ledger.undo_error,
        )
    first, *others = failures
    noun = "hook" if first.position < 0 else "compensation"
    # The stored error begins by naming the step and the handler.
    text = with_error(f"The {noun} “{first.handler}” failed", first.error.partition(" failed: ")[2])
    if rest := list(dict.fromkeys(row.handler for row in others if row.handler != first.handler)):
        text += f" So did {quoted(rest)}."
    text += " Mend the cause, then retry the compensation."
    return Finding(
        view, "compensation_failed", f"The {noun} “{first.handler}” failed", text, run.ledger.undo_error
    )


def _compensating(view: View, deployment: Deployment) -> Finding | None:
    run = view.run
    if run.compensation != owed.RUNNING:
        return None
    finding = jobs.worst(view, deployment)
    is_stalled = finding is not None and finding.cause in STALLED
    if not is_stalled and (child := child_of(view)) and child.run.compensation == owed.RUNNING:
        return examine(child, deployment)
    if not is_stalled and (leg := _worst_leg(view, deployment, LegStatus.UNDOING)):
        return leg
    opening = (
        f"The run is {run.status}, and its {'compensation' if run.ledger.undoing else 'hook'} has not ended."
    )
    if finding is None:
        return Finding(view, "compensating", "Compensating", opening)
    cause = finding.cause if is_stalled or finding.cause == "limit" else "compensating"
    return replace(finding, cause=cause, text=f"{opening} {finding.text}")


def _ended(view: View, deployment: Deployment) -> Finding | None:
    run = view.run
    if run.live:
        return None
    if run.status is WorkflowStatus.COMPLETED:
        return Finding(view, "completed", "Completed", "The run has completed.")
    undone = "Its compensations have all run." if run.compensation else "It had nothing to undo."
    if run.status is WorkflowStatus.CANCELLED:
        return Finding(
            view, "cancelled", f"Cancelled{_where(view)}", f"The run was cancelled{_where(view)}. {undone}"
        )
    text = with_error(f"The run failed{_where(view)}", run.error)
    if run.ledger.undoing:
        text += f" {undone} It cannot be retried."
    return Finding(view, "failed", f"Failed{_where(view)}", text, run.error)


def _paused(view: View, deployment: Deployment) -> Finding | None:
    if view.run.status is not WorkflowStatus.PAUSED:
        return None
    text = f"The run is paused{_where(view)}. No further step starts until it is resumed."
    return Finding(view, "paused", "Paused", text)


def _waiting_for_signals(view: View, deployment: Deployment) -> Finding | None:
    wait = view.run.visit.wait
    if view.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL or wait is None:
        return None
    # A signal may have come, or the time may be up, with no worker having looked yet.
    if finding := jobs.worst(view, deployment):
        return finding
    awaited = waits.awaited_by(view)
    assert isinstance(awaited, AwaitSignals)
    remaining = [name for name in awaited.names if name not in wait.matched]
    names = quoted(remaining, "and" if awaited.mode == "all" else "or")
    text = f"Step “{view.step.name}” waits for the signal{'s' if len(remaining) > 1 else ''} {names}."
    return Finding(
        view, "signal", f"Waiting for {_GATES.get(view.step.kind, 'a signal')}{_where(view)}", text
    )


def _waiting_for_runs(view: View, deployment: Deployment) -> Finding | None:
    wait = view.run.visit.wait
    if view.run.status is not WorkflowStatus.WAITING_FOR_WORKFLOWS or wait is None:
        return None
    own = jobs.worst(view, deployment)
    if own and (own.cause in STALLED or view.run.ledger.signals_waiting):
        return own
    if child := child_of(view):
        # Once the child has ended, all that is left is the job that wakes its parent.
        return examine(child, deployment) if child.run.live else own
    if blocked := _held_up_by_limit(view, deployment):
        return blocked
    awaited = waits.awaited_by(view)
    assert isinstance(awaited, AwaitRuns)
    what = f"{max(wait.needed, 0):,} more of {len(awaited.ids):,} runs"
    text = f"Step “{view.step.name}” waits for {what} to complete."
    return Finding(view, "workflows", f"Waiting for {what}{_where(view)}", text)


def _held_up_by_limit(view: View, deployment: Deployment) -> Finding | None:
    """A run that holds slots may itself be in the way of those that it waits for."""
    for run_id in waited_for(view) if needs.held_by(view) else ():
        found = view.query(partial(runs.read, run_id=run_id))
        finding = found and jobs.worst(View(view.context, *found, view.query), deployment)
        if finding and finding.cause == "limit":
            return finding
    return None


def _waiting_for_legs(view: View, deployment: Deployment) -> Finding | None:
    """Or for a child to be undone, so that the run can leave its step."""
    visit = view.run.visit
    if not visit.leaving and not (visit.fan and None in visit.fan.handlers):
        return None
    own = jobs.worst(view, deployment)
    if own and own.cause in STALLED:
        return own
    if visit.leaving and (child := child_of(view)) and child.run.compensation == owed.RUNNING:
        return examine(child, deployment)
    leg = _worst_leg(view, deployment, LegStatus.UNDOING if visit.leaving else LegStatus.OPEN)
    return leg if leg and (own is None or leg.cause in STALLED) else own


RULES: tuple[Callable[[View, Deployment], Finding | None], ...] = (
    _failed_compensation,
    _compensating,
    _ended,
    _paused,
    _waiting_for_signals,
    _waiting_for_runs,
    _waiting_for_legs,
    jobs.worst,
)
