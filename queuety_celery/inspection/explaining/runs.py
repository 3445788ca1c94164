"""The rules that find a run's cause. The first that answers wins."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Connection

from ...engine import limits
from ...engine.view import View
from ...engine.visits import wait as wait_visit
from ...failure import IN_DOUBT
from ...model import LIVE, WorkflowStatus
from ...steps.outcomes import AwaitRuns, AwaitSignals
from ...store.queries import links, runs, snapshots
from ...store.queries.links import LinkStatus
from ...store.queries.snapshots import SnapshotStatus
from ...store.tables.run import Run
from ...values.clock import Clock
from ...values.formats import Damaged, Unreadable
from ..wording import quoted, with_error
from . import jobs
from .deployment import Deployment
from .finding import STALLED, Finding

_GATES = {"approval": "approval", "decision": "a decision", "input": "input"}
_RUNS_LOOKED_AT = 2000
_RUNS_NAMED = 10
_LONGEST_CHAIN = 8


def examine(view: View, deployment: Deployment) -> Finding:
    for rule in RULES:
        if finding := rule(view, deployment):
            return finding
    # The run and its jobs are read one after the other, and a step may end in between.
    return Finding(view, "running", "Between steps", "The run is moving on to its next step.")


def child_of(view: View) -> View | None:
    """The child of the current step, unless it has been purged."""
    return view.other(view.run.visit.child) if view.run.visit.child else None


def children_of(view: View, status: LinkStatus) -> list[View]:
    """A few of the legs and children whose links have this status."""
    if not view.run.undo.has_children:
        return []

    def read(db: Connection) -> list[tuple[Run, Clock] | None]:
        found = links.having(db, view.run.id, status, most=_RUNS_NAMED)
        return [runs.read(db, link.target_id) for link in found]

    return [View(view.context, *found, view.query) for found in view.query(read) if found]


def _worst_child(view: View, deployment: Deployment, status: LinkStatus) -> Finding | None:
    busy = [leg for leg in children_of(view, status) if not leg.run.is_over]
    findings = (examine(leg, deployment) for leg in busy)
    return min(findings, key=lambda one: (one.cause not in STALLED, one.cause != "limit"), default=None)


def waited_for(view: View) -> dict[int, WorkflowStatus]:
    """Its child, or some of the runs that it waits for and that have not completed."""
    if child_id := view.run.visit.child:
        return view.query(lambda db: runs.statuses(db, [child_id]))
    if view.run.status is not WorkflowStatus.WAITING_FOR_WORKFLOWS:
        return {}
    awaited = wait_visit.awaited_by(view)
    assert isinstance(awaited, AwaitRuns)
    statuses = view.query(lambda db: runs.statuses(db, awaited.ids[-_RUNS_LOOKED_AT:]))
    return dict([pair for pair in statuses.items() if pair[1] is not WorkflowStatus.COMPLETED][:_RUNS_NAMED])


def _where(view: View) -> str:
    return "" if view.past_last_step else f" at step “{view.step.title}”"


def _failed_compensation(view: View, deployment: Deployment) -> Finding | None:
    run = view.run
    if run.compensation != "failed":
        return None
    failures = view.query(lambda db: snapshots.unsettled(db, run.id))
    if not failures:
        child = next(iter(children_of(view, LinkStatus.STUCK)), None)
        title, error = "The compensation of its child failed", run.undo.error
        own = Finding(view, "compensation_failed", title, with_error(title, error), error)
        return (child and _failed_compensation(child, deployment)) or own
    first, *others = failures
    if first.status != SnapshotStatus.FAILED:
        problem = first.error.removeprefix(IN_DOUBT)
        text = problem[0].upper() + problem[1:]
        title = f"Step “{view.definition.title_of(first.step_name)}” is in doubt"
        return Finding(view, "compensation_failed", title, text, run.error)
    noun = "hook" if first.hook else "compensation"
    # The stored error begins by naming the step and the handler.
    text = with_error(f"The {noun} “{first.handler}” failed", first.error.partition(" failed: ")[2])
    if rest := list(dict.fromkeys(row.handler for row in others if row.handler != first.handler)):
        text += f" So did {quoted(rest)}."
    text += " Mend the cause, then retry the compensation."
    return Finding(view, "compensation_failed", f"The {noun} “{first.handler}” failed", text, run.undo.error)


def _compensating(view: View, deployment: Deployment) -> Finding | None:
    run = view.run
    if run.compensation != "running":
        return None
    finding = jobs.worst(view, deployment)
    is_stalled = finding is not None and finding.cause in STALLED
    if not is_stalled and (leg := _worst_child(view, deployment, LinkStatus.UNDOING)):
        return leg
    noun = "compensation" if run.undo.has_begun else "hook"
    opening = f"The run is {run.status}, and its {noun} has not ended."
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
    if run.undo.is_dismissed:
        undone = "What it owed was dismissed, or went to its copy."
    if run.status is WorkflowStatus.CANCELLED:
        text = f"The run was cancelled{_where(view)}. {undone}"
        return Finding(view, "cancelled", f"Cancelled{_where(view)}", text)
    text = with_error(f"The run failed{_where(view)}", run.error)
    if run.undo.has_begun:
        text += f" {undone} It cannot be retried."
    return Finding(view, "failed", f"Failed{_where(view)}", text, run.error)


def _paused(view: View, deployment: Deployment) -> Finding | None:
    if view.run.status is not WorkflowStatus.PAUSED:
        return None
    text = f"The run is paused{_where(view)}. No further step starts until it is resumed."
    if view.run.is_exported:
        text += (
            " It has been exported. If a copy goes on in its place, dismiss its compensations to retire it."
        )
    return Finding(view, "paused", "Paused", text)


def _waiting_for_signals(view: View, deployment: Deployment) -> Finding | None:
    wait = view.run.visit.wait
    if view.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL or wait is None:
        return None
    # A signal may have come, or the time may be up, with no worker having looked yet.
    if finding := jobs.worst(view, deployment):
        return finding
    awaited = wait_visit.awaited_by(view)
    assert isinstance(awaited, AwaitSignals)
    remaining = [name for name in awaited.names if name not in wait.matched]
    names = quoted(remaining, "and" if awaited.mode == "all" else "or")
    text = f"Step “{view.step.title}” waits for the signal{'s' if len(remaining) > 1 else ''} {names}."
    title = f"Waiting for {_GATES.get(view.step.kind, 'a signal')}{_where(view)}"
    return Finding(view, "signal", title, text)


def _waiting_for_runs(view: View, deployment: Deployment) -> Finding | None:
    wait = view.run.visit.wait
    if view.run.status is not WorkflowStatus.WAITING_FOR_WORKFLOWS:
        return None
    own = jobs.worst(view, deployment)
    if own and (own.cause in STALLED or view.run.signals_waiting):
        return own
    if child := child_of(view):
        # Once the child has ended, all that is left is the job that wakes its parent.
        return examine(child, deployment) if child.run.live else own
    if wait is None:
        return own
    if blocked := _held_up_by_limit(view, deployment):
        return blocked
    if (end := _end_of_chain(view, deployment)) and end.cause in STALLED:
        return end
    awaited = wait_visit.awaited_by(view)
    assert isinstance(awaited, AwaitRuns)
    what = f"{max(wait.needed, 0):,} more of {len(awaited.ids):,} runs"
    text = f"Step “{view.step.title}” waits for {what} to complete."
    return Finding(view, "workflows", f"Waiting for {what}{_where(view)}", text, end_of_chain=end)


def _end_of_chain(view: View, deployment: Deployment) -> Finding | None:
    """The worst that is found of a few awaited runs. Runs may wait for each other, so it keeps its path."""
    path = deployment.awaiting
    if view.run.id in path or len(path) >= _LONGEST_CHAIN:
        return None
    live = [run_id for run_id, status in waited_for(view).items() if status in LIVE]
    found = []
    path.append(view.run.id)
    try:
        for run_id in live[: _RUNS_NAMED if len(path) == 1 else 2]:
            with suppress(Damaged, Unreadable):
                if other := view.other(run_id):
                    finding = examine(other, deployment)
                    found.append(finding.end_of_chain or finding)
    finally:
        path.pop()
    return min(found, key=lambda one: (one.cause not in STALLED, one.cause == "running"), default=None)


def _held_up_by_limit(view: View, deployment: Deployment) -> Finding | None:
    """A run that holds slots may itself be in the way of those that it waits for."""
    for run_id in waited_for(view) if limits.held_by(view.run) else ():
        other = view.other(run_id)
        finding = other and jobs.worst(other, deployment)
        if finding and finding.cause == "limit":
            return finding
    return None


def _waiting_for_legs(view: View, deployment: Deployment) -> Finding | None:
    """Or for a child to be undone, so that the run can leave its step or end its round."""
    visit = view.run.visit
    is_leaving = visit.exit or (not view.past_last_step and view.step.ends_round)
    if not is_leaving and not (visit.fan and (visit.fan.has_legs or view.fan_step.legs())):
        return None
    own = jobs.worst(view, deployment)
    if own and own.cause in STALLED:
        return own
    leg = _worst_child(view, deployment, LinkStatus.UNDOING if is_leaving else LinkStatus.OPEN)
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
