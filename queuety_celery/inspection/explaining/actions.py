"""Which methods of ``Queuety`` would move a run, or stop it, and would be accepted now."""

from collections.abc import Callable
from functools import partial

from ...engine import owed
from ...engine.view import View
from ...model import ACTIVE, WorkflowStatus
from ...steps.signals import WaitForSignal
from ...store.queries import browsing, runs
from ...store.queries.links import LinkStatus
from ...store.tables.run import Phase
from .runs import child_of, children_of

_MOST_NAMED = 5


def gate_takes(answer: str, view: View) -> bool:
    if view.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL:
        return False
    return isinstance(view.step, WaitForSignal) and view.step.signal_for(answer) is not None


def undone_by_cancel(view: View) -> str:
    run, sentences = view.run, []
    tally = view.query(lambda db: browsing.tally_snapshots(db, run.id)) if run.undo.has_snapshots else []
    if names := list(
        dict.fromkeys(f"“{view.definition.title_of(row.step_name)}”" for row in tally if row.hook is None)
    ):
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        sentences.append(f"These steps will be undone: {', '.join(names[:_MOST_NAMED])}{more}.")
    if not view.past_last_step and view.step.compensation is not None:
        if view.step.partial:
            sentences.append(f"Step “{view.step.title}” will be undone if it has begun.")
        elif view.step.partial is None and owed.doubt_of(view):
            sentences.append(
                f"Step “{view.step.title}” is in doubt, so its compensation may be held for you to decide."
            )
        elif run.visit.phase in (Phase.READY, Phase.ACTIVE):
            sentences.append(f"Step “{view.step.title}” will be undone if it is under way and succeeds.")
    if run.undo.has_children or run.visit.child is not None:
        sentences.append("Its child runs will be stopped, and their compensations will run.")
    if view.definition.plan.on_cancel:
        sentences.append("Its on_cancel hook will run.")
    if run.live and any(step.compensation for step in view.definition.steps[run.step + 1 :]):
        sentences.append("A later step that it reaches before you confirm is compensated too.")
    return " ".join(sentences) or "So far it has no compensation to run."


def _can_retry(view: View) -> bool:
    run = view.run
    if not run.failed_not_undone or run.family.is_leg:
        return False
    parents = view.query(lambda db: runs.without_state(db, run.family.ancestors[-1:]))
    return all(parent.visit.child == run.id for parent in parents.values()) and _child_allows_retry(view)


def _child_allows_retry(view: View) -> bool:
    """A failed child is retried with its parent. One that is being undone must be undone first."""
    if view.run.visit.exit:
        return True
    legs = [leg.run for leg in children_of(view, LinkStatus.FAILED)]
    if any(leg.undo.has_begun and leg.compensation in ("running", "failed") for leg in legs):
        return False
    if (child := child_of(view)) is None:
        return True
    if child.run.undo.has_begun:
        return child.run.compensation not in ("running", "failed")
    return child.run.status is not WorkflowStatus.FAILED or _child_allows_retry(child)


def _can_dismiss(view: View) -> bool:
    """It takes any failed run too, which is seldom what somebody who looks at one should do."""
    run = view.run
    is_moved = run.status is WorkflowStatus.PAUSED and run.is_exported
    return run.compensation == "failed" or is_moved or (run.cannot_restart and run.is_over)


_FITS: dict[str, Callable[[View], bool]] = {
    "approve_workflow": partial(gate_takes, "approve"),
    "reject_workflow": partial(gate_takes, "reject"),
    "submit_workflow_input": partial(gate_takes, "input"),
    "signal": lambda view: view.run.status is WorkflowStatus.WAITING_FOR_SIGNAL,
    "retry_workflow": _can_retry,
    "retry_compensation": lambda view: view.run.compensation == "failed",
    "dismiss_compensation": _can_dismiss,
    "resume_workflow": lambda view: view.run.status is WorkflowStatus.PAUSED,
    "pause_workflow": lambda view: view.run.status in ACTIVE,
    "cancel_workflow": lambda view: view.run.live or view.run.failed_not_undone,
}


def fitting(view: View) -> tuple[str, ...]:
    return tuple(method for method, fits in _FITS.items() if fits(view))
